// Makes each chunk's record: see chunks.cuh. A block takes one chunk of one head. One of its warps makes T
// from K K', and the other makes P from Q K'.
#include "arch/values.cuh"
#include "delta_rule/gpu/chunks.cuh"

namespace lanewise {
namespace delta_rule {

constexpr int kPrepareThreads = 2 * kLanes;

// A warp's products, in the shared memory that q and k have left.
struct alignas(kVectorBytes) Gram {
  float products[kChunk][kChunk + 4];  // Of its rows with k's. The padding spreads a column over the banks.
  float squares[kChunk];               // Of its rows with themselves.
};

static_assert(sizeof(Gram) <= HeadTile::kBytes);

// The tokens of the chunk in `slot`. Between packed sequences a slot may have none.
LANEWISE_DEVICE TokenSpan chunk_in(const DeltaRuleParams& params, ChunkRecords records, int slot) {
  int sequence = params.offsets.data ? 0 : slot / records.batch_chunks;
  for (int high = params.sequences - 1; params.offsets.data && sequence < high;) {
    const int middle = sequence + (high - sequence + 1) / 2;
    if (records.first_slot(params, middle) <= slot) {
      sequence = middle;
    } else {
      high = middle - 1;
    }
  }
  const TokenSpan span = params.span(sequence);
  const int chunk = slot - records.first_slot(params, sequence);
  if (chunk < 0 || chunk >= ceil_div(span.end - span.begin, kChunk)) return {};
  const int begin = span.begin + chunk * kChunk;
  return {span.batch, begin, lesser(begin + kChunk, span.end)};
}

// Fills the lower triangle of `gram`. Its barrier frees both tiles first.
template <class T>
LANEWISE_DEVICE void multiply_rows(HeadTile rows, HeadTile keys, Gram& gram) {
  Accumulator products[3] = {}, squares[2] = {};
  LANEWISE_UNROLL
  for (int k = 0; k < kChunkedKeySize; k += 16) {
    const FragmentB key[2] = {keys.load<FragmentB>(0, k), keys.load<FragmentB>(16, k)};
    LANEWISE_UNROLL
    for (int m = 0; m < 2; ++m) {
      const FragmentA own = rows.load<FragmentA>(16 * m, k);
      multiply_add<T>(squares[m], own, rows.load<FragmentB>(16 * m, k));
      LANEWISE_UNROLL
      for (int n = 0; n <= m; ++n) multiply_add<T>(products[m + n], own, key[n]);
    }
    limit_lookahead();
  }
  sync_block();
  LANEWISE_UNROLL
  for (int i = 0; i < Accumulator::kValues; ++i) {
    const int row = Accumulator::row(Accumulator::slot_of(i)), column = Accumulator::column(i);
    LANEWISE_UNROLL
    for (int m = 0; m < 2; ++m) {
      if (row == column) gram.squares[16 * m + row] = squares[m].values[i];
      LANEWISE_UNROLL
      for (int n = 0; n <= m; ++n) gram.products[16 * m + row][16 * n + column] = products[m + n].values[i];
    }
  }
}

// Replaces the lane's column of a strictly lower triangle A with that of (I + A)^-1 diag(beta), by forward
// substitution in f32.
LANEWISE_DEVICE void solve(float (&column)[kChunk], float beta, Gram& room) {
  LANEWISE_UNROLL
  for (int i = 1; i < kChunk; ++i) room.products[i][lane_id()] = column[i];
  sync_warp();
  LANEWISE_UNROLL
  for (int i = 0; i < kChunk; ++i) {
    column[i] = i == lane_id() ? beta : 0.0f;
    LANEWISE_UNROLL
    for (int first = 0; first < i; first += 4) {
      const auto row = reinterpret_cast<const AlignedArray<float, 4>&>(room.products[i][first]);
      LANEWISE_UNROLL
      for (int j = first; j < lesser(first + 4, i); ++j)
        column[i] = fmaf(-row.values[j - first], column[j], column[i]);
    }
    limit_lookahead();
  }
}

template <class T>
LANEWISE_DEVICE void copy_scaled(const uint16_t* from, float factor, int count, uint16_t* to) {
  for (int i = 0; i < count; i += kVectorElements) {
    const F32x8 values = widened<T>(load_streaming(from + i));
    store_global(to + i, narrowed<T>(values, [&](float value) { return value * factor; }));
  }
}

template <class T>
__global__ void __launch_bounds__(kPrepareThreads) prepare(DeltaRuleParams params, ChunkRecords records) {
  uint32_t slot = blockIdx.x;
  const int head = take_digit(slot, params.value_heads), lane = lane_id(), triangle = warp_id();
  // No trigger: the scan's few long blocks would pile up on the first SMs to come free.
  pdl_wait();
  const TokenSpan chunk = chunk_in(params, records, slot);
  const int count = chunk.end - chunk.begin;
  if (count == 0) return;

  const HeadTile keys{{0}}, queries{{HeadTile::kBytes}};
  TileCopy<HeadTile, kPrepareThreads> key_copy, query_copy;
  const auto start = [&](auto& copy, HeadTile tile, const TokenHeads& heads) {
    start_chunk_copy(copy, tile, head_at(heads, chunk.batch, chunk.begin, head / params.group),
                     heads.token_stride, count, params.key_size);
  };
  start(key_copy, keys, params.k);
  start(query_copy, queries, params.q);
  commit_copies();
  const int64_t index = params.head_index(chunk.batch, chunk.begin + lane, head);
  const float decay = lane < count ? expf(load_gate(params.g, index)) : 1.0f;
  const float beta = lane < count ? load_gate(params.beta, index) : 0.0f;
  key_copy.finish(keys);
  query_copy.finish(queries);
  wait_for_copies<0>();
  sync_block();

  Gram& gram = shared_at<Gram>(0)[triangle];
  multiply_rows<T>(HeadTile{{triangle * HeadTile::kBytes}}, keys, gram);
  sync_block();

  const auto inverse_norm = [&](float square) {
    return params.normalizes ? rsqrtf(square + kL2NormEpsilon) : 1.0f;
  };
  const float key_factor = inverse_norm(shared_at<Gram>(0)[kSolve].squares[lane]);
  const float row_factor = inverse_norm(gram.squares[lane]) * (triangle == kSolve ? beta : params.scale);

  // Lane j goes down column j. Decays are multiplied: differences of summed logs would cancel after a strong
  // decay, and be NaN after a total one.
  float column[kChunk], until_own = 1.0f, after_own = 1.0f;
  LANEWISE_UNROLL
  for (int i = 0; i < kChunk; ++i) {
    const float next = shuffle(decay, i), factor = shuffle(row_factor, i);
    until_own *= i <= lane ? next : 1.0f;
    after_own *= i <= lane ? 1.0f : next;
    column[i] = i < lane ? 0.0f : gram.products[i][lane] * factor * key_factor * after_own;
  }

  ChunkRecord& record = records.data[blockIdx.x];
  if (triangle == kSolve) {
    solve(column, beta, gram);
  } else {
    const bool copies_keys = !kIsBF16<T> && records.unit_keys.data;
    if (copies_keys && head % params.group == 0 && lane < count) {
      const auto own = [&](const TokenHeads& heads) {
        return head_at(heads, chunk.batch, chunk.begin + lane, head / params.group);
      };
      copy_scaled<T>(own(params.k), key_factor, params.key_size,
                     const_cast<uint16_t*>(own(records.unit_keys)));
    }
    const float key_left = copies_keys ? 1.0f : key_factor;
    record.factors.predict[lane] = until_own * key_left;
    record.factors.recall[lane] = until_own * row_factor;
    record.factors.write[lane] = after_own * key_left;
    record.factors.decay[lane] = until_own;
  }
  LANEWISE_UNROLL
  for (int i = 0; i < kChunk; ++i) {
    const uint32_t vector =
        Triangles::place(fragment_row(triangle, i / 16, lane / 16) + i % 16, lane % 16 / 8);
    if (lane / 16 <= i / 16)
      reinterpret_cast<uint16_t*>(record.triangles + vector)[lane % 8] = pack<T>(column[i], 0.0f);
  }
}

Status prepare_chunks(const DeltaRuleParams& params, ChunkRecords records, int64_t slots,
                      const Context& context) {
  return with_element_type(params.dtype, [&](auto type) {
    return launch<prepare<decltype(type)>>(context, slots * params.value_heads, kPrepareThreads,
                                           2 * HeadTile::kBytes, params, records);
  });
}

}  // namespace delta_rule
}  // namespace lanewise
