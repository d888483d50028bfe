"""The MXFP4 format, and conversions to and from it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._ops import ops
from .dispatch import check_tensor, fake

BLOCK_SIZE = 32
BLOCK_BYTES = 16
_GGUF_BLOCK_BYTES = 17

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)  # What MXFP4 converts to and from.
# The other dtypes that checkpoints store the same bytes in.
BLOCK_DTYPES = (torch.int8, torch.float4_e2m1fn_x2)
SCALE_DTYPES = (torch.int8, torch.float8_e8m0fnu)


class MXFP4(NamedTuple):
    """A weight [..., N, K] in OCP MXFP4, as gpt-oss stores it. Any pair of tensors serves in its place."""

    blocks: Tensor  # uint8 [..., N, K/32, 16], or [..., N, K/2]. The low nibble holds the even element.
    scales: Tensor  # uint8 [..., N, K/32]. Byte e scales its block by 2**(e - 127); 255 is NaN.


def packed_bytes(op: str, name: str, weight: object) -> tuple[Tensor, Tensor]:
    """The blocks and scales of any MXFP4 pair, viewed as uint8. The op refuses any other dtype."""
    if isinstance(weight, (tuple, list)) and len(weight) == 2:
        blocks, scales = weight
        if isinstance(blocks, Tensor) and isinstance(scales, Tensor):
            if blocks.dtype in FLOAT_DTYPES:  # An MXFP4Linear's `weight` looks dense.
                blocks = getattr(blocks, "packed_blocks", blocks)
            return (
                blocks.view(torch.uint8) if blocks.dtype in BLOCK_DTYPES else blocks,
                scales.view(torch.uint8) if scales.dtype in SCALE_DTYPES else scales,
            )
    raise RuntimeError(
        f"{op}: {name} is a {type(weight).__name__}, but MXFP4 must be a pair of tensors (blocks, scales)"
    )


def mxfp4_quantize(weight: Tensor) -> MXFP4:
    """Rounds [..., N, K] to MXFP4: to nearest, ties to even. A block with NaN or infinity becomes NaN."""
    check_tensor("mxfp4_quantize", "weight", weight)
    return MXFP4(*ops.mxfp4_quantize(weight.detach()))


def mxfp4_dequantize(weight: tuple[Tensor, Tensor], dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The values [..., N, K] of an MXFP4 weight, in bfloat16, float16 or float32."""
    if dtype not in FLOAT_DTYPES:
        raise RuntimeError(f"mxfp4_dequantize: dtype is {dtype}, but must be bfloat16, float16 or float32")
    return ops.mxfp4_dequantize(*packed_bytes("mxfp4_dequantize", "weight", weight), dtype)


def mxfp4_from_gguf(raw: Tensor) -> MXFP4:
    """Repacks GGUF's MXFP4 bytes, uint8 [..., N, K/32*17], without loss."""
    check_tensor("mxfp4_from_gguf", "raw", raw)
    return MXFP4(*ops.mxfp4_from_gguf(raw))


def mxfp4_to_gguf(weight: tuple[Tensor, Tensor]) -> Tensor:
    """Repacks into GGUF's MXFP4 bytes, uint8 [..., N, K/32*17], without loss."""
    return ops.mxfp4_to_gguf(*packed_bytes("mxfp4_to_gguf", "weight", weight))


def _empty_mxfp4(source: Tensor, block_width: int) -> tuple[Tensor, Tensor]:
    shape = (*source.shape[:-1], source.shape[-1] // block_width)
    return source.new_empty((*shape, BLOCK_BYTES), dtype=torch.uint8), source.new_empty(
        shape, dtype=torch.uint8
    )


@fake("mxfp4_quantize")
def _(weight: Tensor) -> tuple[Tensor, Tensor]:
    return _empty_mxfp4(weight, BLOCK_SIZE)


@fake("mxfp4_from_gguf")
def _(raw: Tensor) -> tuple[Tensor, Tensor]:
    return _empty_mxfp4(raw, _GGUF_BLOCK_BYTES)


@fake("mxfp4_dequantize")
def _(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return scales.new_empty((*scales.shape[:-1], scales.shape[-1] * BLOCK_SIZE), dtype=dtype)


@fake("mxfp4_to_gguf")
def _(blocks: Tensor, scales: Tensor) -> Tensor:
    return scales.new_empty((*scales.shape[:-1], scales.shape[-1] * _GGUF_BLOCK_BYTES))
