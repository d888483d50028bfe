"""transformers' router modules on `moe_route`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..functional.routing import moe_route
from ..functional.tokenwise import takes_dtype
from .internals import implementation_of
from .names import NAME
from .projections import project

# Nothing in a router says how it scores, so these are known by class. Each takes the top k of a softmax.
_SOFTMAX_ROUTERS = (
    "GptOssTopKRouter",
    "MixtralTopKRouter",
    "OlmoeTopKRouter",
    "Qwen2MoeTopKRouter",
    "Qwen3MoeTopKRouter",
    "Qwen3NextTopKRouter",
    "Qwen3_5MoeTopKRouter",
)
# transformers files it under the layer name "SoftmaxTopKRouter" too, though it scores with a sigmoid.
_SIGMOID_ROUTER = "LagunaTopKRouter"
_GRANITE_ROUTER = "GraniteMoeTopKRouter"  # It gives f32 logits, so only a fused layer stands in for it.
_ROUTERS = (*_SOFTMAX_ROUTERS, _SIGMOID_ROUTER)


def run_router(router: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the logits, the weights and the int64 ids, as the module's own forward does."""
    logits, weights, ids = _route(router, hidden_states)
    return logits, weights.to(hidden_states.dtype), ids.long()


def run_switched_router(router: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Our experts take f32 weights and int32 ids, which saves two casts. Other code gets the usual dtypes."""
    if not takes_dtype(hidden_states):
        return type(router).forward(router, hidden_states)
    if implementation_of(router._lanewise_experts_config, "experts") == NAME and not router._forward_hooks:
        return _route(router, hidden_states)
    return run_router(router, hidden_states)


def known_router(module: Any) -> str | None:
    """The router's class name, if we know it. It sees through FSDP's and parametrizations' subclasses."""
    for ancestor in type(module).__mro__:
        if ancestor.__name__ in _ROUTERS and getattr(ancestor, "forward", None) is type(module).forward:
            return ancestor.__name__
    return None


def renormalizes(router: Any) -> bool | None:
    """Whether a softmax router's chosen weights sum to 1. None for any other module."""
    if known_router(router) in _SOFTMAX_ROUTERS or type(router).__name__ == _GRANITE_ROUTER:
        return getattr(router, "norm_topk_prob", True)
    return None


def _route(router: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    name = known_router(router)
    if name is None:
        raise RuntimeError(
            f"layers.SoftmaxTopKRouter does not support {type(router).__name__}, only {', '.join(_ROUTERS)}"
        )
    logits = project(hidden_states.flatten(0, -2), router.weight, getattr(router, "bias", None))
    if name == _SIGMOID_ROUTER:
        logits, cap = logits.float(), router.router_logit_softcapping
        if cap > 0:
            logits = torch.tanh(logits / cap) * cap
        ids, weights = moe_route(logits, router.top_k, scoring="sigmoid", bias=router.e_score_correction_bias)
    else:
        ids, weights = moe_route(logits, router.top_k, renormalize=getattr(router, "norm_topk_prob", True))
    return logits, weights, ids
