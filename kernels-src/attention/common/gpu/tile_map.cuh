// A coarse map of what the mask and the documents hide, so that whole tiles can be skipped or left unmasked.
//
// Documents are usually unbroken runs of tokens. Then they bound what a token sees as a window does, through
// Grid::documents, and no kernel compares ids. A sequence whose ids may return after a gap is "scattered".
#pragma once

#include "attention/common/gpu/schedule.cuh"

namespace lanewise::attention {

inline constexpr int kGranuleTokens = 32, kGranuleKeys = 64;

// A granule summarizes the mask over 32 queries, in all the heads of a GQA group, by 64 keys.
struct alignas(16) MaskGranule {
  uint64_t seen;  // A bit for each key that one of the queries may see, the window and documents included.
  uint32_t is_whole;     // Inside the window, the mask neither hides nor adds anything.
  uint32_t padding = 0;  // Initialized, since a 16-byte load reads it.
};

struct IdBounds {
  int64_t least, most;

  LANEWISE_DEVICE void add(IdBounds other) {
    least = lesser(least, other.least);
    most = greater(most, other.most);
  }
};

struct Coverage {
  bool any, whole;
};

struct TileMap {
  // Null without a mask. A stride is 0 where the mask is broadcast.
  MaskGranule* granules;
  int64_t batch_stride, head_stride, query_stride;

  // Null without documents.
  int64_t* ids;       // [batch, tokens]
  IdBounds* bounds;   // [batch, token_granules], for scattered sequences alone.
  int* is_scattered;  // [batch]
  int token_granules;
  // Only the GPU knows which sequences are scattered. So a kernel that cannot compare ids skips those, and a
  // launch of another, with this set, takes them alone.
  bool only_scattered;

  LANEWISE_DEVICE bool is_empty() const { return !granules && !ids; }

  // Whether this block's sequence belongs to the other of those two launches.
  LANEWISE_DEVICE bool is_left_out(int batches, bool compares_ids) const {
    if (compares_ids ? !only_scattered : !ids) return false;
    return (is_scattered[blockIdx.x / (gridDim.x / batches)] != 0) != compares_ids;
  }

  // Whether any score of this tile is visible, and whether all are untouched. It is conservative: it may
  // claim `any` for an empty tile, or deny `whole` to a whole one, but never the reverse.
  LANEWISE_DEVICE Coverage cover(int batch, int kv_head, Range tokens, Range keys) const {
    Coverage coverage{true, true};
    if (ids && is_scattered[batch]) {
      const IdBounds queries = bounds_of(batch, tokens), others = bounds_of(batch, keys);
      coverage = {queries.least <= others.most && others.least <= queries.most,
                  queries.least == others.most && others.least == queries.most};
    }
    if (granules) {
      uint64_t seen = 0;
      LANEWISE_NO_UNROLL
      for (int column = keys.begin / kGranuleKeys; column * kGranuleKeys < keys.end; ++column) {
        const MaskGranule granule = gather(batch, kv_head, tokens, column);
        seen |= granule.seen;
        coverage.whole &= granule.is_whole != 0;
      }
      coverage.any &= seen != 0;
    }
    return coverage;
  }

  // A bit for each of up to 64 keys that may matter to these tokens.
  LANEWISE_DEVICE uint64_t seen_keys(int batch, int kv_head, Range tokens, Range keys) const {
    const int column = keys.begin / kGranuleKeys, skew = keys.begin % kGranuleKeys;
    uint64_t seen = gather(batch, kv_head, tokens, column).seen >> skew;
    if (skew != 0 && (column + 1) * kGranuleKeys < keys.end)
      seen |= gather(batch, kv_head, tokens, column + 1).seen << (kGranuleKeys - skew);
    return seen;
  }

 private:
  LANEWISE_DEVICE MaskGranule gather(int batch, int kv_head, Range tokens, int column) const {
    MaskGranule all{0, true};
    LANEWISE_NO_UNROLL
    for (int i = tokens.begin / kGranuleTokens; i * kGranuleTokens < tokens.end; ++i) {
      const MaskGranule one =
          granules[batch * batch_stride + kv_head * head_stride + i * query_stride + column];
      all = {all.seen | one.seen, all.is_whole & one.is_whole};
    }
    return all;
  }

  LANEWISE_DEVICE IdBounds bounds_of(int batch, Range tokens) const {
    IdBounds all{INT64_MAX, INT64_MIN};
    LANEWISE_NO_UNROLL
    for (int i = tokens.begin / kGranuleTokens; i * kGranuleTokens < tokens.end; ++i)
      all.add(bounds[int64_t{batch} * token_granules + i]);
    return all;
  }
};

// Launches the kernels that build the map, if there is a mask or there are documents.
Status map_tiles(const AttentionParams& params, const gpu::Context& context, Grid& grid, TileMap& map);

// One step of a block's main loop.
struct Step {
  int first;      // Its first key, or row. At or past the end of `others`, the loop is over.
  bool is_mixed;  // The mask or the documents must be read.
};

// Iterates over a block's steps, and skips the fully masked ones. Each lane examines one of the next 32
// steps, so all of a warp's lanes must call take() together.
template <class Work, int kStepSize, bool kUsesMap = true>
class Steps {
 public:
  LANEWISE_DEVICE Steps(const Work& work, const TileMap& map)
      : work_(work), map_(map), next_(work.others.begin) {}

  LANEWISE_DEVICE bool has(Step step) const { return step.first < work_.others.end; }

  LANEWISE_DEVICE Step take() {
    if (kUsesMap && !map_.is_empty()) return take_busy();
    next_ += kStepSize;
    return {next_ - kStepSize, false};
  }

 private:
  LANEWISE_DEVICE Step take_busy() {
    while (busy_ == 0) {
      if (next_ >= work_.others.end) return {next_, false};
      look_ahead();
    }
    const int lane = __ffs(static_cast<int>(busy_)) - 1;
    busy_ &= busy_ - 1;
    return {next_ - (gpu::kLanes - lane) * kStepSize, (mixed_ >> lane & 1) != 0};
  }

  LANEWISE_DEVICE void look_ahead() {
    const int first = next_ + gpu::opaque(gpu::lane_id()) * kStepSize;
    const Range own{work_.first, work_.first + work_.owned},
        other{first, lesser(first + kStepSize, work_.others.end)};
    Coverage coverage{false, false};
    if (other.size() > 0) {
      coverage = map_.cover(work_.batch, work_.kv_head, work_.tokens_of(Work::kOwnsRows ? own : other),
                            Work::kOwnsRows ? other : own);
    }
    busy_ = gpu::ballot(coverage.any);
    mixed_ = gpu::ballot(!coverage.whole);
    next_ += gpu::kLanes * kStepSize;
  }

  const Work& work_;
  const TileMap& map_;
  int next_;
  uint32_t busy_ = 0, mixed_ = 0;
};

}  // namespace lanewise::attention
