"""A linear layer on an MXFP4 weight."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..matmul import mxfp4_matmul
from ..mxfp4 import (
    BLOCK_SIZE,
    mxfp4_quantize,
)
from .packed import Packed, check_whole_blocks, frozen, zero_bytes


class MXFP4Linear(Packed, nn.Linear):
    """An `nn.Linear` whose frozen weight stays packed. A new one holds zeros, ready for a checkpoint."""

    _block_keys = ("weight",)
    _scale_keys = ("weight_scales",)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear's own would allocate a dense weight.
        check_whole_blocks("MXFP4Linear", in_features=in_features)
        self.in_features, self.out_features = in_features, out_features
        self.dense_dtype = dtype or torch.get_default_dtype()
        self.weight = zero_bytes(out_features, in_features // 2, device=device)
        self.weight_scales = zero_bytes(out_features, in_features // BLOCK_SIZE, device=device)
        self.register_parameter(
            "bias", nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype)) if bias else None
        )

    @classmethod
    def from_linear(cls, linear: nn.Linear) -> MXFP4Linear:
        """Quantizes the weight of `linear`, and shares its bias. `linear` is not changed."""
        layer = cls(linear.in_features, linear.out_features, False, device="meta", dtype=linear.weight.dtype)
        blocks, scales = mxfp4_quantize(linear.weight)
        layer.weight, layer.weight_scales, layer.bias = (
            frozen(blocks.flatten(1)),
            frozen(scales),
            linear.bias,
        )
        return layer.train(linear.training)

    def to_dense(self, dtype: torch.dtype | None = None) -> nn.Linear:
        """A plain `nn.Linear` with the dequantized weight."""
        weight, bias = self._dense(self.weight, self.weight_scales, dtype), self.bias
        if bias is not None and bias.dtype != weight.dtype:
            bias = nn.Parameter(bias.detach().to(weight.dtype), bias.requires_grad)
        linear = nn.Linear(self.in_features, self.out_features, False, device="meta")
        linear.weight, linear.bias = nn.Parameter(weight), bias
        return linear.train(self.training)

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        return mxfp4_matmul(input, (self.weight, self.weight_scales), self.bias)
