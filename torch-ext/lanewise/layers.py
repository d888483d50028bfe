"""Layers for `kernels.kernelize`. Each lends its forward to a module of transformers, and holds nothing."""

from __future__ import annotations

from torch import Tensor, nn

from .transformers_support.experts import run_experts
from .transformers_support.routers import run_router

__all__ = ["Experts", "SoftmaxTopKRouter"]


class Experts(nn.Module):
    """For any experts module that takes an `experts_implementation`. Its weights get no gradient."""

    has_backward = True
    can_torch_compile = True

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return run_experts(self, hidden_states, top_k_index, top_k_weights)


class SoftmaxTopKRouter(nn.Module):
    """For the routers of gpt-oss, Laguna, Mixtral, OLMoE and Qwen."""

    has_backward = True
    can_torch_compile = True

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return run_router(self, hidden_states)
