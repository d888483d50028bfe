// The passes of the vocabulary loss that lie between torch's GEMMs.
#include "binding/layout.h"
#include "loss/params.h"

namespace lanewise::binding {
namespace {

constexpr const char* kOp = "vocab_ce_loss";
constexpr int64_t kMaxSize = 1 << 30;

// A result written to a copy would be lost, so the tensor must already have the kernels' layout.
void* overwritten(const Call& call, const Argument& argument) {
  call.check(argument.tensor.is_contiguous() && is_aligned(argument.data(), kVectorBytes), argument,
             " must be contiguous from a 16-byte boundary");
  return output_data(argument.tensor);
}

// Gives [1, T], each row's loss, or with its statistics [3, T]. With a `gradient_gain`, which is a scalar or
// [T], the logits become their gradient times that.
Tensor cross_entropy_rows(Tensor logits_tensor, Tensor hidden_tensor, Tensor weight_tensor,
                          OptionalTensor bias_tensor, Tensor labels_tensor, OptionalTensor gradient_gain,
                          int64_t ignore_index, double logit_scale, double softcap, double label_smoothing,
                          double z_loss_weight, bool with_statistics) {
  Call call(kOp, "hidden", hidden_tensor);
  const Argument hidden = call.argument("hidden", hidden_tensor),
                 weight = call.argument("weight", weight_tensor);
  const Argument logits = call.argument("logits", logits_tensor),
                 labels = call.argument("labels", labels_tensor);
  CrossEntropyParams params{};
  params.dtype = call.activation_dtype(hidden);
  call.check_same_dtype(weight, hidden);
  call.check_same_dtype(logits, hidden);
  call.check_shape(hidden, {kAnySize, kAnySize}, "[T, H]");
  call.check_shape(weight, {kAnySize, hidden.size(1)}, "[V, H]");
  call.check_shape(labels, {hidden.size(0)}, "[T]");
  call.check_shape(logits, {hidden.size(0), kAnySize}, "[T, padded V]");
  call.check(logits.size(1) >= weight.size(0) && logits.size(1) % 8 == 0, logits,
             " must have a multiple of 8 columns, and at least ", weight.size(0));
  params.rows = call.bounded(hidden, hidden.size(0), "rows", kMaxSize);
  params.features = call.bounded(hidden, hidden.size(1), "features", kMaxSize);
  params.vocabulary = call.bounded(weight, weight.size(0), "tokens", kMaxSize);
  params.labels = indices(call, labels);
  params.ignore_index = ignore_index;
  for (int row = 0; !call.on_gpu() && row < params.rows; ++row) {  // On a GPU this would need a sync.
    const int64_t label = params.labels[row];
    call.check(label == ignore_index || (label >= 0 && label < params.vocabulary), "labels holds ", label,
               ", but each must be in [0, ", params.vocabulary, ") or be ignore_index, ", ignore_index);
  }
  params.logit_scale = call.finite("logit_scale", logit_scale);
  params.z_loss_weight = call.finite("z_loss_weight", z_loss_weight);
  params.softcap = call.finite("softcap", softcap);
  params.label_smoothing = call.finite("label_smoothing", label_smoothing);
  if (bias_tensor) {
    const Argument bias = call.argument("bias", *bias_tensor);
    call.check_shape(bias, {weight.size(0)}, "[V]");
    params.bias = f32_values(call, bias);
  }
  if (gradient_gain) {
    const Argument gain = call.argument("gradient_gain", *gradient_gain);
    params.gain_stride = gain.dims() > 0;
    if (params.gain_stride) call.check_shape(gain, {hidden.size(0)}, "[T]");
    params.gradient_gain = f32_values(call, gain);
  }
  params.logits = overwritten(call, logits);
  params.logits_stride = logits.size(1);

  const Tensor losses = call.empty({with_statistics ? 3 : 1, params.rows}, torch_dtype(DType::kF32));
  if (params.rows == 0) return losses;
  const Rows hidden_rows = vector_rows(call, hidden), weight_rows = vector_rows(call, weight);
  params.hidden = hidden_rows.data;
  params.hidden_stride = hidden_rows.stride;
  params.weight = weight_rows.data;
  params.weight_stride = weight_rows.stride;
  params.losses = output_data<float>(losses);
  if (with_statistics) params.statistics = params.losses + params.rows;
  call.launch([&](const auto& context) { return cross_entropy(params, context); });
  return losses;
}

// By a scalar, or by a factor for each column. torch's own product would round a scalar to the values' dtype
// on a GPU, and copy the values to f32 on the CPU.
void rescale_in_place(Tensor values_tensor, Tensor factors_tensor) {
  Call call(kOp, "values", values_tensor);
  const Argument values = call.argument("values", values_tensor),
                 factors = call.argument("factors", factors_tensor);
  call.check_shape(values, {kAnySize, kAnySize}, "[rows, columns]");
  if (factors.dims() > 0) call.check_shape(factors, {values.size(1)}, "[columns]");
  const RescaleParams params{call.activation_dtype(values), values.tensor.numel(), overwritten(call, values),
                             f32_values(call, factors),
                             call.bounded(factors, factors.tensor.numel(), "factors", kMaxSize)};
  if (params.count > 0) call.launch([&](const auto& context) { return rescale(params, context); });
}

const Registration kOps = {
    {"cross_entropy_rows(Tensor(a!) logits, Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, "
     "Tensor? gradient_gain, int ignore_index, float logit_scale, float softcap, float label_smoothing, "
     "float z_loss_weight, bool with_statistics) -> Tensor",
     TORCH_BOX(&cross_entropy_rows)},
    {"rescale_(Tensor(a!) values, Tensor factors) -> ()", TORCH_BOX(&rescale_in_place)},
};

}  // namespace
}  // namespace lanewise::binding
