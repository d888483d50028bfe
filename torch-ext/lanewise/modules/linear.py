"""A linear layer on a packed weight."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..functional.matmul import linear as packed_linear
from ..functional.quantized import QuantizedWeight
from .matrix import PackedMatrix
from .packed import check_whole_blocks, expanded, rounded, zero_weight


class QuantizedLinear(PackedMatrix, nn.Linear):  # type: ignore[override]
    """An `nn.Linear` whose frozen weight stays packed. It shares the tensors that it is given."""

    _hf_quantized_needs_local_tp = True  # transformers' tensor parallelism then passes plain tensors.

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype | None) -> None:
        super().__init__(dtype)
        self.out_features, self.in_features = weight.shape
        self._hold(weight)
        is_ready = bias is None or isinstance(bias, nn.Parameter)
        self.register_parameter("bias", bias if is_ready else nn.Parameter(bias))  # type: ignore[arg-type]

    @staticmethod
    def from_packed(
        weight: QuantizedWeight, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Any:
        """As the constructor, but an MXFP4 weight gives an `MXFP4Linear`."""
        layer = object.__new__(MXFP4Linear if weight.format == "mxfp4" else QuantizedLinear)
        QuantizedLinear.__init__(layer, weight, bias, dtype)
        return layer

    @staticmethod
    def replacing(linear: nn.Linear, weight: QuantizedWeight) -> Any:
        """`linear` with another weight. They share the bias."""
        return QuantizedLinear.from_packed(weight, linear.bias, linear.weight.dtype).train(linear.training)

    def to_dense(self, dtype: torch.dtype | None = None) -> nn.Linear:
        """A plain `nn.Linear` with the dequantized weight."""
        weight, bias = expanded(self.packed(), dtype or self.dense_dtype), self.bias
        if bias is not None and bias.dtype != weight.dtype:
            bias = nn.Parameter(bias.detach().to(weight.dtype), bias.requires_grad)
        linear = nn.Linear(self.in_features, self.out_features, False, device="meta")
        linear.weight, linear.bias = nn.Parameter(weight), bias
        return linear.train(self.training)

    def forward(self, input: Tensor) -> Tensor:
        return packed_linear(input, self.packed(), self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format!r}"


class MXFP4Linear(QuantizedLinear):
    """A `QuantizedLinear` in MXFP4. A new one holds zeros, ready for a checkpoint."""

    is_mxfp4 = True
    format = "mxfp4"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_whole_blocks("MXFP4Linear", in_features=in_features)
        zeros = torch.zeros(out_features, device=device, dtype=dtype) if bias else None
        super().__init__(zero_weight((out_features, in_features), "mxfp4", device), zeros, dtype)

    @classmethod
    def from_linear(cls, linear: nn.Linear) -> MXFP4Linear:
        """Quantizes the weight of `linear`, and shares its bias. `linear` is not changed."""
        layer = cls(linear.in_features, linear.out_features, False, device="meta", dtype=linear.weight.dtype)
        layer._hold(rounded(linear.weight, "mxfp4"))
        layer.bias = linear.bias
        return layer.train(linear.training)
