// The next token from each row of logits: sampled, or the most likely.
#include "select/sample.h"

#include "binding/layout.h"
#include "select/params.h"

namespace lanewise::binding {
namespace {

SampleParams checked_logits(const Call& call, const Argument& logits) {
  SampleParams params{};
  params.logits.dtype = call.float_dtype(logits);
  call.check(logits.dims() == 2 && logits.size(1) > 0, logits,
             " must have shape [batch, vocabulary], with a vocabulary of at least 1");
  params.rows = call.bounded(logits, logits.size(0), "rows", kMaxSelectCount);
  params.columns = call.bounded(logits, logits.size(1), "columns", kMaxSelectCount);
  return params;
}

Tensor tokens_of(Call& call, const Argument& logits, SampleParams params) {
  const Tensor tokens = call.empty({params.rows}, torch_int64());
  if (params.rows == 0) return tokens;
  const Argument rows = aligned_rows(call, logits, 1, size_of(params.logits.dtype));
  params.logits.data = rows.data();
  params.stride = stride_of(rows, 0, params.columns);
  params.tokens = output_data<int64_t>(tokens);
  call.launch([&](const auto& context) { return lanewise::sample(params, context); });
  return tokens;
}

Tensor greedy(Tensor logits_tensor) {
  Call call("greedy", "logits", logits_tensor);
  const Argument logits = call.argument("logits", logits_tensor);
  return tokens_of(call, logits, checked_logits(call, logits));
}

Tensor sample(Tensor logits_tensor, Tensor noise_tensor, double temperature, int64_t top_k, double top_p,
              double min_p) {
  Call call("sample", "logits", logits_tensor);
  const Argument logits = call.argument("logits", logits_tensor),
                 noise = call.argument("noise", noise_tensor);
  SampleParams params = checked_logits(call, logits);
  call.check_dtype(noise, torch_dtype(DType::kF32));
  call.check_shape(noise, logits.sizes, "logits.shape");
  call.finite("temperature", temperature);
  call.check(temperature > 0, "temperature is ", temperature, ", but must be above 0");
  call.check(top_k >= 0, "top_k is ", top_k, ", but must be 0, for none, or more");
  call.check(top_p >= 0 && top_p <= 1, "top_p is ", top_p, ", but must be from 0 to 1");
  call.check(min_p >= 0 && min_p <= 1, "min_p is ", min_p, ", but must be from 0 to 1");

  // It multiplies both 0 and -inf, so it must stay finite and above 0, also in base 2.
  params.inverse_temperature = static_cast<float>(clamped(1 / temperature, 0x1p-126, 0x1p126));
  params.top_k = top_k < params.columns ? static_cast<int>(top_k) : 0;
  params.top_p = static_cast<float>(top_p);
  params.min_p_gap = static_cast<float>(-std::log(min_p)) / params.inverse_temperature;
  params.noise = contiguous<float>(call, noise, sizeof(float));
  return tokens_of(call, logits, params);
}

const Registration kOps = {
    {"greedy(Tensor logits) -> Tensor", TORCH_BOX(&greedy)},
    {"sample(Tensor logits, Tensor noise, float temperature, SymInt top_k, float top_p, float min_p) -> "
     "Tensor",
     TORCH_BOX(&sample)},
};

}  // namespace
}  // namespace lanewise::binding
