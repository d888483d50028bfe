"""Layers for `kernels.kernelize`. Each replaces the forward of a transformers module, and has no state."""

from __future__ import annotations

from torch import Tensor, nn

from .transformers_support.experts import run_experts
from .transformers_support.norms import run_norm
from .transformers_support.rotary import run_rotary
from .transformers_support.routers import run_router

__all__ = ["Experts", "RMSNorm", "Rotary", "SoftmaxTopKRouter"]


class Experts(nn.Module):
    """For any experts module that takes an `experts_implementation`. Its weights get no gradient."""

    has_backward = True
    can_torch_compile = True

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return run_experts(self, hidden_states, top_k_index, top_k_weights)


class SoftmaxTopKRouter(nn.Module):
    """For the routers of gpt-oss, Laguna, MiniMax-Text-01, Mixtral, OLMoE and Qwen."""

    has_backward = True
    can_torch_compile = True

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return run_router(self, hidden_states)


class RMSNorm(nn.Module):
    """For RMS norms that scale by weight, or by 1 + weight. Training and compiling use the module's own."""

    has_backward = True
    can_torch_compile = True

    def forward(self, hidden_states: Tensor) -> Tensor:
        return run_norm(self, hidden_states)


class Rotary(nn.Module):
    """For `apply_rotary_pos_emb`. Training and compiling use the model's own."""

    has_backward = True
    can_torch_compile = True

    def forward(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
    ) -> tuple[Tensor, Tensor]:
        return run_rotary(self, q, k, cos, sin, unsqueeze_dim)
