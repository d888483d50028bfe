"""A linear layer on an MXFP4 weight."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from ..functional.matmul import mxfp4_matmul
from ..functional.mxfp4 import (
    BLOCK_SIZE,
    mxfp4_quantize,
)
from .dense_view import DenseView, refuse_write, wants_stored_bytes
from .packed import Packed, check_whole_blocks, frozen, zero_bytes


class MXFP4Linear(Packed, nn.Linear):
    """An `nn.Linear` whose frozen weight stays packed. A new one holds zeros, ready for a checkpoint."""

    _block_keys = ("weight",)
    _scale_keys = ("weight_scales",)
    dense_keys = ("weight",)
    _hf_quantized_needs_local_tp = True  # transformers' tensor parallelism then passes plain tensors.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dtype)
        check_whole_blocks("MXFP4Linear", in_features=in_features)
        self.in_features, self.out_features = in_features, out_features
        self.register_parameter("weight", zero_bytes(out_features, in_features // 2, device=device))
        self.weight_scales = zero_bytes(out_features, in_features // BLOCK_SIZE, device=device)
        self.register_parameter(
            "bias", nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype)) if bias else None
        )

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The dense weight [N, K], for code that reads it. The parameter of this name holds the blocks."""
        if "weight" not in self._parameters:
            raise AttributeError("weight")
        blocks, scales, dtype = self._blocks(), self.weight_scales, self.dense_dtype
        if torch.compiler.is_dynamo_compiling():  # The compiler drops the op if only its dtype is read.
            dense: Any = self._dense(blocks, scales, dtype)
            dense.packed_blocks = blocks
            return dense
        if wants_stored_bytes(sys._getframe(1)):
            return blocks
        shape = (blocks.shape[0], 2 * blocks.shape[1])
        view = DenseView(lambda: self._dense(blocks, scales, dtype), shape, dtype=dtype, device=blocks.device)
        view.packed_blocks = blocks
        return view

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, Tensor) and value.is_floating_point():
            if getattr(value, "packed_blocks", None) is self._blocks():  # As PEFT does when it unloads.
                return
            refuse_write()
        super().__setattr__(name, value)

    def _blocks(self) -> Any:
        return self._parameters["weight"]

    @classmethod
    def from_linear(cls, linear: nn.Linear) -> MXFP4Linear:
        """Quantizes the weight of `linear`, and shares its bias. `linear` is not changed."""
        layer = cls(linear.in_features, linear.out_features, False, device="meta", dtype=linear.weight.dtype)
        blocks, scales = mxfp4_quantize(linear.weight)
        layer.register_parameter("weight", frozen(blocks.flatten(1)))
        layer.weight_scales, layer.bias = frozen(scales), linear.bias
        return layer.train(linear.training)

    def to_dense(self, dtype: torch.dtype | None = None) -> nn.Linear:
        """A plain `nn.Linear` with the dequantized weight."""
        weight, bias = self._dense(self._blocks(), self.weight_scales, dtype), self.bias
        if bias is not None and bias.dtype != weight.dtype:
            bias = nn.Parameter(bias.detach().to(weight.dtype), bias.requires_grad)
        linear = nn.Linear(self.in_features, self.out_features, False, device="meta")
        linear.weight, linear.bias = nn.Parameter(weight), bias
        return linear.train(self.training)

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        return mxfp4_matmul(input, (self._blocks(), self.weight_scales), self.bias)
