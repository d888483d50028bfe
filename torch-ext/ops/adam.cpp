// The ops behind CPUAdamW: the step and the norm on host tensors, and checksums on any device.
#include <cstring>

#include "adam/checksum.h"
#include "adam/params.h"
#include "binding/layout.h"

namespace lanewise::binding {
namespace {

using Integers = std::vector<int64_t>;
using Tensors = std::vector<Tensor>;

constexpr int64_t kRunBytes = sizeof(AdamRun);

void check_on_cpu(const Call& call, const char* name, const Tensor& tensor) {
  call.check(Location(tensor).is_cpu(), name, " is on ", Location(tensor), ", but must be on the CPU");
}

// An update to a copy would be lost, so a tensor that is written must already be contiguous.
void* updated_in_place(const Call& call, const Argument& argument) {
  call.check(argument.tensor.is_contiguous(), argument, " must be contiguous");
  return output_data(argument.tensor);
}

float* state_of(const Call& call, const Argument& param, const char* name, const Tensor& tensor) {
  const Argument state = call.argument(name, tensor);
  call.check_dtype(state, torch_dtype(DType::kF32));
  call.check_shape(state, param.sizes, "that of param");
  return static_cast<float*>(updated_in_place(call, state));
}

void check_length(const Call& call, size_t length, size_t params) {
  call.check(length == params, "a list has ", length, " entries, but there are ", params, " params");
}

// Checks each run's tensors, and records them in a table of AdamRun. The table holds addresses, so the caller
// must keep the tensors alive and in place. An empty param, master or upload is absent.
Tensor lay_out_runs(Tensors params, Tensors masters, Tensors uploads, Tensors exp_avgs, Tensors exp_avg_sqs,
                    Integers groups, Integers steps, Integers seeds, Integers first_elements) {
  Call call("adamw_runs", "param", params.at(0));
  check_on_cpu(call, "param", params[0]);
  for (const size_t length : {masters.size(), uploads.size(), exp_avgs.size(), exp_avg_sqs.size(),
                              groups.size(), steps.size(), seeds.size(), first_elements.size()}) {
    check_length(call, length, params.size());
  }

  Tensor table = call.empty({static_cast<int64_t>(params.size()), kRunBytes}, torch_uint8());
  for (size_t i = 0; i < params.size(); ++i) {
    const Argument param = call.argument("param", params[i]), upload = call.argument("upload", uploads[i]);
    const Argument& weights = param.empty() ? upload : param;
    AdamRun& run = output_data<AdamRun>(table)[i] = {};
    run.count = weights.tensor.numel();
    run.param_dtype = call.float_dtype(weights);
    if (!param.empty()) run.param = updated_in_place(call, param);
    if (param.empty() || masters[i].numel() > 0) {
      call.check(run.param_dtype != DType::kF32, weights, " must be bfloat16 or float16 to have a master");
      run.master = state_of(call, weights, "master", masters[i]);
    }
    if (!upload.empty()) {
      call.check_same_dtype(upload, weights);
      call.check_shape(upload, weights.sizes, "that of param");
      run.upload = updated_in_place(call, upload);
    }
    run.exp_avg = state_of(call, weights, "exp_avg", exp_avgs[i]);
    run.exp_avg_sq = state_of(call, weights, "exp_avg_sq", exp_avg_sqs[i]);
    run.group = groups[i];
    run.step = steps[i];
    run.seed = static_cast<uint64_t>(seeds[i]);
    run.first_element = first_elements[i];
  }
  return table;
}

// Six numbers for each group, in the struct's order.
std::vector<AdamGroup> groups_of(const std::vector<double>& options) {
  std::vector<AdamGroup> groups;
  for (size_t i = 0; i + 6 <= options.size(); i += 6) {
    const double* option = &options[i];
    groups.push_back({option[0], option[1], option[2], option[3], option[4], option[5] != 0});
  }
  return groups;
}

// Each gradient covers one or more whole runs, in order. `steps` counts the steps since the table was made,
// this one included.
void step(Tensor table, Tensors grads, int64_t steps, std::vector<double> options, double grad_scale) {
  Call call("adamw_step", "runs", table);
  check_on_cpu(call, "runs", table);
  const Argument bytes = call.argument("runs", table);
  call.check_dtype(bytes, torch_uint8());
  call.check_shape(bytes, {kAnySize, kRunBytes}, "[runs, bytes of a run]");
  const AdamRun* first = contiguous<AdamRun>(call, bytes, alignof(AdamRun));
  std::vector<AdamRun> runs(first, first + bytes.size(0));
  const std::vector<AdamGroup> groups = groups_of(options);

  auto run = runs.begin();
  for (const Tensor& tensor : grads) {
    const Argument grad = call.argument("grad", tensor);
    const Floats values{contiguous(call, grad, 1), call.float_dtype(grad)};
    for (int64_t at = 0, count = tensor.numel(); at < count; at += run++->count) {
      call.check(run != runs.end() && run->count <= count - at, grad, " must end where a run does");
      call.check(static_cast<size_t>(run->group) < groups.size(), "group ", run->group, " has no options");
      run->grad = values.address(at);
      run->grad_dtype = values.dtype;
      run->step += steps;
    }
  }
  call.check(run == runs.end(), "there are more runs than the gradients cover");

  const AdamParams adam{runs.data(), bytes.size(0), groups.data(), call.finite("grad_scale", grad_scale)};
  call.launch_on_cpu([&](const cpu::Context& context) { return adamw_step(adam, context); });
}

double sum_gradients_squares(Tensors grads) {
  double total = 0;
  if (grads.empty()) return total;
  Call call("sum_of_squares", "grad", grads[0]);
  check_on_cpu(call, "grad", grads[0]);
  std::vector<Floats> tensors;
  Integers counts;
  for (const Tensor& tensor : grads) {
    const Argument grad = call.argument("grad", tensor);
    const DType dtype = call.float_dtype(grad);
    tensors.push_back({contiguous(call, grad, 1), dtype});
    counts.push_back(tensor.numel());
  }
  const SquaresParams params{tensors.data(), counts.data(), static_cast<int64_t>(grads.size()), &total};
  call.launch_on_cpu([&](const cpu::Context& context) { return sum_of_squares(params, context); });
  return total;
}

// Appends a tensor's dimensions, innermost first, and merges those that continue each other.
int append_dimensions(std::vector<Dimension>& dims, const Argument& tensor, int element_bytes) {
  const size_t first = dims.size();
  dims.push_back({1, element_bytes});
  for (int dim = tensor.dims() - 1; dim >= 0; --dim) {
    const Dimension outer{tensor.sizes[dim], tensor.strides[dim] * element_bytes};
    Dimension& inner = dims.back();
    if (outer.size == 1 || outer.stride == inner.size * inner.stride) {
      inner.size *= outer.size;
    } else if (inner.size == 1) {
      inner = outer;
    } else {
      dims.push_back(outer);
    }
  }
  return static_cast<int>(dims.size() - first);
}

// Describes tensors of one device, in a table on the host: a StridedTensor for each, and then their
// dimensions. It holds addresses, as the runs do. Also gives the count of tiles.
std::tuple<Tensor, int64_t> lay_out_checksums(Tensors tensors) {
  Call call("checksum_table", "the first tensor", tensors.at(0));
  std::vector<StridedTensor> rows;
  std::vector<Dimension> dims;
  int64_t tiles = 0;
  for (const Tensor& each : tensors) {
    const Argument tensor = call.argument("tensor", each);
    const int element_bytes = size_of(call.float_dtype(tensor)), first_dim = static_cast<int>(dims.size());
    rows.push_back({static_cast<const char*>(tensor.data()), each.numel() * element_bytes, tiles,
                    element_bytes, first_dim, append_dimensions(dims, tensor, element_bytes)});
    tiles += ceil_div(rows.back().bytes, kChecksumTileBytes);
  }
  const int64_t row_bytes = rows.size() * sizeof(StridedTensor), dim_bytes = dims.size() * sizeof(Dimension);
  const int64_t bytes = row_bytes + dim_bytes, stride = 1;
  AtenTensorHandle handle;
  call.check(aoti_torch_empty_strided(1, &bytes, &stride, aoti_torch_dtype_uint8(),
                                      aoti_torch_device_type_cpu(), 0, &handle) == AOTI_TORCH_SUCCESS,
             "CPU out of memory.");
  const Tensor table(handle);
  std::memcpy(output_data(table), rows.data(), row_bytes);
  std::memcpy(output_data<char>(table) + row_bytes, dims.data(), dim_bytes);
  return {table, tiles};
}

// `table` has been brought to the device of its `count` tensors.
Tensor checksums_of(Tensor table, int64_t count, int64_t tiles) {
  Call call("checksums", "table", table);
  const Tensor sums = zeroed(call.empty({count}, torch_int64()));
  const auto* rows = contiguous<StridedTensor>(call, call.argument("table", table), alignof(StridedTensor));
  const ChecksumParams params{rows, reinterpret_cast<const Dimension*>(rows + count), static_cast<int>(count),
                              tiles, output_data<Checksum>(sums)};
  if (tiles > 0) call.launch([&](const auto& context) { return checksums(params, context); });
  return sums;
}

const Registration kOps = {
    {"adamw_runs(Tensor[] params, Tensor[] masters, Tensor[] uploads, Tensor[] exp_avgs, "
     "Tensor[] exp_avg_sqs, int[] groups, int[] steps, int[] seeds, int[] first_elements) -> Tensor",
     TORCH_BOX(&lay_out_runs)},
    {"adamw_step(Tensor(a!) runs, Tensor[] grads, int steps, float[] options, float grad_scale) -> ()",
     TORCH_BOX(&step)},
    {"sum_of_squares(Tensor[] grads) -> float", TORCH_BOX(&sum_gradients_squares)},
    {"checksum_table(Tensor[] tensors) -> (Tensor, int)", TORCH_BOX(&lay_out_checksums)},
    {"checksums(Tensor table, int count, int tiles) -> Tensor", TORCH_BOX(&checksums_of)},
};

}  // namespace
}  // namespace lanewise::binding
