"""Recognizes the gated activation of one of transformers' experts modules, without importing transformers."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

GPT_OSS_ALPHA = 1.702
HUB_REPOSITORY = "_kernel_repo"  # `kernels` leaves this on a module that it has given a Hub layer's forward.


class Gating(NamedTuple):
    """The keywords of `moe_experts` that say what happens between an expert's two matrices."""

    activation: str = "swiglu"
    limit: float | None = None
    alpha: float = GPT_OSS_ALPHA
    interleaved: bool = False

    def apply(self, gate_up: Tensor) -> Tensor:
        gate, up = (gate_up[..., 0::2], gate_up[..., 1::2]) if self.interleaved else gate_up.chunk(2, dim=-1)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if self.activation == "gpt_oss":
            return gate * torch.sigmoid(self.alpha * gate) * (up + 1)
        if self.activation == "gelu_tanh":
            return nn.functional.gelu(gate, approximate="tanh") * up
        return gate * torch.sigmoid(gate) * up


def gating_of(experts: nn.Module) -> Gating | None:
    """The gating that a module's `_apply_gate` computes, or None if `moe_experts` lacks it.

    Attributes do not identify it: gpt-oss's config says "silu", and some models clamp after the activation.
    So they only suggest candidates, and each is tried against the function itself.
    """
    apply_gate: Any = getattr(_without_hub_layers(experts), "_apply_gate", None)
    if apply_gate is None or not getattr(experts, "has_gate", True):
        return None
    limit, alpha = limit_and_alpha(experts)
    # Every pairing of small, clamped and huge values, whichever way gates and ups are laid out.
    values = torch.tensor([-1e4, -12.0, -1.5, -0.25, 0.5, 2.0, 12.0, 1e4], dtype=torch.float32, device="cpu")
    probe = torch.cartesian_prod(values, values, values).repeat(1, 2)[:, :4]
    try:
        with torch.no_grad():
            observed = apply_gate(probe.clone())
    except (RuntimeError, ValueError):  # It has parameters or a fixed width, so it is not one that we have.
        return None
    for interleaved, clamp in itertools.product((False, True), (None, limit)):
        for candidate in (
            Gating("swiglu", clamp, interleaved=interleaved),
            Gating("gpt_oss", clamp, alpha, interleaved),
            Gating("gelu_tanh", clamp, interleaved=interleaved),
        ):
            expected = candidate.apply(probe)
            if observed.shape == expected.shape and torch.allclose(observed.float(), expected, 1e-5, 1e-6):
                return candidate
    return None


def _without_hub_layers(experts: nn.Module) -> nn.Module:
    """A shallow copy whose activation runs its class's forward, since a Hub layer's takes no CPU tensor."""
    own = {
        name: partial(type(child).forward, child)
        for name, child in experts.named_children()
        if HUB_REPOSITORY in vars(child)
    }
    shell = object.__new__(type(experts))
    vars(shell).update(vars(experts), _modules=experts._modules | own)
    return shell


def limit_and_alpha(experts: nn.Module) -> tuple[float | None, float]:
    """The values in the module's attributes. Only `gating_of` can tell whether it uses them."""
    alpha = _number(experts, "alpha", "swiglu_alpha") or GPT_OSS_ALPHA
    return _number(experts, "limit", "swiglu_limit"), alpha


def _number(module: nn.Module, *names: str) -> float | None:
    for name in names:
        # This runs in every step, and nn.Module is slow to say that it lacks an attribute.
        value = getattr(module, name) if name in module.__dict__ or hasattr(type(module), name) else None
        if isinstance(value, (int, float)):
            return float(value)
    return None
