// The mixing weights on the GPU. One kernel projects the tokens, with split-K. A second sums the splits,
// applies the norm, and runs Sinkhorn's iteration.
//
// In f32 the projection would take longer than reading x, so it runs on bf16 tensor cores. Each value of fn
// is split into a high and a low bf16 part, which keep 17 bits. An f16 value of x splits so exactly.
#include "arch/values.cuh"
#include "arch/waves.h"
#include "hyper_connection/params.h"

namespace lanewise {
namespace hyper_connection {

using namespace gpu;

inline constexpr int kMixWarps = 8, kMixThreads = kMixWarps * kLanes;
inline constexpr int kTokens = 16 * kMixWarps, kOutputs = 32, kTileK = 128;  // Of one step of a block.
inline constexpr int kSplitBatch = 16;                                       // Splits that a warp sums.
inline constexpr int kMaxSplits = kMixWarps * kSplitBatch;

using TokenTile = KMajorTile<kTokens, kTileK>;
using WeightTile = KMajorTile<kOutputs, kTileK>;

// For each token and split: the products, and then the sum of squares.
struct PartialSums {
  float* data;
  int splits, pitch;

  LANEWISE_DEVICE float* of(int64_t token, int split) const {
    return data + (token * splits + split) * pitch;
  }
};

// Returns the values rounded to bf16, and leaves the remainders in `values`.
LANEWISE_DEVICE Vector16 take_bf16(F32x8& values) {
  const Vector16 taken = narrowed<BF16>(values);
  add_scaled(values, -1.0f, widened<BF16>(taken));
  return taken;
}

// Splitting f16 needs a few more registers than two blocks on an SM would allow.
template <class T>
__global__ void LANEWISE_BLOCKS_OF(kMixThreads, kIsBF16<T> ? 2 : 1)
    project_streams(MixParams params, PartialSums partials) {
  using TokenMap = ThreadMap<TokenTile, kMixThreads>;
  using WeightMap = ThreadMap<WeightTile, kMixThreads>;
  const TokenTile token_tile{{0}};
  const WeightTile high_tile{{TokenTile::kBytes}}, low_tile{{TokenTile::kBytes + WeightTile::kBytes}};

  const uint32_t groups = ceil_div(params.outputs, kOutputs), tile = blockIdx.x / groups;
  const int first_output = blockIdx.x % groups * kOutputs, split = tile % partials.splits;
  const int64_t first_token = tile / partials.splits * kTokens, token_size = params.x.token_size();
  const int tokens = params.x.tokens - static_cast<int>(first_token), outputs = params.outputs - first_output;
  const int share = round_up(ceil_div(params.x.token_size(), partials.splits), kTileK);
  const int begin = split * share, end = lesser(begin + share, params.x.token_size());

  // Each vector's registers are reloaded for the next step as soon as it is stored, so loads stay in flight.
  const uint16_t* own_x =
      static_cast<const uint16_t*>(params.x.data) + (first_token + TokenMap::row(0)) * token_size;
  const float* own_fn = params.fn + (first_output + WeightMap::row(0)) * token_size;
  Vector16 x[TokenMap::kVectors];
  F32x8 fn[WeightMap::kVectors];
  const auto load_x = [&](int i, int step) {
    const int at = step + TokenMap::vector(i) * kVectorElements;
    const uint16_t* row = opaque(own_x) + i / TokenMap::kPanels * TokenMap::kRowStep * token_size;
    x[i] = TokenMap::row(i) < tokens && at < end ? load_streaming(row + at) : Vector16{};
  };
  const auto load_fn = [&](int i, int step) {
    static_assert(WeightMap::kOwnRows == 1);
    const int at = step + WeightMap::vector(i) * kVectorElements;
    fn[i] = WeightMap::row(i) < outputs && at < end ? *reinterpret_cast<const F32x8*>(own_fn + at) : F32x8{};
  };
  pdl_wait_and_trigger();
  LANEWISE_UNROLL
  for (int i = 0; i < WeightMap::kVectors; ++i) load_fn(i, begin);
  LANEWISE_UNROLL
  for (int i = 0; i < TokenMap::kVectors; ++i) load_x(i, begin);

  Accumulator products[kOutputs / 16] = {};
  const auto multiply = [&] {
    sync_block();
    if (16 * warp_id() < tokens) {
      LANEWISE_UNROLL
      for (int at = 0; at < kTileK; at += 16) {
        const FragmentA own = token_tile.load<FragmentA>(16 * warp_id(), at);
        LANEWISE_UNROLL
        for (int o = 0; o < kOutputs / 16; ++o) {
          multiply_add<BF16>(products[o], own, low_tile.load<FragmentB>(16 * o, at));
          multiply_add<BF16>(products[o], own, high_tile.load<FragmentB>(16 * o, at));
        }
        limit_lookahead();
      }
    }
    sync_block();
  };

  float squares[TokenMap::kOwnRows] = {};
  LANEWISE_NO_UNROLL
  for (int step = begin; step < end; step += kTileK) {
    LANEWISE_UNROLL
    for (int i = 0; i < WeightMap::kVectors; ++i) {
      *shared_at<Vector16>(WeightMap::offset(high_tile, i)) = take_bf16(fn[i]);
      *shared_at<Vector16>(WeightMap::offset(low_tile, i)) = narrowed<BF16>(fn[i]);
    }
    const auto store_x = [&](int i, Vector16 vector) {
      *shared_at<Vector16>(TokenMap::offset(token_tile, i)) = vector;
    };
    const auto add_squares = [&](int i, const F32x8& values) {
      LANEWISE_UNROLL
      for (const float value : values.values) squares[i / TokenMap::kPanels] += value * value;
    };
    if constexpr (!kIsBF16<T>) {
      LANEWISE_UNROLL
      for (int i = 0; i < TokenMap::kVectors; ++i) {
        F32x8 values = widened<T>(x[i]);
        add_squares(i, values);
        store_x(i, take_bf16(values));
        x[i] = narrowed<BF16>(values);
      }
      multiply();
    }
    LANEWISE_UNROLL
    for (int i = 0; i < WeightMap::kVectors; ++i) load_fn(i, step + kTileK);
    LANEWISE_UNROLL
    for (int i = 0; i < TokenMap::kVectors; ++i) {
      if (kIsBF16<T>) add_squares(i, widened<T>(x[i]));
      store_x(i, x[i]);
      load_x(i, step + kTileK);
    }
    multiply();
  }

  LANEWISE_UNROLL
  for (int i = 0; i < TokenMap::kOwnRows; ++i) {
    const int row = TokenMap::row(i * TokenMap::kPanels);
    const float sum = reduce_lanes<TokenMap::kAcross>(squares[i], Sum{});
    if (first_output == 0 && TokenMap::vector(0) == 0 && row < tokens)
      partials.of(first_token + row, split)[params.outputs] = sum;
  }
  LANEWISE_UNROLL
  for (int i = 0; i < kOutputs / 16 * Accumulator::kValues; ++i) {
    const int o = i / Accumulator::kValues, value = i % Accumulator::kValues;
    const int row = 16 * warp_id() + Accumulator::row(Accumulator::slot_of(value));
    const int output = 16 * o + Accumulator::column(value);
    if (row < tokens && output < outputs)
      partials.of(first_token + row, split)[first_output + output] = products[o].values[value];
  }
}

// Softmax over rows, then Sinkhorn's iteration. Lane j holds column j of comb, padded with zeros.
template <int kStreams>
LANEWISE_DEVICE void write_comb(const MixParams& params, const float* logits) {
  const int streams = params.x.streams, j = lane_id() % kStreams;
  const auto eps_of = [&](int stream) { return stream < streams ? params.eps : 1.0f; };
  float column[kStreams];
  LANEWISE_UNROLL
  for (int i = 0; i < kStreams; ++i) {
    const bool is_inside = i < streams && j < streams;
    const float logit = is_inside ? logits[i * streams + j] : -kInfinity;
    const float weight = fast_exp(logit - reduce_lanes<kStreams>(logit, Max{}));
    const float share = weight * fast_reciprocal(reduce_lanes<kStreams>(weight, Sum{}));
    column[i] = is_inside ? share + params.eps : 0.0f;
  }
  LANEWISE_NO_UNROLL
  for (int iteration = 1;; ++iteration) {
    float sum = eps_of(j);
    LANEWISE_UNROLL
    for (const float value : column) sum += value;
    LANEWISE_UNROLL
    for (float& value : column) value *= fast_reciprocal(sum);
    if (iteration == params.iterations) break;
    LANEWISE_UNROLL
    for (int i = 0; i < kStreams; ++i)
      column[i] *= fast_reciprocal(reduce_lanes<kStreams>(column[i], Sum{}) + eps_of(i));
  }
  LANEWISE_UNROLL
  for (int i = 0; i < kStreams; ++i) {
    if (i < streams && lane_id() < streams)
      params.comb[(int64_t{blockIdx.x} * streams + i) * streams + j] = column[i];
  }
}

// A block takes a token. Its warps each sum some of the splits, and then warp 0 finishes alone.
__global__ void __launch_bounds__(kMixThreads) finish_mix(MixParams params, PartialSums partials) {
  prefetch(params.base);
  prefetch(params.scale);
  pdl_wait_and_trigger();
  float* sums = shared_at<float>(0);
  const int pitch = partials.pitch, streams = params.x.streams, first = warp_id() * kSplitBatch;
  for (int output = lane_id(); output < pitch; output += kLanes) {
    const float* own = partials.of(blockIdx.x, first) + output;
    float parts[kSplitBatch], sum = 0.0f;
    LANEWISE_UNROLL
    for (int i = 0; i < kSplitBatch; ++i) parts[i] = first + i < partials.splits ? own[i * pitch] : 0.0f;
    LANEWISE_UNROLL
    for (const float part : parts) sum += part;
    sums[warp_id() * pitch + output] = sum;
  }
  sync_block();
  if (warp_id() > 0) return;

  const auto total = [&](int output) {
    float sum = sums[output];
    for (int warp = 1; warp * kSplitBatch < partials.splits; ++warp) sum += sums[warp * pitch + output];
    return sum;
  };
  const float inverse_norm = 1.0f / sqrtf(total(params.outputs) / params.x.token_size() + params.norm_eps);
  const int64_t row = int64_t{blockIdx.x} * streams;
  for (int output = lane_id(); output < params.outputs; output += kLanes) {
    const int kind = (output >= streams) + (output >= 2 * streams);
    const float logit = fmaf(total(output) * inverse_norm, params.scale[kind], params.base[output]);
    if (kind == 0) params.pre[row + output] = fast_sigmoid(logit) + params.eps;
    if (kind == 1) params.post[row + output - streams] = 2.0f * fast_sigmoid(logit);
    sums[output] = logit;
  }
  if (!params.comb) return;
  sync_warp();
  const float* logits = sums + 2 * streams;
  streams <= 4 ? write_comb<4>(params, logits) : write_comb<kMaxMixedStreams>(params, logits);
}

}  // namespace hyper_connection

Status hyper_connection_mix(const MixParams& params, const gpu::Context& context) {
  using namespace hyper_connection;
  const int64_t tiles = int64_t{ceil_div(params.x.tokens, kTokens)} * ceil_div(params.outputs, kOutputs);
  const int splits =
      choose_splits(tiles, 2 * context.device.sm_count, ceil_div(params.x.token_size(), kTileK), kMaxSplits,
                    /*overhead=*/1, /*merge=*/0);
  const int pitch = params.outputs + 1, warps = ceil_div(splits, kSplitBatch);
  const PartialSums partials{context.scratch.allocate<float>(int64_t{params.x.tokens} * splits * pitch),
                             splits, pitch};
  LANEWISE_TRY(with_element_type(params.x.dtype, [&](auto type) {
    return launch<project_streams<decltype(type)>>(
        context, tiles * splits, kMixThreads, TokenTile::kBytes + 2 * WeightTile::kBytes, params, partials);
  }));
  return launch<finish_mix>(context, params.x.tokens, warps * kLanes, warps * pitch * sizeof(float), params,
                            partials);
}

}  // namespace lanewise
