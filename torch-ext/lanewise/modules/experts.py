"""A layer's experts on MXFP4 weights, and conversion from and to dense experts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..functional.experts import moe_experts
from ..functional.mxfp4 import (
    BLOCK_BYTES,
    BLOCK_SIZE,
    FLOAT_DTYPES,
    mxfp4_quantize,
)
from .gating import Gating, gating_of
from .packed import Packed, check_whole_blocks, frozen, portable_attributes, zero_bytes

_PROJECTIONS = ("gate_up_proj", "down_proj")


class MXFP4Experts(Packed):
    """The frozen experts of one layer, under gpt-oss's checkpoint keys and with its activation by default."""

    _block_keys = ("gate_up_proj_blocks", "down_proj_blocks")
    _scale_keys = ("gate_up_proj_scales", "down_proj_scales")
    dense_keys = (*_PROJECTIONS, *(f"{name}_bias" for name in _PROJECTIONS))

    gate_up_proj_blocks: Tensor
    gate_up_proj_scales: Tensor
    gate_up_proj_bias: Tensor | None
    down_proj_blocks: Tensor
    down_proj_scales: Tensor
    down_proj_bias: Tensor | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = True,
        *,
        activation: str = "gpt_oss",
        limit: float | None = 7.0,
        alpha: float = 1.702,
        interleaved: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dtype)
        check_whole_blocks("MXFP4Experts", hidden_size=hidden_size, intermediate_size=intermediate_size)
        self.num_experts, self.hidden_size, self.intermediate_size = (
            num_experts,
            hidden_size,
            intermediate_size,
        )
        self.activation, self.limit, self.alpha, self.interleaved = activation, limit, alpha, interleaved
        # The module that this one replaced, without its weights. A tuple keeps it from being a submodule.
        self._replaced: tuple[nn.Module, ...] = ()
        shapes = ((2 * intermediate_size, hidden_size), (hidden_size, intermediate_size))
        for name, (n, k) in zip(_PROJECTIONS, shapes):
            blocks = (num_experts, n, k // BLOCK_SIZE)
            zeros = frozen(torch.zeros(num_experts, n, device=device, dtype=dtype)) if bias else None
            self.register_parameter(f"{name}_blocks", zero_bytes(*blocks, BLOCK_BYTES, device=device))
            self.register_parameter(f"{name}_scales", zero_bytes(*blocks, device=device))
            self.register_parameter(f"{name}_bias", zeros)

    @staticmethod
    def why_unfit(experts: nn.Module) -> str | None:
        """Why `from_experts` would refuse a module, or None if it takes it."""
        parameters = dict(experts.named_parameters())
        if "up_proj" in parameters and not getattr(experts, "has_gate", True):
            return "its experts have no gate"
        is_known = set(_PROJECTIONS) <= set(parameters) and set(experts.state_dict()) <= set(
            MXFP4Experts.dense_keys
        )
        if not is_known or parameters["down_proj"].dim() != 3:
            return "its parameters are not gate_up_proj and down_proj, stacked by expert, and their biases"
        if any(parameters[name].dtype not in FLOAT_DTYPES for name in _PROJECTIONS):
            return "its weights are not bfloat16, float16 or float32"
        if any(size % BLOCK_SIZE for size in parameters["down_proj"].shape[1:]):
            return f"its hidden and intermediate sizes are not both multiples of {BLOCK_SIZE}"
        if getattr(experts, "has_post_expert_norm", False):
            return "it has a norm after each expert"
        if not hasattr(experts, "_apply_gate"):
            return "its class does not use transformers' experts interface"
        return None if gating_of(experts) else 'its activation is neither "swiglu" nor "gpt_oss"'

    @classmethod
    def from_experts(cls, experts: nn.Module) -> MXFP4Experts:
        """Quantizes one of transformers' experts modules, which is not changed. It may be on "meta"."""
        reason, gating = cls.why_unfit(experts), gating_of(experts)
        if reason or not gating:
            raise RuntimeError(f"MXFP4Experts: {type(experts).__name__} cannot be packed, because {reason}")
        dense = {name: _transposed_for(experts, experts.get_parameter(name)) for name in _PROJECTIONS}
        count, hidden, inner = dense["down_proj"].shape
        dtype = dense["down_proj"].dtype
        packed = cls(count, hidden, inner, False, **gating._asdict(), device="meta", dtype=dtype)
        for name, weight in dense.items():
            blocks, scales = _quantize_by_expert(weight)
            bias = getattr(experts, f"{name}_bias", None)
            setattr(packed, f"{name}_blocks", frozen(blocks))
            setattr(packed, f"{name}_scales", frozen(scales))
            setattr(packed, f"{name}_bias", None if bias is None else frozen(bias))
        packed._replaced = (_without_parameters(experts),)
        return packed.train(experts.training)

    def to_dense(self, dtype: torch.dtype | None = None) -> nn.Module:
        """The module that this one came from, or else a `DenseExperts`, with the dequantized weights."""
        if self._replaced:
            dense = _without_parameters(self._replaced[0])
        else:
            dense = DenseExperts(Gating(self.activation, self.limit, self.alpha, self.interleaved))
        for name in _PROJECTIONS:
            weight = self._dense(getattr(self, f"{name}_blocks"), getattr(self, f"{name}_scales"), dtype)
            weights = {name: _transposed_for(dense, weight).contiguous()}
            if (bias := getattr(self, f"{name}_bias")) is not None:
                weights[f"{name}_bias"] = bias.detach().to(weight.dtype)
            for key, value in weights.items():
                dense.register_parameter(key, nn.Parameter(value, requires_grad=bool(self._replaced)))
        return dense.train(self.training)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return moe_experts(
            hidden_states,
            top_k_index,
            top_k_weights,
            (self.gate_up_proj_blocks, self.gate_up_proj_scales),
            (self.down_proj_blocks, self.down_proj_scales),
            gate_up_bias=self.gate_up_proj_bias,
            down_bias=self.down_proj_bias,
            activation=self.activation,
            limit=self.limit,
            alpha=self.alpha,
            interleaved=self.interleaved,
        )

    def extra_repr(self) -> str:
        names = ("num_experts", "hidden_size", "intermediate_size", "activation")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


class DenseExperts(nn.Module):
    """A dequantized `MXFP4Experts` that replaced no module. Weights are [E, in, out], as in gpt-oss."""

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


def _transposed_for(experts: nn.Module, weight: Tensor) -> Tensor:
    """Converts, in either direction, between [E, out, in] and the order that `experts` stores."""
    return weight.mT if getattr(experts, "is_transposed", False) else weight


def _quantize_by_expert(weight: Tensor) -> tuple[Tensor, Tensor]:
    """A transposed weight must be copied to be quantized, and this copies one expert at a time."""
    if weight.is_contiguous() or weight.is_meta:
        return mxfp4_quantize(weight)
    blocks, scales = zip(*(mxfp4_quantize(matrix) for matrix in weight.detach()))
    return torch.stack(blocks), torch.stack(scales)


def _without_parameters(module: nn.Module) -> nn.Module:
    shell = object.__new__(type(module))
    vars(shell).update(portable_attributes(module))
    shell._parameters = dict.fromkeys(module._parameters)
    return shell
