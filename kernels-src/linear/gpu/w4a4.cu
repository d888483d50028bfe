// Q4_0 weights times int4 activations, on the GPU: a main loop for the GEMM kernel. Each block is multiplied
// in integers, and its sums are scaled in f32.
#include "formats/q4_0/format.h"
#include "formats/q4_0/gpu.cuh"
#include "linear/gpu/gemm.cuh"
#include "linear/gpu/pipeline.cuh"

namespace lanewise {
namespace q4_0 {

using namespace gpu;
using namespace linear_gpu;

constexpr int kQuantizeWarps = 8;

// A warp rounds one block of 32 activations to int4. `steps` gets the block's scale.
__global__ void __launch_bounds__(kQuantizeWarps* kLanes)
    quantize_activations(Q4MatmulParams params, uint8_t* codes, float* steps) {
  pdl_wait_and_trigger();
  const uint32_t row_blocks = params.k / kBlockSize, parts = ceil_div(row_blocks, kQuantizeWarps);
  const uint32_t row = blockIdx.x / parts, in_row = blockIdx.x % parts * kQuantizeWarps + warp_id();
  if (in_row >= row_blocks) return;
  const float x =
      load_float({params.x, params.dtype}, row * params.x_stride + in_row * kBlockSize + lane_id());
  const float largest = bit_cast<float>(reduce_lanes(magnitude_bits(x), Max{}));
  const float step = largest < kInfinity ? largest / 7.0f : __builtin_nanf("");
  const int64_t block = int64_t{row} * row_blocks + in_row;
  Int4Product::store_input(codes + block * Int4Product::kInputBlockBytes,
                           step > 0.0f ? static_cast<int>(clamped(rintf(x / step), -7.0f, 7.0f)) : 0);
  if (lane_id() == 0) steps[block] = step;
}

// Q4_0 blocks are only 2-byte aligned, too little for cp.async. So they pass through registers, where codes
// and scales are separated.
template <int kRows, int kBlocks, int kThreads>
class BlockLoader {
 public:
  using Codes = KMajorTile<kRows, kBlocks * kVectorElements>;
  static constexpr uint32_t kBytes = Codes::kBytes + kRows * kBlocks * sizeof(float);

  LANEWISE_DEVICE BlockLoader(const Projection& projection, const BlockTile& block)
      : k_left_(block.size_k - Map::vector(0) * kBlockSize) {
    LANEWISE_UNROLL
    for (int i = 0; i < Map::kVectors; ++i) {
      const int row = lesser(block.first_output + Map::row(i), projection.size_n - 1);
      blocks_[i] = projection.weights.data + row * projection.weights.row_stride +
                   (block.first_k / kBlockSize + Map::vector(0)) * kBlockBytes;
    }
  }

  LANEWISE_DEVICE void start(int k) {
    LANEWISE_UNROLL
    for (int i = 0; i < Map::kVectors; ++i) {
      words_[i] = {};
      spare_[i] = 0;
      if (k >= k_left_) continue;
      const uint8_t* block = blocks_[i] + k / kBlockSize * kBlockBytes;
      const uint32_t skew = skew_of(i);
      LANEWISE_UNROLL
      for (int w = 0; w < 4; ++w) words_[i].word[w] = load_global<uint32_t>(block + skew + 4 * w);
      spare_[i] = load_global<uint16_t>(block + (skew ? 0 : 16));
    }
  }

  LANEWISE_DEVICE void finish(uint32_t base) {
    LANEWISE_UNROLL
    for (int i = 0; i < Map::kVectors; ++i) {
      const bool scale_is_spare = skew_of(i) != 0;
      const Vector16& words = words_[i];
      Vector16 codes;
      LANEWISE_UNROLL
      for (int w = 0; w < 4; ++w) {
        const uint32_t next = w < 3 ? words.word[(w + 1) % 4] : spare_[i];
        codes.word[w] = scale_is_spare ? words.word[w] : words.word[w] >> 16 | next << 16;
      }
      *shared_at<Vector16>(Map::offset(Codes{{base}}, i)) = codes;
      scale(base, Map::row(i), Map::vector(0)) = unpack<F16>(scale_is_spare ? spare_[i] : words.word[0]).x;
    }
  }

  LANEWISE_DEVICE static float& scale(uint32_t base, int row, int block) {
    return shared_at<float>(base + Codes::kBytes)[row * kBlocks + block];
  }

 private:
  using Map = ThreadMap<Codes, kThreads>;
  static_assert(Map::kPanels == 1);
  static_assert(kBlocks % 2 == 0, "a step must keep each block's alignment");

  // A block is four aligned words and two spare bytes. This is 2 if the spare bytes come first, or else 0.
  LANEWISE_DEVICE uint32_t skew_of(int i) const { return reinterpret_cast<uintptr_t>(blocks_[i]) & 2; }

  const uint8_t* blocks_[Map::kVectors];
  Vector16 words_[Map::kVectors];
  uint32_t spare_[Map::kVectors];
  int k_left_;
};

class Mainloop {
 public:
  static constexpr TileShape kShape = w4a4_tile_shape(kVendor);
  static constexpr int kThreads = kShape.threads(), kOutputs = kShape.outputs(), kInputs = kShape.inputs;
  static constexpr int kTileK = kShape.size_k, kStages = kShape.stages;
  static constexpr int kBlocksPerSm = kShape.blocks_per_sm, kMostInShortLoop = 0;
  struct Outputs {
    using Order = NaturalOrder;
    static constexpr float kUnit = Int4Product::kUnit;

    LANEWISE_DEVICE static int output_of(int tile, int row) { return 16 * tile + row; }
  };

 private:
  static constexpr int kBlocks = kTileK / kBlockSize, kInputBlockBytes = Int4Product::kInputBlockBytes;
  static constexpr int kOwnSteps = kInputs * kBlocks / kThreads;

  using Inputs = KMajorTile<kInputs, kBlocks * kInputBlockBytes / 2>;
  using Blocks = BlockLoader<kOutputs, kBlocks, kThreads>;
  using Sums = Accumulator[2][kInputs / 16];

 public:
  static constexpr uint32_t kStageBytes =
      Inputs::kBytes + Blocks::kBytes + kOwnSteps * kThreads * sizeof(float);

  LANEWISE_DEVICE Mainloop(const Projection& projection, const BlockTile& block)
      : inputs_(projection, block),
        weights_(projection, block),
        steps_(projection.input_steps +
               int64_t{projection.groups.row(block.group, thread_id() % kInputs)} *
                   (projection.size_k / kBlockSize) +
               block.first_k / kBlockSize),
        size_k_(block.size_k),
        count_(block.group.count) {}

  LANEWISE_DEVICE void start(uint32_t stage, int k) {
    weights_.start(k);
    inputs_.start(stage, k);
    LANEWISE_UNROLL
    for (int i = 0; i < kOwnSteps; ++i) {
      const int block = k / kBlockSize + (thread_id() + i * kThreads) / kInputs;
      own_steps_[i] = block * kBlockSize < size_k_ ? load_global<float>(steps_ + block) : 0.0f;
    }
  }

  LANEWISE_DEVICE void finish(uint32_t stage) {
    weights_.finish(stage + Inputs::kBytes);
    inputs_.finish(stage);
    LANEWISE_UNROLL
    for (int i = 0; i < kOwnSteps; ++i) steps_in(stage)[thread_id() + i * kThreads] = own_steps_[i];
  }

  template <bool, class StartCopies>
  LANEWISE_DEVICE void multiply(Sums& sums, uint32_t stage, int, StartCopies start_copies) const {
    start_copies();
    const Inputs inputs{{stage}};
    const typename Blocks::Codes codes{{stage + Inputs::kBytes}};
    const int first_row = warp_id() * kWarpOutputs;
    LANEWISE_NO_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      float scales[2][Accumulator::kRowSlots];
      LANEWISE_UNROLL
      for (int i = 0; i < 2 * Accumulator::kRowSlots; ++i) {
        scales[i % 2][i / 2] =
            Blocks::scale(codes.base, first_row + i % 2 * 16 + Accumulator::row(i / 2), block);
      }
      // Adding a small integer to this float's bits adds it to the float's value. Its product with an f16
      // scale is exact, so one fma both converts the integer and scales it.
      constexpr float kOrigin = 0x1.8p23f;
      const Int4Product::Weights weights[2] = {Int4Product::load_weights(codes, first_row, block),
                                               Int4Product::load_weights(codes, first_row + 16, block)};
      for_each_tile(sums, [&](Accumulator& sum, int tile, int row) {
        const Accumulator dots = Int4Product::multiply(
            weights[tile], Int4Product::load_inputs(inputs, row, block), bit_cast<int>(kOrigin));
        LANEWISE_UNROLL
        for (int i = 0; i < Accumulator::kValues; ++i) {
          const float scale = scales[tile][Accumulator::slot_of(i)];
          const float step = steps_in(stage)[block * kInputs + row + Accumulator::column(i)];
          sum.values[i] = fmaf(fmaf(dots.values[i], scale, -kOrigin * scale), step, sum.values[i]);
        }
      });
    }
  }

 private:
  LANEWISE_DEVICE static float* steps_in(uint32_t stage) {
    return shared_at<float>(stage + Inputs::kBytes + Blocks::kBytes);
  }

  template <class Visit>
  LANEWISE_DEVICE void for_each_tile(Sums& sums, Visit visit) const {
    LANEWISE_UNROLL
    for (int j = 0; j < kInputs / 16; ++j) {
      if (j > 0 && 16 * j >= count_) continue;
      visit(sums[0][j], 0, 16 * j);
      visit(sums[1][j], 1, 16 * j);
    }
  }

  KMajorLoader<Inputs, kThreads, kBlockSize * kVectorBytes / kInputBlockBytes> inputs_;
  Blocks weights_;
  const float* steps_;
  float own_steps_[kOwnSteps];
  int size_k_, count_;
};

__global__ void LANEWISE_BLOCKS_OF(Mainloop::kThreads, Mainloop::kBlocksPerSm)
    w4a4_gemm(Projection projection) {
  multiply_tile<Mainloop>(projection);
}

Status multiply(const Q4MatmulParams& params, Inputs inputs, const float* steps, const Context& context) {
  Pipeline pipeline(context, params.dtype, params.m, 1, {}, 1);
  Weights weights{};
  weights.n = params.n;
  weights.k = params.k;
  weights.data = params.raw;
  weights.row_stride = params.raw_stride;
  Projection projection = pipeline.describe(weights, /*backward=*/false, params.bias, inputs);
  projection.input_steps = steps;
  const TileShape shape = Mainloop::kShape;
  const Launcher launcher{shape.inputs, ceil_div(params.m, shape.inputs), shape,
                          launch_tiles<Mainloop, w4a4_gemm>};
  return pipeline.project_and_combine(projection, launcher, {1, {}, params.out});
}

}  // namespace q4_0

Status q4_0_matmul(const Q4MatmulParams& params, const gpu::Context& context) {
  using namespace q4_0;
  const int64_t row_blocks = params.k / kBlockSize, row_bytes = row_blocks * Int4Product::kInputBlockBytes;
  uint8_t* codes = context.scratch.allocate<uint8_t>(params.m * row_bytes);
  float* steps = context.scratch.allocate<float>(params.m * row_blocks);
  LANEWISE_TRY(launch<quantize_activations>(context, params.m * ceil_div(row_blocks, kQuantizeWarps),
                                            kQuantizeWarps * kLanes, 0, params, codes, steps));
  return multiply(params, {codes, row_bytes / 2, 1}, steps, context);
}

}  // namespace lanewise
