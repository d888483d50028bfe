// The mixing weights on the GPU. One kernel projects splits of each token, and a second sums and normalizes.
//
// In f32 the projection would take longer than reading x, so it runs on bf16 tiles. Each value of fn is the
// sum of two bf16 values, to 17 bits, and so, exactly, is a value of x in f16.
#include "arch/values.cuh"
#include "arch/waves.h"
#include "hyper_connection/params.h"

namespace lanewise {
namespace hyper_connection {

using namespace gpu;

inline constexpr int kMixWarps = 8, kMixThreads = kMixWarps * kLanes;
inline constexpr int kTokens = 16 * kMixWarps, kOutputs = 32, kDepth = 128;  // Of one step of a block.
inline constexpr int kSplitBatch = 16;                                       // Splits that a warp sums.
inline constexpr int kMaxSplits = kMixWarps * kSplitBatch;

using TokenTile = RowTile<kTokens, kDepth>;
using WeightTile = RowTile<kOutputs, kDepth>;

// For each token and split: the products, and then the sum of squares.
struct PartialSums {
  float* data;
  int splits, pitch;

  LANEWISE_DEVICE float* of(int64_t token, int split) const {
    return data + (token * splits + split) * pitch;
  }
};

// Rounds to bf16, and leaves what that lost.
LANEWISE_DEVICE Piece take_bf16(Values& values) {
  const Piece taken = narrowed<BF16>(values);
  add_scaled(values, -1.0f, widened<BF16>(taken));
  return taken;
}

// Splitting f16 takes a few more registers than two blocks may have.
template <class T>
__global__ void LANEWISE_BLOCKS_OF(kMixThreads, kIsBF16<T> ? 2 : 1)
    project_streams(MixParams params, PartialSums partials) {
  using TokenPieces = LineMajorPieces<TokenTile, kMixThreads>;
  using WeightPieces = LineMajorPieces<WeightTile, kMixThreads>;
  const TokenTile token_tile{{0}};
  const WeightTile high_tile{{TokenTile::kBytes}}, low_tile{{TokenTile::kBytes + WeightTile::kBytes}};

  const uint32_t groups = ceil_div(params.outputs, kOutputs), tile = blockIdx.x / groups;
  const int first_output = blockIdx.x % groups * kOutputs, split = tile % partials.splits;
  const int64_t first_token = tile / partials.splits * kTokens, depth = params.x.depth();
  const int tokens = params.x.tokens - static_cast<int>(first_token), outputs = params.outputs - first_output;
  const int share = round_up(ceil_div(params.x.depth(), partials.splits), kDepth);
  const int begin = split * share, end = lesser(begin + share, params.x.depth());

  // A piece's registers take the next step's as soon as it is stored, so loads are always in flight.
  const uint16_t* own_x =
      static_cast<const uint16_t*>(params.x.data) + (first_token + TokenPieces::line(0)) * depth;
  const float* own_fn = params.fn + (first_output + WeightPieces::line(0)) * depth;
  Piece x[TokenPieces::kPieces];
  Values fn[WeightPieces::kPieces];
  const auto load_x = [&](int i, int step) {
    const int at = step + TokenPieces::piece(i) * kPieceElements;
    const uint16_t* line = unhoisted(own_x) + i / TokenPieces::kPanels * TokenPieces::kLineStep * depth;
    x[i] = TokenPieces::line(i) < tokens && at < end ? load_streaming(line + at) : Piece{};
  };
  const auto load_fn = [&](int i, int step) {
    static_assert(WeightPieces::kOwnLines == 1);
    const int at = step + WeightPieces::piece(i) * kPieceElements;
    fn[i] = WeightPieces::line(i) < outputs && at < end ? *reinterpret_cast<const Values*>(own_fn + at)
                                                        : Values{};
  };
  follow_previous_kernel();
  LANEWISE_UNROLL
  for (int i = 0; i < WeightPieces::kPieces; ++i) load_fn(i, begin);
  LANEWISE_UNROLL
  for (int i = 0; i < TokenPieces::kPieces; ++i) load_x(i, begin);

  Accumulator products[kOutputs / 16] = {};
  const auto multiply = [&] {
    sync_block();
    if (16 * warp_id() < tokens) {
      LANEWISE_UNROLL
      for (int at = 0; at < kDepth; at += 16) {
        const Lhs own = token_tile.load<Lhs>(16 * warp_id(), at);
        LANEWISE_UNROLL
        for (int o = 0; o < kOutputs / 16; ++o) {
          multiply_add<BF16>(products[o], own, low_tile.load<Rhs>(16 * o, at));
          multiply_add<BF16>(products[o], own, high_tile.load<Rhs>(16 * o, at));
        }
        limit_lookahead();
      }
    }
    sync_block();
  };

  float squares[TokenPieces::kOwnLines] = {};
  LANEWISE_NO_UNROLL
  for (int step = begin; step < end; step += kDepth) {
    LANEWISE_UNROLL
    for (int i = 0; i < WeightPieces::kPieces; ++i) {
      *shared_at<Piece>(WeightPieces::offset(high_tile, i)) = take_bf16(fn[i]);
      *shared_at<Piece>(WeightPieces::offset(low_tile, i)) = narrowed<BF16>(fn[i]);
    }
    const auto store_x = [&](int i, Piece piece) {
      *shared_at<Piece>(TokenPieces::offset(token_tile, i)) = piece;
    };
    const auto add_squares = [&](int i, const Values& values) {
      LANEWISE_UNROLL
      for (const float value : values.values) squares[i / TokenPieces::kPanels] += value * value;
    };
    if constexpr (!kIsBF16<T>) {
      LANEWISE_UNROLL
      for (int i = 0; i < TokenPieces::kPieces; ++i) {
        Values values = widened<T>(x[i]);
        add_squares(i, values);
        store_x(i, take_bf16(values));
        x[i] = narrowed<BF16>(values);
      }
      multiply();
    }
    LANEWISE_UNROLL
    for (int i = 0; i < WeightPieces::kPieces; ++i) load_fn(i, step + kDepth);
    LANEWISE_UNROLL
    for (int i = 0; i < TokenPieces::kPieces; ++i) {
      if (kIsBF16<T>) add_squares(i, widened<T>(x[i]));
      store_x(i, x[i]);
      load_x(i, step + kDepth);
    }
    multiply();
  }

  LANEWISE_UNROLL
  for (int i = 0; i < TokenPieces::kOwnLines; ++i) {
    const int line = TokenPieces::line(i * TokenPieces::kPanels);
    const float sum = reduce_lanes<TokenPieces::kAcross>(squares[i], Sum{});
    if (first_output == 0 && TokenPieces::piece(0) == 0 && line < tokens)
      partials.of(first_token + line, split)[params.outputs] = sum;
  }
  LANEWISE_UNROLL
  for (int i = 0; i < kOutputs / 16 * Accumulator::kValues; ++i) {
    const int o = i / Accumulator::kValues, value = i % Accumulator::kValues;
    const int line = 16 * warp_id() + Accumulator::row(Accumulator::slot_of(value));
    const int output = 16 * o + Accumulator::column(value);
    if (line < tokens && output < outputs)
      partials.of(first_token + line, split)[first_output + output] = products[o].values[value];
  }
}

// Lane j holds column j of comb. Rows and columns past the last stream hold zeros.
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

// A block takes a token. Its warps divide the splits, and the first goes on alone.
__global__ void __launch_bounds__(kMixThreads) finish_mix(MixParams params, PartialSums partials) {
  prefetch(params.base);
  prefetch(params.scale);
  follow_previous_kernel();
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
  const float inverse_norm = 1.0f / sqrtf(total(params.outputs) / params.x.depth() + params.norm_eps);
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
  const int splits = choose_splits(tiles, 2 * context.device.processors, ceil_div(params.x.depth(), kDepth),
                                   kMaxSplits, /*overhead=*/1, /*merge=*/0);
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
