"""What a packed linear layer and a packed embedding share: one matrix, which `.weight` shows as dense."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from ..functional.quantized import QuantizedWeight
from .dense_view import DenseView, refuse_write, wants_stored_bytes
from .packed import Packed, expanded, frozen


class PackedMatrix(Packed):
    block_keys = dense_keys = ("weight",)
    scale_keys = ("weight_scales",)

    format: str
    weight_scales: Tensor

    @property
    def formats(self) -> tuple[str, ...]:  # type: ignore[override]
        return (self.format,)

    def packed(self) -> QuantizedWeight:
        """The parameters themselves. Another module that is made from them is tied to this one."""
        parameters: Any = self._parameters
        return QuantizedWeight(parameters["weight"], parameters["weight_scales"], self.format)

    def _hold(self, weight: QuantizedWeight) -> None:
        codes, scales, self.format = weight
        self._parameters.update(weight=frozen(codes), weight_scales=frozen(scales))

    @property
    def weight(self) -> Tensor:
        """The dense weight [N, K], for code that reads it. The parameter of this name holds the codes."""
        if "weight" not in self._parameters:
            raise AttributeError("weight")
        packed, dtype = self.packed(), self.dense_dtype
        if torch.compiler.is_dynamo_compiling():  # The compiler drops the op if only its dtype is read.
            dense: Any = expanded(packed, dtype)
        elif wants_stored_bytes(sys._getframe(1)):
            return packed.codes
        else:
            dense = DenseView(
                lambda: expanded(packed, dtype), packed.shape, dtype=dtype, device=packed.codes.device
            )
        dense.packed_blocks = packed.codes
        return dense

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, Tensor) and value.is_floating_point():
            if getattr(value, "packed_blocks", None) is self.packed().codes:  # As PEFT does when it unloads.
                return
            refuse_write()
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
