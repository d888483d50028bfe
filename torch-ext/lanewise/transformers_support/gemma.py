"""Gemma 4's router and rotary, outside a fused layer. They are known by class."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor, nn

from ..functional.routing import moe_route
from ..functional.tokenwise import rotary, suit_kernels, takes_dtype
from . import internals
from .probing import agree, probe_values
from .rotary import turned
from .wrappers import known_class

ROTARY = "apply_rotary_pos_emb"


def is_router(module: nn.Module) -> bool:
    return known_class(module, ("Gemma4TextRouter",)) is not None


def is_attention(module: nn.Module) -> bool:
    return known_class(module, ("Gemma4TextAttention", "Gemma4UnifiedTextAttention")) is not None


def run_router(router: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the probabilities, the weights and the ids, in the dtypes of the module's own forward."""
    if not takes_dtype(hidden_states) or hidden_states.dim() != 2:
        return type(router).forward(router, hidden_states)
    logits = router.proj(router.norm(hidden_states) * router.scale * router.scalar_root_size)
    ids, weights = moe_route(logits, router.config.top_k_experts)
    ids = ids.long()
    return logits.softmax(-1, torch.float32), weights * router.per_expert_scale[ids], ids


def why_rotary_stays(attention: nn.Module) -> str | None:
    forward = internals.undecorated(type(attention).forward)
    own = forward and forward.__globals__.get(ROTARY)
    if own is None:
        return "other code has replaced the forward that calls it"
    return None if _turns_halves(own) else "it rotates in another way"


def run_attention(attention: Any, *args: Any, **kwargs: Any) -> Any:
    """The module's own forward, with our rotary. That is a plain function there, so it has no hook."""
    forward = type(attention).forward
    # A compiler does better, since it fuses the rotary with its neighbours.
    if not torch.compiler.is_compiling() and not why_rotary_stays(attention):
        bare: Any = internals.undecorated(forward)
        if not internals.has_renamed_cache(bare, kwargs):
            forward = internals.with_global(
                bare, ROTARY, functools.partial(_rotate, bare.__globals__[ROTARY])
            )
    return forward(attention, *args, **kwargs)


def _rotate(
    own: Callable[..., Tensor], x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> Tensor:
    if unsqueeze_dim == 2 and x.dim() == 4 and suit_kernels(x, cos, sin):
        batch, tokens, _, size = x.shape
        if (
            size % 16 == 0
            and cos.shape == sin.shape
            and cos.shape in ((batch, tokens, size), (1, tokens, size))
        ):
            heads = x.transpose(1, 2)
            return rotary(heads, heads[:, :0], cos, sin)[0].transpose(1, 2)
    return own(x, cos, sin, unsqueeze_dim)


@functools.cache
def _turns_halves(function: Callable[..., Tensor]) -> bool:
    x, (cos, sin) = probe_values(2, 3, 4, 32), probe_values(2, 2, 3, 32)
    return agree(function, (x, cos, sin, 2), turned(x, cos[:, :, None], sin[:, :, None]))
