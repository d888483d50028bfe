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
from .wrappers import known_class

# Nothing in a router says how it scores, so these are known by class. Each takes the top k of a softmax.
_SOFTMAX_ROUTERS = (
    "GptOssTopKRouter",
    "MiniMaxTopKRouter",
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
# These score with a sigmoid too, and give f32 weights. The first choose from the best groups of experts.
_GROUPED_ROUTERS = (
    "DeepseekV3TopkRouter",
    "DeepseekV32TopkRouter",
    "Glm4MoeLiteTopkRouter",
    "Glm4MoeTopkRouter",
    "Glm4vMoeTextTopkRouter",
    "GlmMoeDsaTopkRouter",
)
_MINIMAX_ROUTERS = ("MiniMaxM2TopKRouter", "MiniMaxM3VLTopKRouter")
_V4_ROUTER, _HASH_ROUTER = "DeepseekV4TopKRouter", "DeepseekV4HashRouter"
_V4_SCORINGS = {"SqrtSoftplusActivation": "sqrt_softplus", "Sigmoid": "sigmoid"}

_KERNELIZED = (*_SOFTMAX_ROUTERS, _SIGMOID_ROUTER)
_ROUTERS = (*_KERNELIZED, *_GROUPED_ROUTERS, *_MINIMAX_ROUTERS, _V4_ROUTER, _HASH_ROUTER)


def run_router(router: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the logits, the weights and the int64 ids, as the module's own forward does."""
    if (name := known_router(router)) not in _KERNELIZED:
        given, known = type(router).__name__, ", ".join(_KERNELIZED)
        raise RuntimeError(f"layers.SoftmaxTopKRouter does not support {given}, only {known}")
    logits, weights, ids = _route(router, name, hidden_states)
    return logits, weights.to(hidden_states.dtype), ids.long()


def run_switched_router(
    router: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Our experts take f32 weights and int32 ids, which saves two casts. Other code gets the usual dtypes."""
    if not takes_dtype(hidden_states) or why_router_stays(router):
        return type(router).forward(router, hidden_states, *args, **kwargs)
    name = known_router(router)
    logits, weights, ids = _route(router, name, hidden_states, *args, **kwargs)
    if implementation_of(router._lanewise_experts_config, "experts") == NAME and not router._forward_hooks:
        return logits, weights, ids
    stays_f32 = name in (*_GROUPED_ROUTERS, *_MINIMAX_ROUTERS)
    return logits, weights if stays_f32 else weights.to(hidden_states.dtype), ids.long()


def known_router(module: Any) -> str | None:
    return known_class(module, _ROUTERS)


def why_router_stays(router: Any) -> str | None:
    name = known_router(router)
    if name in (_V4_ROUTER, _HASH_ROUTER) and type(router.score_fn).__name__ not in _V4_SCORINGS:
        return f"the kernel does not score with {type(router.score_fn).__name__}"
    if name in _GROUPED_ROUTERS and router.top_k > router.num_experts // router.num_group * router.topk_group:
        return "it chooses more experts than its best groups hold"
    return None


def scores_in_f32(module: Any) -> bool:
    """Whether it is a router whose weight need not have the dtype of the activations."""
    return known_router(module) in _GROUPED_ROUTERS


def renormalizes(router: Any) -> bool | None:
    """Whether a softmax router's chosen weights sum to 1. None for any other module."""
    if known_router(router) in _SOFTMAX_ROUTERS or type(router).__name__ == _GRANITE_ROUTER:
        return getattr(router, "norm_topk_prob", True)
    return None


def _route(
    router: Any, name: str | None, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor, Tensor]:
    x, weight = hidden_states.flatten(0, -2), router.weight
    if name in _GROUPED_ROUTERS:
        x, weight = x.float(), weight.float()
    elif name in _MINIMAX_ROUTERS:
        x = x.to(weight.dtype)
    logits = project(x, weight, getattr(router, "bias", None))
    if name == _SIGMOID_ROUTER:
        logits, cap = logits.float(), router.router_logit_softcapping
        if cap > 0:
            logits = torch.tanh(logits / cap) * cap
    ids, weights = moe_route(logits, router.top_k, **_options(router, name, *args, **kwargs))
    return logits, weights, ids


def _options(router: Any, name: str | None, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """`moe_route`'s keywords. A hash router's caller passes the tokens, and MiniMax M2's passes the bias."""
    if name in _SOFTMAX_ROUTERS:
        return {"renormalize": getattr(router, "norm_topk_prob", True)}
    given = (*args, *kwargs.values())
    if name == _HASH_ROUTER:
        options = {"ids": router.tid2eid[given[0].flatten()]}
    else:
        options = {"bias": given[0] if given else router.e_score_correction_bias}
    if name in (_V4_ROUTER, _HASH_ROUTER):
        scoring = _V4_SCORINGS[type(router.score_fn).__name__]
        return {**options, "scoring": scoring, "scale": router.routed_scaling_factor}
    if name in _GROUPED_ROUTERS:
        options.update(num_groups=router.num_group, top_groups=router.topk_group)
        options.update(renormalize=router.norm_topk_prob, scale=router.routed_scaling_factor)
    return {**options, "scoring": "sigmoid"}
