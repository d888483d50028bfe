// Mixture of experts on the CPU.
#include "moe/cpu/experts.h"
#include "moe/cpu/router.h"

namespace lanewise {
namespace {

template <class Body>
Status for_each_token(const RouteParams& params, const cpu::Context& context, Body body) {
  constexpr int kCostOfAScore = 8;  // An exponential and a comparison, in units of one element of a copy.
  context.parallel_for(params.tokens, cpu::grain_for(kCostOfAScore * params.experts),
                       [&](int64_t begin, int64_t end) {
                         cpu::Router router(params, context.isa);
                         for (int64_t token = begin; token < end; ++token) body(router, token);
                       });
  return {};
}

}  // namespace

Status route(const RouteParams& params, const cpu::Context& context) {
  return for_each_token(params, context, [](cpu::Router& router, int64_t token) { router.forward(token); });
}

Status route_backward(const RouteBackwardParams& params, const cpu::Context& context) {
  const RouteParams& route = params.route;
  return for_each_token(route, context, [&](cpu::Router& router, int64_t token) {
    router.backward(token, params.grad_weights + token * route.top_k,
                    cpu::element_at(params.grad_logits, route.logits.dtype, token * route.experts));
  });
}

Status experts(const ExpertsParams& params, const cpu::Context& context) {
  cpu::ExpertLayer(params, context).forward();
  return {};
}

Status experts_backward(const ExpertsBackwardParams& params, const cpu::Context& context) {
  cpu::ExpertLayer(params.experts, context).backward(params);
  return {};
}

}  // namespace lanewise
