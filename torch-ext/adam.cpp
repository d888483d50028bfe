// The AdamW step on host tensors. CPUAdamW brings a GPU's gradients here, and takes the weights back.
#include "adam/params.h"
#include "held.h"
#include "layout.h"

namespace lanewise::binding {
namespace {

using Integers = std::vector<int64_t>;

// What lasts from step to step. `run.step` counts the steps that it has taken.
struct Row {
  AdamRun run;
  int64_t grad_number;  // In the list that a step is given.
};

constexpr int64_t kRowBytes = sizeof(Row);

void check_on_cpu(const Call& call, const char* name, const Tensor& tensor) {
  call.check(Location(tensor).is_cpu(), name, " is on ", Location(tensor), ", but must be on the CPU");
}

// A copy would take the update with it, so what is written must be contiguous already.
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

// Checks each param's tensors, and writes them down as a Row. The rows hold addresses, so the caller must
// keep the tensors alive and in place. `masters` and `uploads` may be empty.
Tensor lay_out_runs(Tensors params, Tensors masters, Tensors uploads, Tensors exp_avgs, Tensors exp_avg_sqs,
                    Integers steps, Integers seeds, Integers first_elements, Integers grad_numbers) {
  Call call("adamw_runs", "param", params.at(0));
  check_on_cpu(call, "param", params[0]);
  const auto optional = [&](const Tensors& list) { return list.empty() ? params.size() : list.size(); };
  for (const size_t length : {optional(masters), optional(uploads), exp_avgs.size(), exp_avg_sqs.size(),
                              steps.size(), seeds.size(), first_elements.size(), grad_numbers.size()}) {
    check_length(call, length, params.size());
  }

  Tensor table = call.empty({static_cast<int64_t>(params.size()), kRowBytes}, torch_uint8());
  for (size_t i = 0; i < params.size(); ++i) {
    const Argument param = call.argument("param", params[i]);
    AdamRun& run = (output_data<Row>(table)[i] = {{}, grad_numbers[i]}).run;
    run.count = param.tensor.numel();
    run.param_dtype = call.float_dtype(param);
    run.param = updated_in_place(call, param);
    if (!masters.empty()) {
      call.check(run.param_dtype != DType::kF32, param, " must be bfloat16 or float16 to have a master");
      run.master = state_of(call, param, "master", masters[i]);
    }
    if (!uploads.empty()) {
      const Argument upload = call.argument("upload", uploads[i]);
      call.check_same_dtype(upload, param);
      call.check_shape(upload, param.sizes, "that of param");
      run.upload = updated_in_place(call, upload);
    }
    run.exp_avg = state_of(call, param, "exp_avg", exp_avgs[i]);
    run.exp_avg_sq = state_of(call, param, "exp_avg_sq", exp_avg_sqs[i]);
    call.check(steps[i] >= 0, "step is ", steps[i], ", but counts from 0");
    run.step = steps[i];
    run.seed = static_cast<uint64_t>(seeds[i]);
    run.first_element = first_elements[i];
  }
  return table;
}

void step(Tensor table, int64_t held_grads, double lr, double beta1, double beta2, double eps,
          double weight_decay, double grad_scale, bool stochastic) {
  Call call("adamw_step", "runs", table);
  check_on_cpu(call, "runs", table);
  const Argument bytes = call.argument("runs", table);
  call.check_dtype(bytes, torch_uint8());
  call.check_shape(bytes, {kAnySize, kRowBytes}, "[runs, bytes of a run]");
  Row* rows = static_cast<Row*>(updated_in_place(call, bytes));
  const auto grads = held_tensors(held_grads);

  std::vector<AdamRun> runs;
  runs.reserve(bytes.size(0));
  for (int64_t i = 0; i < bytes.size(0); ++i) {
    AdamRun run = rows[i].run;
    const Argument grad = call.argument("grad", grads->at(rows[i].grad_number));
    call.check(grad.tensor.numel() == run.count, grad, " must have ", run.count, " elements, as param has");
    run.grad_dtype = call.float_dtype(grad);
    run.grad = contiguous(call, grad, 1);
    ++run.step;
    if (run.count > 0) runs.push_back(run);
  }

  const AdamParams adam{runs.data(),  static_cast<int64_t>(runs.size()),     lr,        beta1, beta2, eps,
                        weight_decay, call.finite("grad_scale", grad_scale), stochastic};
  if (!runs.empty())
    call.launch_on_cpu([&](const cpu::Context& context) { return adamw_step(adam, context); });
  for (int64_t i = 0; i < bytes.size(0); ++i) ++rows[i].run.step;
}

double sum_gradients_squares(int64_t held_grads, Integers numbers) {
  double total = 0;
  if (numbers.empty()) return total;
  const auto grads = held_tensors(held_grads);
  Call call("sum_of_squares", "grad", grads->at(numbers[0]));
  check_on_cpu(call, "grad", grads->at(numbers[0]));
  std::vector<Floats> tensors;
  Integers counts;
  for (const int64_t number : numbers) {
    const Argument grad = call.argument("grad", grads->at(number));
    const DType dtype = call.float_dtype(grad);
    tensors.push_back({contiguous(call, grad, 1), dtype});
    counts.push_back(grad.tensor.numel());
  }
  const SquaresParams params{tensors.data(), counts.data(), static_cast<int64_t>(numbers.size()), &total};
  call.launch_on_cpu([&](const cpu::Context& context) { return sum_of_squares(params, context); });
  return total;
}

const Registration kOps = {
    {"sum_of_squares(int held_grads, int[] numbers) -> float", TORCH_BOX(&sum_gradients_squares)},
    {"adamw_runs(Tensor[] params, Tensor[] masters, Tensor[] uploads, Tensor[] exp_avgs, "
     "Tensor[] exp_avg_sqs, int[] steps, int[] seeds, int[] first_elements, int[] grad_numbers) -> Tensor",
     TORCH_BOX(&lay_out_runs)},
    {"adamw_step(Tensor(a!) runs, int held_grads, float lr, float beta1, float beta2, "
     "float eps, float weight_decay, float grad_scale, bool stochastic) -> ()",
     TORCH_BOX(&step)},
};

}  // namespace
}  // namespace lanewise::binding
