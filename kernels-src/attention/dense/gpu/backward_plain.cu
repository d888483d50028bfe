// The plain kernels of attention backward.
#include "attention/dense/gpu/backward_plain.cuh"

namespace lanewise::attention {

using namespace gpu;

template <class Pass>
__global__ void LANEWISE_BLOCKS_OF(Pass::kThreads, 2) attention_gradients_plain(BackwardProblem problem) {
  run_pass<Pass>(problem);
}

template <class Pass>
Status launch_plain_pass(BackwardProblem& problem, const Context& context) {
  static_assert(Pass::kSharedBytes <= kPlainBackwardBytes);
  return launch_pass<Pass, attention_gradients_plain<Pass>>(problem, context);
}

Status launch_plain_backward(BackwardProblem& problem, const Context& context) {
  return with_element_type(problem.params.dtype, [&](auto type) -> Status {
    using T = decltype(type);
    if constexpr (kVendor == Vendor::kNvidia) {
      // Holding more fragments would spill on Thor.
      LANEWISE_TRY(
          (launch_plain_pass<PlainKeys<T, kPlainBackwardChannels, 32, /*kHeld=*/4>>(problem, context)));
      return launch_plain_pass<PlainQueries<T, kPlainBackwardChannels, 32>>(problem, context);
    } else {
      return {"the chosen attention kernel is not in this build"};
    }
  });
}

}  // namespace lanewise::attention
