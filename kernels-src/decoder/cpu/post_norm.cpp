// The norms after a block of a layer, and its residual, on the CPU. All stays in f32 until the result.
#include <algorithm>

#include "arch/cpu/rows.h"
#include "decoder/params.h"
#include "tokenwise/params.h"

namespace lanewise {

Status post_norm(const PostNormParams& params, const cpu::Context& context) {
  const int count = params.rows * params.width;
  const auto floats = [&] { return context.scratch.allocate<float>(count); };
  const auto widened = [&](const void* data) {
    float* wide = floats();
    cpu::widen_row(context.isa, {data, params.dtype}, count, wide);
    return wide;
  };
  const auto add_normalized = [&](const float* x, const void* weight, float* sums) -> Status {
    float* terms = floats();
    LANEWISE_TRY(rms_norm({DType::kF32,
                           params.rows,
                           params.width,
                           x,
                           params.width,
                           {weight, params.dtype},
                           params.epsilon,
                           0.0f,
                           terms},
                          context));
    cpu::add_row(context.isa, {terms}, 1.0f, count, sums);
    return {};
  };

  float *x = widened(params.x), *sums = widened(params.residual);
  if (params.y) {
    float* both = floats();
    std::fill_n(both, count, 0.0f);
    LANEWISE_TRY(add_normalized(x, params.x_weight, both));
    LANEWISE_TRY(add_normalized(widened(params.y), params.y_weight, both));
    x = both;
  }
  LANEWISE_TRY(add_normalized(x, params.weight, sums));
  const float scale = params.scale.data ? cpu::value_at(params.scale, 0) : 1.0f;
  for (int i = 0; i < count; ++i) sums[i] *= scale;
  cpu::narrow_row(context.isa, sums, count, params.dtype, params.out);
  return {};
}

}  // namespace lanewise
