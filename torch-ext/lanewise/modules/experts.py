"""A layer's experts on packed weights, and conversion from and to dense experts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Callable

import torch
from torch import Tensor, nn

from ..functional.experts import expert_matmul, moe_experts
from ..functional.low_rank import Adapted, LowRank, adapted_experts
from ..functional.mxfp4 import BLOCK_BYTES, BLOCK_SIZE, FLOAT_DTYPES
from ..functional.quantized import QuantizedWeight
from .dense_experts import DenseExperts
from .dense_view import DenseView
from .gating import GPT_OSS_ALPHA, Gating, gating_of
from .packed import Packed, check_whole_blocks, expanded, frozen, rounded, without_parameters, zero_weight

_GATED, _UNGATED = ("gate_up_proj", "down_proj"), ("up_proj", "down_proj")
Adapters = Mapping[str, Sequence[LowRank]]

_OWN = "own"  # As `activation`: moe_experts lacks it, so the replaced module computes it.


class QuantizedExperts(Packed):
    """The frozen experts of one layer, under gpt-oss's checkpoint keys. It shares the tensors it is given."""

    projections = _GATED

    def __init__(
        self,
        weights: Sequence[QuantizedWeight],
        biases: Sequence[Tensor | None],
        gating: Gating,
        dtype: torch.dtype | None,
        projections: tuple[str, str] = _GATED,
    ) -> None:
        super().__init__(dtype)
        self.num_experts, self.hidden_size, self.intermediate_size = weights[1].shape
        self.activation, self.limit, self.alpha, self.interleaved = gating
        self.projections, self.formats = projections, tuple(weight.format for weight in weights)
        # The module that this one replaced, without its weights. A tuple keeps it from being a submodule.
        self._replaced: tuple[nn.Module, ...] = ()
        for name, (codes, scales, format), bias in zip(projections, weights, biases):
            blocks = codes.unflatten(-1, (-1, BLOCK_BYTES)) if format == "mxfp4" else codes
            self.register_parameter(f"{name}_blocks", frozen(blocks))
            self.register_parameter(f"{name}_scales", frozen(scales))
            self.register_parameter(f"{name}_bias", None if bias is None else frozen(bias))

    @staticmethod
    def from_packed(
        gate_up: QuantizedWeight,
        down: QuantizedWeight,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        gating: Gating | None = None,
        dtype: torch.dtype | None = None,
        projections: tuple[str, str] = _GATED,
    ) -> Any:
        """The activation is SwiGLU unless `gating` is given. Two MXFP4 weights give an `MXFP4Experts`."""
        experts = object.__new__(
            MXFP4Experts if gate_up.format == down.format == "mxfp4" else QuantizedExperts
        )
        biases = gate_up_bias, down_bias
        QuantizedExperts.__init__(experts, (gate_up, down), biases, gating or Gating(), dtype, projections)
        return experts

    @staticmethod
    def why_unfit(experts: nn.Module) -> str | None:
        """Why packed experts cannot stand in for a module, or None if they can."""
        parameters, names = dict(experts.named_parameters()), projections_of(experts)
        is_known = set(names) <= set(parameters) and set(experts.state_dict()) <= set(_with_biases(names))
        if not is_known or parameters["down_proj"].dim() != 3:
            return f"its parameters are not {names[0]} and down_proj, stacked by expert, and their biases"
        if any(parameters[name].dtype not in FLOAT_DTYPES for name in names):
            return "its weights are not bfloat16, float16 or float32"
        if any(size % BLOCK_SIZE for size in parameters["down_proj"].shape[1:]):
            return f"its hidden and intermediate sizes are not both multiples of {BLOCK_SIZE}"
        if getattr(experts, "has_post_expert_norm", False):
            return "it has a norm after each expert"
        if not hasattr(experts, "_apply_gate"):
            return "its class does not use transformers' experts interface"
        has_biases = len(parameters) > len(names)
        return (
            "it has biases, and moe_experts lacks its activation"
            if has_biases and not gating_of(experts)
            else None
        )

    @staticmethod
    def replacing(experts: Any, gate_up: QuantizedWeight, down: QuantizedWeight) -> Any:
        """One of transformers' experts modules with other weights, which are [E, out, in]."""
        names = projections_of(experts)
        packed = QuantizedExperts.from_packed(
            gate_up,
            down,
            gate_up_bias=getattr(experts, f"{names[0]}_bias", None),
            down_bias=getattr(experts, "down_proj_bias", None),
            gating=gating_of(experts) or Gating(_OWN),
            dtype=experts.down_proj.dtype,
            projections=names,
        )
        packed._replaced = (without_parameters(experts),)
        return packed.train(experts.training)

    @property
    def block_keys(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(f"{name}_blocks" for name in self.projections)

    @property
    def scale_keys(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(f"{name}_scales" for name in self.projections)

    @property
    def dense_keys(self) -> tuple[str, ...]:  # type: ignore[override]
        return _with_biases(self.projections)

    @property
    def is_transposed(self) -> bool:
        """Whether the dense module stores its weights as [E, in, out]."""
        return getattr(self._replaced[0] if self._replaced else DenseExperts, "is_transposed", False)

    def dense_views(self) -> dict[str, Tensor]:
        """The two weights as the dense module has them, and in its order. They are expanded only if read."""

        def view(weight: QuantizedWeight) -> Tensor:
            (experts, n, k), dtype = weight.shape, self.dense_dtype
            return DenseView(
                lambda: transposed_for(self, expanded(weight, dtype)).contiguous(),
                (experts, k, n) if self.is_transposed else (experts, n, k),
                dtype=dtype,
                device=weight.codes.device,
            )

        views = dict(zip(self.projections, map(view, self.packed())))
        order = self._replaced[0]._parameters if self._replaced else views
        return {name: views[name] for name in order if name in views}

    def packed(self) -> tuple[QuantizedWeight, ...]:
        """The weights before and after the activation."""
        return tuple(each._replace(codes=each.codes.flatten(2)) for each in self.stored())

    def stored(self) -> tuple[QuantizedWeight, QuantizedWeight]:
        """`packed`, for the ops, which take MXFP4's blocks as they are. A view would cost host time."""
        own: Any = self._parameters
        first = self.projections[0]
        return (
            QuantizedWeight(own[f"{first}_blocks"], own[f"{first}_scales"], self.formats[0]),
            QuantizedWeight(own["down_proj_blocks"], own["down_proj_scales"], self.formats[1]),
        )

    def biases(self) -> tuple[Tensor | None, Tensor | None]:
        return self._parameters[f"{self.projections[0]}_bias"], self._parameters["down_proj_bias"]

    def gating(self) -> Gating | None:
        """None if `moe_experts` lacks the activation."""
        is_own = self.activation == _OWN
        return None if is_own else Gating(self.activation, self.limit, self.alpha, self.interleaved)

    def to_dense(self, dtype: torch.dtype | None = None) -> nn.Module:
        """The module that this one came from, or else a `DenseExperts`, with the dequantized weights."""
        dense = (
            without_parameters(self._replaced[0])
            if self._replaced
            else DenseExperts(self.gating() or Gating())
        )
        for name, packed, bias in zip(self.projections, self.packed(), self.biases()):
            weight = expanded(packed, dtype or self.dense_dtype)
            weights = {name: transposed_for(dense, weight).contiguous()}
            if bias is not None:
                weights[f"{name}_bias"] = bias.detach().to(weight.dtype)
            for key, value in weights.items():
                dense.register_parameter(key, nn.Parameter(value, requires_grad=bool(self._replaced)))
        return dense.train(self.training)

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        adapters: Adapters | None = None,
    ) -> Tensor:
        """`adapters` holds low-rank terms to add to the weights, by the name of the projection."""
        if adapters:
            terms = (adapters.get(name, ()) for name in self.projections)
            first, down = map(Adapted, self.stored(), self.biases(), terms)
            activate = gating.apply if (gating := self.gating()) else _activation_of(self._replaced[0])
            return adapted_experts(hidden_states, top_k_index, top_k_weights, first, down, activate)
        arguments = hidden_states, top_k_index, top_k_weights, *self.stored()
        if self.activation == _OWN:
            return run_with_own_activation(self._replaced[0], *arguments)
        gate_up_bias, down_bias = self.biases()
        return moe_experts(
            *arguments,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            activation=self.activation,
            limit=self.limit,
            alpha=self.alpha,
            interleaved=self.interleaved,
        )

    def extra_repr(self) -> str:
        names = ("num_experts", "hidden_size", "intermediate_size", "activation", "formats")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


class MXFP4Experts(QuantizedExperts):
    """`QuantizedExperts` in MXFP4, with gpt-oss's activation by default. A new one holds zeros."""

    is_mxfp4 = True
    formats = ("mxfp4", "mxfp4")

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = True,
        *,
        activation: str = "gpt_oss",
        limit: float | None = 7.0,
        alpha: float = GPT_OSS_ALPHA,
        interleaved: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_whole_blocks("MXFP4Experts", hidden_size=hidden_size, intermediate_size=intermediate_size)
        shapes = (
            (num_experts, 2 * intermediate_size, hidden_size),
            (num_experts, hidden_size, intermediate_size),
        )
        super().__init__(
            [zero_weight(shape, "mxfp4", device) for shape in shapes],
            [torch.zeros(shape[:2], device=device, dtype=dtype) if bias else None for shape in shapes],
            Gating(activation, limit, alpha, interleaved),
            dtype,
        )

    @classmethod
    def from_experts(cls, experts: nn.Module) -> MXFP4Experts:
        """Quantizes one of transformers' experts modules, which is not changed. It may be on "meta"."""
        if reason := cls.why_unfit(experts):
            raise RuntimeError(f"MXFP4Experts: {type(experts).__name__} cannot be packed, because {reason}")
        return cls.replacing(experts, *(rounded(weight, "mxfp4") for weight in stacks_of(experts)))


def projections_of(experts: nn.Module) -> tuple[str, str]:
    return _GATED if getattr(experts, "has_gate", True) else _UNGATED


def stacks_of(experts: nn.Module) -> list[Tensor]:
    """The two weights of dense experts, as [E, out, in]."""
    return [transposed_for(experts, experts.get_parameter(name)) for name in projections_of(experts)]


def transposed_for(experts: nn.Module, weight: Tensor) -> Tensor:
    """Converts, in either direction, between [E, out, in] and the order that `experts` stores."""
    return weight.mT if getattr(experts, "is_transposed", False) else weight


def run_with_own_activation(
    experts: Any, x: Tensor, ids: Tensor, weights: Tensor, first: Any, down: Any
) -> Tensor:
    """The activation of one of transformers' experts modules, between two of our matmuls."""
    inner = _activation_of(experts)(expert_matmul(x, ids, first).flatten(0, 1))
    outputs = expert_matmul(inner.unflatten(0, ids.shape), ids, down)
    return (outputs * weights[..., None].float()).sum(1).to(x.dtype)


def _activation_of(experts: Any) -> Callable[[Tensor], Tensor]:
    return experts._apply_gate if experts.has_gate else experts.act_fn


def _with_biases(names: tuple[str, ...]) -> tuple[str, ...]:
    return (*names, *(f"{name}_bias" for name in names))
