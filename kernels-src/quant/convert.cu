// MXFP4 conversions on the GPU.
#include "arch/gpu.cuh"
#include "formats/mxfp4/format.h"
#include "quant/params.h"

namespace lanewise {
namespace mxfp4 {

using namespace gpu;

constexpr int kThreads = 256;
constexpr int kBlockWords = kBlockBytes / 4;

LANEWISE_DEVICE int64_t global_thread() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

// A thread takes one word of codes, which is eight values, so four neighbouring lanes share a block.
__global__ void __launch_bounds__(kThreads) quantize_words(Mxfp4Params params) {
  pdl_wait_and_trigger();
  const int64_t word = global_thread();
  const bool present = word < params.blocks * kBlockWords;
  float values[8] = {};
  if (present && params.dtype == DType::kF32) {
    const Vector16* from = static_cast<const Vector16*>(params.values) + 2 * word;
    const Vector16 vectors[2] = {from[0], from[1]};
    LANEWISE_UNROLL
    for (int i = 0; i < 8; ++i) values[i] = bit_cast<float>(vectors[i / 4].word[i % 4]);
  } else if (present) {
    const Vector16 vector = static_cast<const Vector16*>(params.values)[word];
    LANEWISE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float2 pair =
          params.dtype == DType::kBF16 ? unpack<BF16>(vector.word[i]) : unpack<F16>(vector.word[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  }
  uint32_t largest = 0, codes = 0;
  LANEWISE_UNROLL
  for (const float value : values) largest = greater(largest, magnitude_bits(value));
  const uint32_t scale = scale_for(reduce_lanes<kBlockWords>(largest, Max{}));
  LANEWISE_UNROLL
  for (int i = 0; i < 8; ++i) codes |= code_for(values[i], scale) << 4 * i;
  if (!present) return;
  reinterpret_cast<uint32_t*>(params.codes)[word] = codes;
  if (word % kBlockWords == 0) params.scales[word / kBlockWords] = static_cast<uint8_t>(scale);
}

__global__ void __launch_bounds__(kThreads) dequantize_words(Mxfp4Params params) {
  pdl_wait_and_trigger();
  const int64_t word = global_thread();
  if (word >= params.blocks * kBlockWords) return;
  const uint32_t codes = reinterpret_cast<const uint32_t*>(params.codes)[word];
  const float scale = scale_value(params.scales[word / kBlockWords]);
  const auto value = [&](int i) { return code_value(codes >> 4 * i) * scale; };
  if (params.dtype == DType::kF32) {
    float4* to = static_cast<float4*>(params.values) + 2 * word;
    to[0] = make_float4(value(0), value(1), value(2), value(3));
    to[1] = make_float4(value(4), value(5), value(6), value(7));
  } else {
    Vector16 vector;
    LANEWISE_UNROLL
    for (int i = 0; i < 4; ++i) vector.word[i] = pack(params.dtype, value(2 * i), value(2 * i + 1));
    static_cast<Vector16*>(params.values)[word] = vector;
  }
}

__global__ void __launch_bounds__(kThreads) repack_blocks(GgufParams params, bool to_gguf) {
  pdl_wait_and_trigger();
  const int64_t block = global_thread();
  if (block >= params.blocks) return;
  uint8_t* codes = params.codes + block * kBlockBytes;
  uint8_t* raw = params.raw + block * kGgufBlockBytes;
  if (to_gguf) {
    block_to_gguf(codes, params.scales[block], raw);
  } else {
    block_from_gguf(raw, codes, params.scales[block]);
  }
}

template <auto kKernel, class... Args>
Status launch_threads(const Context& context, int64_t threads, const Args&... args) {
  return launch<kKernel>(context, ceil_div(threads, kThreads), kThreads, 0, args...);
}

}  // namespace mxfp4

Status mxfp4_quantize(const Mxfp4Params& params, const gpu::Context& context) {
  return mxfp4::launch_threads<mxfp4::quantize_words>(context, params.blocks * mxfp4::kBlockWords, params);
}

Status mxfp4_dequantize(const Mxfp4Params& params, const gpu::Context& context) {
  return mxfp4::launch_threads<mxfp4::dequantize_words>(context, params.blocks * mxfp4::kBlockWords, params);
}

Status mxfp4_from_gguf(const GgufParams& params, const gpu::Context& context) {
  return mxfp4::launch_threads<mxfp4::repack_blocks>(context, params.blocks, params, false);
}

Status mxfp4_to_gguf(const GgufParams& params, const gpu::Context& context) {
  return mxfp4::launch_threads<mxfp4::repack_blocks>(context, params.blocks, params, true);
}

}  // namespace lanewise
