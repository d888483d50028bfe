// Iterates over a tile's keys a block at a time, and works out which row sees which key. Windows, documents
// and masks all become one bit for each row and key, so the kernels need not tell them apart.

inline constexpr int kWordBits = 32;
inline constexpr int kKeyWords = kKeyBlock / kWordBits;

// What some rows see of a block.
struct Visibility {
  int keys;         // One past the last key that any of them sees.
  bool is_uniform;  // Each of them sees all of those keys.
};

class KeyWalk {
 public:
  // The block is keys [first, first + count). Lanes past the last row see what it sees.
  int first, count = 0;
  alignas(F32) uint32_t seen[kKeyWords][kMaxAttentionRows];
  // Pointers to the block's keys, then the next block's, for prefetching. One that no row sees is kZeroRow.
  const void* keys[2 * kKeyBlock];
  const void* values[2 * kKeyBlock];
  bool has_bias = false;  // The mask holds something other than 0 and -inf.
  std::optional<TileDropout> dropout;

  KeyWalk(const RowTile& tile, KeyRange range, int lanes)
      : first(range.begin), tile_(tile), end_(range.end), lanes_(lanes) {
    const AttentionMask& mask = tile.params->mask;
    const Alibi& alibi = tile.params->alibi;
    if (tile.params->dropout.seed) dropout.emplace(tile, lanes);
    for (int lane = 0; lane < lanes; ++lane) {
      const int row = lesser(lane, tile.rows - 1), query = tile.query_of(row);
      const KeyRange own = tile.keys_of(row);
      begins_[lane] = own.begin;
      ends_[lane] = own.end;
      if (tile.sequence.document_begins) documents_[lane] = tile.sequence.document_begins[query];
      if (alibi.slopes && range.begin < range.end) {
        slopes_[lane] = alibi.slope(tile.sequence.index, tile.head_of(row));
        positions_[lane] = tile.position_of(row);
      }
      if (mask.data) {
        mask_offsets_[lane] = tile.sequence.batch * mask.batch_stride + tile.head_of(row) * mask.head_stride +
                              query * mask.query_stride;
      }
    }
  }

  // Moves to the next block that any row sees, if there is one.
  bool advance() {
    for (first += count; first < end_; first += count) {
      count = lesser(kKeyBlock, end_ - first);
      apply_ranges();
      if (tile_.sequence.document_begins) apply_documents();
      if (tile_.params->mask.data) apply_mask();
      uint32_t any = 0;
      for (int w = 0; w < kKeyWords; ++w) any |= seen_by_any_[w] = seen_by<false>(w, 0, lanes_);
      if (any == 0) continue;
      list(tile_.params->k, keys);
      list(tile_.params->v, values);
      if (dropout) dropout->move_to(first);
      return true;
    }
    return false;
  }

  bool is_seen(int key) const { return seen_by_any_[key / kWordBits] >> key % kWordBits & 1; }

  Visibility visibility_of(int row, int width) const {
    Visibility visibility{0, true};
    int seen_by_all = 0;
    for (int w = 0; w < kKeyWords; ++w) {
      if (const uint32_t any = seen_by<false>(w, row, width))
        visibility.keys = (w + 1) * kWordBits - __builtin_clz(any);
      seen_by_all += __builtin_popcount(seen_by<true>(w, row, width));
    }
    visibility.is_uniform = seen_by_all == visibility.keys;
    return visibility;
  }

  // Each row's part of an additive mask, for this block.
  GatheredRows biases() const { return {mask_rows_, tile_.rows, tile_.params->mask.dtype, count}; }

  // ALiBi's biases for one key of the block, and the vector of rows from `row`.
  LANEWISE_INLINE F32 alibi_of_rows(int key, int row) const {
    return -load(slopes_ + row) * magnitude_of(to_float(load<I32>(positions_ + row) - (first + key)));
  }

  // The same for one row, and the vector of keys from `key`.
  LANEWISE_INLINE F32 alibi_of_keys(int key, int row) const {
    return -slopes_[row] * magnitude_of(to_float(positions_[row] - (first + key) - I32(lane_numbers())));
  }

 private:
  template <bool kAll>
  uint32_t seen_by(int word, int row, int width) const {
    U32 bits{};
    for (int lane = row; lane < row + width; lane += kLanes)
      bits |= kAll ? ~load<U32>(seen[word] + lane) : load<U32>(seen[word] + lane);
    return kAll ? ~union_of_lanes(bits) : union_of_lanes(bits);
  }

  LANEWISE_INLINE static U32 bits_below(I32 n) {
    return n >= kWordBits ? ~U32{} : (splat(1u) << (U32(larger(n, I32{})) & 31)) - 1;
  }

  void apply_ranges() {
    for (int lane = 0; lane < lanes_; lane += kLanes) {
      const I32 begin = load<I32>(begins_ + lane) - first,
                end = -larger(first - load<I32>(ends_ + lane), I32{} - count);
      for (int w = 0; w < kKeyWords; ++w) {
        store(seen[w] + lane, bits_below(end - w * kWordBits) & ~bits_below(begin - w * kWordBits));
      }
    }
  }

  // Keeps the keys for which keeps(lane, key) holds. It tests the vector of keys from `key`, and neighbouring
  // lanes with the same label share the answer.
  template <class Label, class Keeps>
  LANEWISE_INLINE void keep_where(const Label* labels, Keeps keeps) {
    uint32_t bits[kKeyWords] = {};
    for (int lane = 0; lane < lanes_; ++lane) {
      if (lane == 0 || labels[lane] != labels[lane - 1]) {
        std::memset(bits, 0, sizeof bits);
        for (int key = 0; key < count; key += kLanes)
          bits[key / kWordBits] |= lane_bits(keeps(lane, key)) << key % kWordBits;
      }
      for (int w = 0; w < kKeyWords; ++w) seen[w][lane] &= bits[w];
    }
  }

  void apply_documents() {
    const int32_t* documents = tile_.sequence.document_begins + first;
    keep_where(documents_, [&](int lane, int key) {
      return I32(load_floats(DType::kF32, documents, key, count)) == documents_[lane];
    });
  }

  void apply_mask() {
    const AttentionMask& mask = tile_.params->mask;
    if (mask.is_bool) {
      return keep_where(mask_offsets_, [&](int lane, int key) {
        const uint8_t* bytes = static_cast<const uint8_t*>(mask.data) + mask_offsets_[lane] + first + key;
        if (key + kLanes <= count) return load_bytes(bytes) != 0;
        const U32 tail = load_first(bytes, count - key);
        return load_bytes(reinterpret_cast<const uint8_t*>(&tail)) != 0;
      });
    }
    for (int lane = 0; lane < lanes_; ++lane)
      mask_rows_[lane] = element_at(mask.data, mask.dtype, mask_offsets_[lane] + first);
    I32 is_bias{};
    keep_where(mask_offsets_, [&](int lane, int key) {
      const F32 term = load_floats(mask.dtype, mask_rows_[lane], key, count);
      is_bias |= (term != -INFINITY) & (term != 0.0f);
      return term != -INFINITY;
    });
    has_bias = lane_bits(is_bias) != 0;
  }

  void list(const HeadRows& tensor, const void** pointers) const {
    const int listed = lesser(2 * kKeyBlock, end_ - first);
    list_rows(tile_, tensor, {first, first + listed}, pointers);
    for (int key = listed; key < 2 * kKeyBlock; ++key) pointers[key] = kZeroRow;
    for (int w = 0; w < kKeyWords; ++w) {
      for (uint32_t unseen = ~seen_by_any_[w]; unseen; unseen &= unseen - 1)
        pointers[w * kWordBits + __builtin_ctz(unseen)] = kZeroRow;
    }
  }

  const RowTile& tile_;
  int end_, lanes_;
  uint32_t seen_by_any_[kKeyWords];
  // For each lane.
  int32_t begins_[kMaxAttentionRows], ends_[kMaxAttentionRows], documents_[kMaxAttentionRows];
  int32_t positions_[kMaxAttentionRows];
  float slopes_[kMaxAttentionRows];
  int64_t mask_offsets_[kMaxAttentionRows];
  const void* mask_rows_[kMaxAttentionRows];
};

// A tile's rows of q, out or their gradients.
struct TileRows {
  const void* pointers[kMaxAttentionRows];
  GatheredRows source;

  TileRows(const RowTile& tile, const HeadRows& tensor)
      : source{pointers, tile.rows, tile.params->dtype, tile.params->head_size} {
    for (int row = 0; row < tile.rows; ++row) pointers[row] = tile.row_in(tensor, row);
  }
};

// Calls body(source) on a walk's keys or values, with their format known at compile time.
template <class Body>
LANEWISE_INLINE void with_rows(const AttentionParams& params, const void* const* pointers, Body body) {
  if (params.kv_format == KvFormat::kE4m3) return body(ListedE4m3Rows{pointers, params.head_size});
  switch (params.dtype) {
    case DType::kF32: return body(ListedRows<DType::kF32>{pointers, params.head_size});
    case DType::kBF16: return body(ListedRows<DType::kBF16>{pointers, params.head_size});
    case DType::kF16: return body(ListedRows<DType::kF16>{pointers, params.head_size});
  }
}
