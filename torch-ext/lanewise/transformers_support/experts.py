"""The function for transformers' `ExpertsInterface`."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..functional.experts import moe_experts
from ..functional.formats import DENSE_CODE
from ..functional.quantized import operands
from ..functional.tokenwise import takes_dtype
from ..modules.experts import run_with_own_activation
from ..modules.gating import GPT_OSS_ALPHA, Gating, gating_of, limit_and_alpha
from ..modules.packed import is_packed
from .internals import eager_experts_of, implementation_of


class _Weights(NamedTuple):
    """A module's weights, read once for each call, because every read recomputes a parametrized one."""

    first: Tensor  # gate_up_proj, or up_proj in experts that have no gate.
    down: Tensor
    first_bias: Tensor | None
    down_bias: Tensor | None


def _probe(experts: nn.Module) -> tuple[Any, ...]:
    """The activation, whether it clamps and whether it interleaves, or () if `moe_experts` lacks it."""
    gating = gating_of(experts)
    return (gating.activation, gating.limit is not None, gating.interleaved) if gating else ()


def _probe_while_tracing(identity: int) -> tuple[Any, ...]:
    """Takes the module's id, as torch 2.11 passes only constants here. The trace keeps the module alive."""
    return _probe(ctypes.cast(identity, ctypes.py_object).value)


# The same as `torch.compiler.assume_constant_result`, whose imports take seconds. The probe then runs once,
# while torch.compile traces, and stays out of the graph.
_probe_while_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _form(experts: nn.Module, has_limit: bool) -> tuple[Any, ...]:
    """`_probe`, cached on the module as plain values, so that layers which agree share compiled code."""
    name = "_lanewise_form_with_limit" if has_limit else "_lanewise_form"
    if not hasattr(experts, name):
        if torch.compiler.is_compiling():
            return _probe_while_tracing(id(experts))
        setattr(experts, name, _probe(experts))
    return getattr(experts, name)


def why_not_served(experts: Any, down: Any) -> str | None:
    """Why the kernels cannot run this module, whose `down_proj` is `down`."""
    if not hasattr(experts, "is_transposed"):
        return "it does not say how it stores its weights"
    if getattr(experts, "has_post_expert_norm", False):
        return "it has a norm after each expert"
    if not down.is_floating_point() or down.element_size() == 1:
        return f"its weights are {down.dtype}"
    if down.shape[1] % 8 or down.shape[2] % 8:
        return "its hidden and intermediate sizes are not both multiples of 8"
    if experts.has_bias and not _form(experts, limit_and_alpha(experts)[0] is not None):
        return "it has biases, and moe_experts lacks its activation"
    return None


def run_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """If the kernels cannot run the call, a switched model falls back to its own code. Any other raises."""
    stock = vars(experts).get("_lanewise_stock_experts")
    weights = _weights_for_kernels(experts, hidden_states, can_fall_back=stock is not None)
    if weights is not None:
        return _run_kernels(experts, weights, hidden_states, top_k_index, top_k_weights)

    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    run = ALL_EXPERTS_FUNCTIONS.get_interface(stock, eager_experts_of(experts))
    return run(experts, hidden_states, top_k_index.long(), top_k_weights.to(hidden_states.dtype))


def _weights_for_kernels(experts: Any, hidden_states: Tensor, can_fall_back: bool) -> _Weights | None:
    """The weights, or None if this call is to fall back."""
    down: Any = getattr(experts, "down_proj", None)
    reason = why_not_served(experts, down)
    if can_fall_back and (reason or not takes_dtype(hidden_states)):
        return None
    if reason:
        raise RuntimeError(
            f'experts_implementation="lanewise" does not support {type(experts).__name__}, because {reason}. '
            'Use "grouped_mm" or "eager".'
        )
    return _weights_of(experts, down)


def _weights_of(experts: Any, down: Tensor) -> _Weights:
    first = experts.gate_up_proj if experts.has_gate else experts.up_proj
    return _Weights(
        first.mT if experts.is_transposed else first,
        down.mT if experts.is_transposed else down,
        experts.gate_up_proj_bias if experts.has_bias else None,
        experts.down_proj_bias if experts.has_bias else None,
    )


def _gating(experts: nn.Module) -> Gating | None:
    limit, alpha = limit_and_alpha(experts)
    if not (form := _form(experts, limit is not None)):
        return None
    activation, clamps, interleaved = form
    alpha = alpha if activation == "gpt_oss" else GPT_OSS_ALPHA
    return Gating(activation, limit if clamps else None, alpha, interleaved)


def _run_kernels(
    experts: Any, weights: _Weights, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    first, down = weights.first, weights.down
    if (gating := _gating(experts)) is not None:
        return moe_experts(
            hidden_states,
            top_k_index,
            top_k_weights,
            first,
            down,
            gate_up_bias=weights.first_bias,
            down_bias=weights.down_bias,
            activation=gating.activation,
            limit=gating.limit,
            alpha=gating.alpha,
            interleaved=gating.interleaved,
        ).to(hidden_states.dtype)
    return run_with_own_activation(experts, hidden_states, top_k_index, top_k_weights, first, down)


def operands_of(experts: Any) -> tuple[Any, ...] | None:
    """The weights and activation as the op `moe_experts` takes them, if the module runs just that op."""
    if is_packed(experts):
        weights = [each for weight in experts.stored() for each in operands("moe_experts", "weight", weight)]
        return (*weights, *experts.biases(), *gating) if (gating := experts.gating()) else None
    is_ours = implementation_of(vars(experts).get("config"), "experts") == "lanewise"
    if not is_ours or why_not_served(experts, getattr(experts, "down_proj", None)):
        return None
    gating, (first, down, *biases) = _gating(experts), _weights_of(experts, experts.down_proj)
    return None if gating is None else (first, None, DENSE_CODE, down, None, DENSE_CODE, *biases, *gating)
