// What the decoder's other GPU ops may ask of step_projection.
#pragma once

#include "decoder/params.h"

namespace lanewise {

// The routed experts' outputs, which a shared expert's down projection adds to its own.
struct RoutedRows {
  const float* rows = nullptr;  // [tokens, top_k, N]
  const float* weights;         // [tokens, top_k]
  const float* shared_weights;  // [tokens]
  int top_k;
};

// For a projection whose x was complete when the previous kernel, one of ours, passed its PDL wait. It
// multiplies while that kernel runs, and waits only before its epilogue.
Status overlapped_projection(const StepProjectionParams& params, const RoutedRows& routed,
                             const gpu::Context& context);

}  // namespace lanewise
