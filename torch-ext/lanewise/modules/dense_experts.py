"""What packed experts expand to when they have no original module to go back to."""

from __future__ import annotations

from torch import Tensor, nn

from ..functional.experts import moe_experts
from .gating import Gating

_PROJECTIONS = ("gate_up_proj", "down_proj")


class DenseExperts(nn.Module):
    """A dequantized `QuantizedExperts` that replaced no module. Weights are [E, in, out], as in gpt-oss."""

    is_transposed = True

    def __init__(self, gating: Gating) -> None:
        super().__init__()
        self.gating = gating

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        return self.gating.apply(gate_up)

    @property
    def limit(self) -> float | None:
        return self.gating.limit

    @property
    def alpha(self) -> float:
        return self.gating.alpha

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        gate_up, down = (self.get_parameter(name).mT for name in _PROJECTIONS)
        gate_up_bias, down_bias = (getattr(self, f"{name}_bias", None) for name in _PROJECTIONS)
        return moe_experts(
            hidden_states,
            top_k_index,
            top_k_weights,
            gate_up,
            down,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            **self.gating._asdict(),
        )
