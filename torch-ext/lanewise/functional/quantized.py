"""A weight in any packed format, and conversions to and from one."""

from __future__ import annotations

from numbers import Integral
from typing import Any, Callable, NamedTuple, Union

import torch
from torch import Tensor

from .._ops import ops
from .dispatch import check_tensor, fake, reports_out_of_memory
from .formats import BY_CODE, BY_GGML_TYPE, DENSE_CODE, FORMATS, MXFP4_FORMAT, Format
from .mxfp4 import FLOAT_DTYPES, MXFP4, mxfp4_dequantize, mxfp4_from_gguf, mxfp4_quantize, packed_bytes


class QuantizedWeight(NamedTuple):
    """A packed weight [..., N, K]. Its rows stand alone, so `map` can gather, slice or permute them."""

    codes: Tensor  # uint8 [..., N, bytes]
    scales: Tensor  # uint8 [..., N, bytes]
    format: str

    @property
    def shape(self) -> torch.Size:
        k = format_of("shape", self).features(self.codes.shape[-1])
        return torch.Size((*self.codes.shape[:-1], k))

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def map(self, function: Callable[[Tensor], Tensor]) -> QuantizedWeight:
        return QuantizedWeight(function(self.codes), function(self.scales), self.format)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> QuantizedWeight:
        return self.map(lambda part: part.to(device=device, non_blocking=non_blocking))


PackedWeight = Union[QuantizedWeight, tuple[Tensor, Tensor]]


def from_gguf(raw: Tensor, ggml_type: int) -> QuantizedWeight:
    """Repacks a GGUF tensor's bytes, uint8 [..., N, bytes of a row], without loss."""
    check_tensor("from_gguf", "raw", raw)
    format = BY_GGML_TYPE.get(int(ggml_type)) if isinstance(ggml_type, Integral) else None
    if format is None:
        known = ", ".join(f"{each.name.upper()} ({number})" for number, each in sorted(BY_GGML_TYPE.items()))
        raise RuntimeError(f"from_gguf: ggml_type is {ggml_type!r}, but the kernels have only {known}")
    if format.name == "mxfp4":
        return _from_pair(mxfp4_from_gguf(raw))
    codes, scales = ops.from_gguf(raw, format.code, "from_gguf")
    return QuantizedWeight(codes, scales, format.name)


@reports_out_of_memory
def quantize(weight: Tensor, format: str) -> QuantizedWeight:
    """Rounds [..., N, K] to the nearest values of "nvfp4", "mxfp4" or "q8_0", each matrix on its own."""
    check_tensor("quantize", "weight", weight)
    check_quantizer("quantize", "format", format)
    if weight.dtype not in FLOAT_DTYPES or weight.dim() < 2:
        raise RuntimeError(
            f"quantize: weight is {weight.dtype} {list(weight.shape)}, but must be bfloat16, float16 or "
            "float32, with shape [..., N, K]"
        )
    if format == "mxfp4":
        return _from_pair(mxfp4_quantize(weight))
    weight = weight.detach()
    if weight.numel():  # Two reductions, since abs would copy the weight.
        largest = torch.maximum(weight.amax((-2, -1)), -weight.amin((-2, -1)))
    else:
        largest = weight.new_zeros(weight.shape[:-2])
    codes, scales = ops.quantize(weight, largest, FORMATS[format].code)
    return QuantizedWeight(codes, scales, format)


def dequantize(weight: PackedWeight, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The values [..., N, K] of a packed weight, in bfloat16, float16 or float32."""
    codes, scales, code = packed_operands("dequantize", "weight", weight)
    if dtype not in FLOAT_DTYPES:
        raise RuntimeError(f"dequantize: dtype is {dtype}, but must be bfloat16, float16 or float32")
    if code == MXFP4_FORMAT.code:
        return mxfp4_dequantize((codes, scales), dtype)
    return ops.dequantize(codes, scales, code, dtype)


def check_quantizer(op: str, name: str, format: object) -> None:
    choices = [each.name for each in FORMATS.values() if each.can_quantize]
    if format not in choices:
        raise RuntimeError(f"{op}: {name} is {format!r}, but must be one of {', '.join(map(repr, choices))}")


def format_of(op: str, weight: QuantizedWeight) -> Format:
    if not isinstance(weight.format, str) or weight.format not in FORMATS:
        raise RuntimeError(
            f"{op}: the weight's format is {weight.format!r}, which this release does not know"
        )
    return FORMATS[weight.format]


def packed_operands(op: str, name: str, weight: Any) -> tuple[Tensor, Tensor, int]:
    """The codes, scales and format code of a QuantizedWeight, from any build, or of an MXFP4 pair."""
    if isinstance(weight, tuple) and len(weight) == 3 and hasattr(weight, "format"):
        codes, scales, _ = weight
        if not (isinstance(codes, Tensor) and isinstance(scales, Tensor)):
            check_tensor(op, f"{name}.codes", codes)
            check_tensor(op, f"{name}.scales", scales)
        return codes, scales, format_of(op, weight).code  # type: ignore[arg-type]
    if not isinstance(weight, (tuple, list)):
        raise RuntimeError(
            f"{op}: {name} is a {type(weight).__name__}, but must be a QuantizedWeight, or MXFP4 as a pair "
            "of tensors (blocks, scales)"
        )
    return (*packed_bytes(op, name, weight), MXFP4_FORMAT.code)


def operands(op: str, name: str, weight: Tensor | PackedWeight) -> tuple[Tensor, Tensor | None, int]:
    """A dense or packed weight as the ops take it."""
    return (weight, None, DENSE_CODE) if isinstance(weight, Tensor) else packed_operands(op, name, weight)


def input_features(data: Tensor, scales: Tensor | None, code: int) -> int:
    if scales is None:
        return data.shape[-1]
    return scales.shape[-1] * 32 if code == MXFP4_FORMAT.code else BY_CODE[code].features(data.shape[-1])


def _from_pair(pair: MXFP4) -> QuantizedWeight:
    return QuantizedWeight(pair.blocks.flatten(-2), pair.scales, "mxfp4")


def _empty(source: Tensor, code: int, k: int) -> tuple[Tensor, ...]:
    widths = BY_CODE[code].row_bytes(k)
    return tuple(source.new_empty((*source.shape[:-1], width), dtype=torch.uint8) for width in widths)


@fake("from_gguf")
def _(raw: Tensor, code: int, caller: str) -> tuple[Tensor, ...]:
    return _empty(raw, code, raw.shape[-1] // BY_CODE[code].gguf_block_bytes * BY_CODE[code].block_size)


@fake("quantize")
def _(weight: Tensor, largest: Tensor, code: int) -> tuple[Tensor, ...]:
    return _empty(weight, code, weight.shape[-1])


@fake("dequantize")
def _(codes: Tensor, scales: Tensor, code: int, dtype: torch.dtype) -> Tensor:
    return codes.new_empty((*codes.shape[:-1], input_features(codes, scales, code)), dtype=dtype)
