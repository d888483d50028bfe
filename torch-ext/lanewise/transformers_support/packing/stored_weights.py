"""One weight as compressed-tensors, ModelOpt or Quark stores it. Its tensors say which format it is in.

tensors under the layer's name                                    the weight
weight or weight_packed (uint8), weight_scale (uint8)             E2M1 * 2**(scale - 127): MXFP4
weight_packed (uint8), weight_scale (e4m3), weight_global_scale   E2M1 * scale / global: NVFP4
weight (uint8), weight_scale (e4m3), weight_scale_2               E2M1 * scale * scale_2: NVFP4
weight_packed (int32), weight_scale, weight_shape                 (code - zero point) * scale
weight (fp8 or int8), weight_scale                                the same
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from functools import cache, cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...functional.checkpoint_formats import from_int4, from_nvfp4
from ...functional.mxfp4 import BLOCK_SIZE, FLOAT_DTYPES
from ...functional.quantized import QuantizedWeight
from .slices import dtype_of, shape_of

_COMPANION = re.compile(r"(.*\.weight)_(packed|scale|scale_2|global_scale|zero_point|shape|g_idx)")
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_E8M0_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
_BYTE_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)
_FP8_BLOCK = 128  # Not every config names it.


class PlainTensor:
    """A tensor that is stored as the model holds it."""

    format = None
    is_quantized = False

    def __init__(self, stored: Any) -> None:
        self.stored = stored

    def dense(self) -> Tensor:
        return self.stored[...]


class StoredWeight:
    """Nothing is read or checked until it is needed, since the model may have no use for the weight."""

    is_quantized = True

    def __init__(self, key: str, parts: dict[str, Any], group_sizes: Collection[int]) -> None:
        self.key, self._parts, self._group_sizes = key, parts, group_sizes
        self.stored = parts.get("packed", parts.get("", next(iter(parts.values()))))

    @cached_property
    def format(self) -> str | None:
        """None if no kernel reads it."""
        (n, k), (rows, group) = self._shape, self._group
        if k % BLOCK_SIZE or self._bits != 4 or rows not in (1, n):
            return None
        if self._is_e2m1:
            format, size = ("mxfp4", 32) if self._has_e8m0_scales else ("nvfp4", 16)
            return format if (rows, group) == (1, size) else None
        group, dtype = math.gcd(group, k), dtype_of(self._part("scale"))
        return _int4_format(dtype, k, group) if group % BLOCK_SIZE == 0 and dtype in FLOAT_DTYPES else None

    def packed(self) -> QuantizedWeight:
        if self.format == "mxfp4":
            return QuantizedWeight(self.stored[...], self._read_scales().view(torch.uint8), "mxfp4")
        if self.format == "nvfp4":
            return from_nvfp4(self.stored[...], self._read_scales(), self._factor())
        group = math.gcd(self._group[1], self._shape[1])
        zeros = self._zero_points()
        zeros = None if zeros is None else self._spread(zeros, group)
        return from_int4(self._fields(), self._spread(self._read_scales(), group), zeros)

    def dense(self) -> Tensor:
        scales, zeros = self._read_scales(), self._zero_points()
        if self._has_e8m0_scales:
            scales = scales.view(torch.float8_e8m0fnu)
        if self._is_e2m1:
            values = torch.tensor(_E2M1)[self._fields().int()]
        else:
            is_packed = "packed" in self._parts  # Its codes and zero points are then unsigned.
            values = (self._fields() if is_packed else self.stored[...]).float()
            values -= is_packed * 2 ** (self._bits - 1) if zeros is None else self._spread(zeros.float())
        return values * self._spread(scales.float() * self._factor())

    @property
    def _is_e2m1(self) -> bool:
        return dtype_of(self.stored) == torch.uint8

    @property
    def _has_e8m0_scales(self) -> bool:
        return dtype_of(self._part("scale")) in _E8M0_DTYPES

    @cached_property
    def _shape(self) -> tuple[int, int]:
        if "packed" not in self._parts and "" not in self._parts:
            raise RuntimeError(f"from_pretrained: the checkpoint has the scales of {self.key}, but no codes")
        if "g_idx" in self._parts and (self._part("g_idx")[...].diff() < 0).any():
            self._refuse("was quantized with activation ordering, which scatters its groups")
        shape, dtype, scales = shape_of(self.stored), dtype_of(self.stored), dtype_of(self._part("scale"))
        if len(shape) == 2:
            if self._is_e2m1 and scales in (*_E8M0_DTYPES, torch.float8_e4m3fn):
                return shape[0], 2 * shape[1]
            if dtype == torch.int32 and "packed" in self._parts:
                return shape[0], int(self._part("shape")[...][-1])
            if dtype in _BYTE_DTYPES and "packed" not in self._parts:
                return shape[0], shape[1]
        self._refuse(f"is {dtype} {list(shape)} with {scales} scales, which is no format that Lanewise reads")

    @cached_property
    def _bits(self) -> int:
        row_bits = shape_of(self.stored)[1] * 8 * dtype_of(self.stored).itemsize
        for bits in (4, 8):
            if 0 <= row_bits - bits * self._shape[1] < 8 * dtype_of(self.stored).itemsize:
                return bits
        self._refuse("has codes of neither four nor eight bits")

    @cached_property
    def _grid(self) -> tuple[int, int]:
        """The scales' shape as a matrix. Some are stored as a scalar, a vector or [rows, 1, columns, 1]."""
        shape = shape_of(self._part("scale"))
        rows = shape[0] if shape else 1
        return rows, math.prod(shape) // rows

    @cached_property
    def _group(self) -> tuple[int, int]:
        """The rows and the columns that share a scale. The last group may be short."""
        usual = [_FP8_BLOCK] if dtype_of(self.stored) in _BYTE_DTYPES else []
        sizes = []
        for size, count in zip(self._shape, self._grid):
            named, assumed = (
                [each for each in choices if 1 < count == math.ceil(size / each)]
                for choices in (self._group_sizes, usual)
            )
            fits = named or assumed or ([] if size % count else [size // count])
            if len(fits) != 1:
                self._refuse(
                    f"is {list(self._shape)}, and its {list(self._grid)} scales fit no one group size"
                )
            sizes += fits
        return sizes[0], sizes[1]

    def _spread(self, grid: Tensor, columns: int = 1) -> Tensor:
        """One entry for each row, and each `columns` columns of it."""
        (n, k), (rows, group) = self._shape, self._group
        return grid.repeat_interleave(rows, 0)[:n].repeat_interleave(group // columns, 1)[:, : k // columns]

    def _read_scales(self) -> Tensor:
        return self._part("scale")[...].reshape(self._grid)

    def _factor(self) -> Tensor:
        if "global_scale" in self._parts:
            return self._parts["global_scale"][...].float().reciprocal().reshape(-1, 1)
        if "scale_2" in self._parts or (self._is_e2m1 and not self._has_e8m0_scales):
            name = "global_scale" if "packed" in self._parts and "scale_2" not in self._parts else "scale_2"
            return self._part(name)[...].float().reshape(-1, 1)
        return torch.ones(1, 1)

    def _fields(self) -> Tensor:
        return _unpacked(self.stored[...], self._bits)[:, : self._shape[1]]

    def _zero_points(self) -> Tensor | None:
        if "zero_point" not in self._parts or self._is_e2m1:
            return None
        zeros = self._parts["zero_point"][...]
        if zeros.dtype == torch.int32 and "packed" in self._parts:  # These are packed along N.
            zeros = _unpacked(zeros.T, self._bits).T[: self._grid[0]]
        elif "packed" in self._parts:
            zeros = (zeros.int() + 2 ** (self._bits - 1)).to(torch.uint8)
        if zeros.numel() != math.prod(self._grid):
            self._refuse(f"has {list(self._grid)} scales, but {list(zeros.shape)} zero points")
        return zeros.reshape(self._grid)

    def _part(self, name: str) -> Any:
        if name not in self._parts:
            raise RuntimeError(f"from_pretrained: the checkpoint has no {self.key}_{name}")
        return self._parts[name]

    def _refuse(self, why: str) -> NoReturn:
        raise RuntimeError(f"from_pretrained: {self.key} {why}")


def stored_weights(state_dict: dict[str, Any], group_sizes: Collection[int]) -> dict[str, Any]:
    """A `StoredWeight` or a `PlainTensor` for each key that the checkpoint had before it was quantized."""
    parts: dict[str, dict[str, Any]] = {}
    for key, stored in state_dict.items():
        weight, part = match.groups() if (match := _COMPANION.fullmatch(key)) else (key, "")
        parts.setdefault(weight, {})[part] = stored

    def is_plain(key: str) -> bool:
        if list(parts[key]) != [""]:
            return False
        return not key.endswith(".weight") or dtype_of(parts[key][""]) not in (torch.uint8, *_BYTE_DTYPES)

    return {
        key: PlainTensor(each[""]) if is_plain(key) else StoredWeight(key, each, group_sizes)
        for key, each in parts.items()
    }


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Each row's fields, lowest first, one to a byte."""
    data = words.flatten().view(torch.uint8).view(len(words), -1)
    return data if bits == 8 else torch.stack((data & 15, data >> 4), -1).flatten(1)


@cache
def _int4_format(dtype: torch.dtype, k: int, group: int) -> str:
    codes = torch.zeros(1, k, dtype=torch.uint8, device="cpu")
    return from_int4(codes, codes.new_zeros((1, k // group), dtype=dtype), None).format
