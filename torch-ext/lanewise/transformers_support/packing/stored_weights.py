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
from functools import cache, cached_property
from typing import Any, NamedTuple, NoReturn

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
_FACTORS = ("global_scale", "scale_2")
_FP8_BLOCK, _NVFP4_BLOCK = 128, 16  # Not every config names these.
_SLAB_WEIGHTS = 2**21


class Declared(NamedTuple):
    """What only the config can tell."""

    group_sizes: set[int]  # The scales' shape alone may not, if the last group is short.
    asymmetric_bits: set[int]  # Integer codes of these widths all have zero points.

    @classmethod
    def by(cls, config: dict[str, Any]) -> Declared:
        groups = (config.get("config_groups") or {}).values()
        weights = [group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")]
        asymmetric, symmetric = (
            {each.get("num_bits") for each in weights if each.get("symmetric", True) == wanted}
            for wanted in (False, True)
        )
        return cls(set(_group_sizes(config)), asymmetric - symmetric)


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

    def __init__(self, key: str, parts: dict[str, Any], declared: Declared) -> None:
        self.key, self._parts, self._declared = key, parts, declared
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
        return from_int4(self._fields(self.stored[...]), self._spread(self._read_scales(), group), zeros)

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """A slab at a time: the arithmetic takes 12 bytes for each weight, and an FP8 head has a billion."""
        (n, k), scales, zeros = self._shape, self._read_scales(), self._zero_points()
        if self._has_e8m0_scales:
            scales = scales.view(torch.float8_e8m0fnu)
        codes, scales, step = self.stored[...], scales.float() * self._factor(), max(1, _SLAB_WEIGHTS // k)
        zeros, weight = None if zeros is None else zeros.float(), codes.new_empty((n, k), dtype=dtype)
        is_packed = "packed" in self._parts  # Its codes and zero points are then unsigned.
        for rows in (slice(start, start + step) for start in range(0, n, step)):
            if self._is_e2m1:
                values = torch.tensor(_E2M1)[self._fields(codes[rows]).int()]
            else:
                values = (self._fields(codes[rows]) if is_packed else codes[rows]).float()
                values -= is_packed * 2 ** (self._bits - 1) if zeros is None else self._spread(zeros, 1, rows)
            weight[rows] = values * self._spread(scales, 1, rows)
        return weight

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
        is_nvfp4 = self._is_e2m1 and scales == torch.float8_e4m3fn
        if len(shape) == 2 and (is_nvfp4 or self._parts.keys().isdisjoint(_FACTORS)):
            if self._is_e2m1 and scales in (*_E8M0_DTYPES, torch.float8_e4m3fn):
                return shape[0], 2 * shape[1]
            if dtype == torch.int32 and "packed" in self._parts:
                return shape[0], int(self._part("shape")[...][-1])
            if dtype in _BYTE_DTYPES and "packed" not in self._parts:
                return shape[0], shape[1]
        factor = "" if self._parts.keys().isdisjoint(_FACTORS) else "a global scale and "
        self._refuse(
            f"is {dtype} {list(shape)} with {factor}{scales} scales, which is no format that Lanewise reads"
        )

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
        (n, k), named = self._shape, self._declared.group_sizes
        usual = [BLOCK_SIZE] if self._has_e8m0_scales else []
        if self._is_e2m1:
            choices: Any = [[1]], [usual or [_NVFP4_BLOCK], named]
        else:
            usual += [_FP8_BLOCK] if dtype_of(self.stored) in _BYTE_DTYPES else []
            choices = [[n], [1], named, usual], [[k], named, usual]
        sizes = []
        for size, count, in_order in zip(self._shape, self._grid, choices):
            fitting = ([each for each in some if count == math.ceil(size / each)] for some in in_order)
            fits: list[int] = next(filter(None, fitting), [])
            if len(fits) != 1:
                self._refuse(
                    f"is {list(self._shape)}, and its {list(self._grid)} scales fit no one group size that "
                    "config.json or the format gives"
                )
            sizes += fits
        return sizes[0], sizes[1]

    def _spread(self, grid: Tensor, columns: int, rows: slice = slice(None)) -> Tensor:
        """One entry for each of `rows`, and each `columns` columns of it."""
        (n, k), (height, width) = self._shape, self._group
        by_row = grid[torch.arange(*rows.indices(n), device=grid.device) // height]
        return by_row.repeat_interleave(width // columns, 1)[:, : k // columns]

    def _read_scales(self) -> Tensor:
        return self._part("scale")[...].reshape(self._grid)

    def _factor(self) -> Tensor:
        if not self._is_e2m1 or self._has_e8m0_scales:
            return torch.ones(1, 1)
        expected = "global_scale" if "packed" in self._parts else "scale_2"
        name = next((each for each in _FACTORS if each in self._parts), expected)
        stored = self._part(name)[...].float().reshape(-1, 1)
        factor = stored.reciprocal() if name == "global_scale" else stored
        if len(factor) not in (1, self._shape[0]):
            self._refuse(f"has {self._shape[0]} rows, but {len(factor)} global scales")
        if not factor.isfinite().all():
            self._refuse(f"has a global scale of {stored[~factor.isfinite()][0].item()}")
        return factor

    def _fields(self, codes: Tensor) -> Tensor:
        return _unpacked(codes, self._bits)[:, : self._shape[1]]

    def _zero_points(self) -> Tensor | None:
        is_needed = self._bits in self._declared.asymmetric_bits
        if self._is_e2m1 or not (is_needed or "zero_point" in self._parts):
            return None
        zeros = self._part("zero_point")[...]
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


def stored_weights(state_dict: dict[str, Any], declared: Declared) -> dict[str, Any]:
    """A `StoredWeight` or a `PlainTensor` for each key that the checkpoint had before it was quantized."""
    parts: dict[str, dict[str, Any]] = {}
    for key, stored in state_dict.items():
        weight, part = match.groups() if (match := _COMPANION.fullmatch(key)) else (key, "")
        parts.setdefault(weight, {})[part] = stored

    def is_plain(key: str) -> bool:
        if list(parts[key]) != [""]:
            return False
        if not key.endswith(".weight"):
            return True
        dtype = dtype_of(parts[key][""])
        return dtype.is_floating_point and dtype.itemsize > 1

    return {
        key: PlainTensor(each[""]) if is_plain(key) else StoredWeight(key, each, declared)
        for key, each in parts.items()
    }


def _group_sizes(entry: Any, name: str = "") -> list[int]:
    if isinstance(entry, dict):
        return [size for key, value in entry.items() for size in _group_sizes(value, key)]
    if isinstance(entry, (list, tuple)):
        return [size for value in entry for size in _group_sizes(value, name)]
    is_size = (
        name in ("group_size", "block_size", "weight_block_size", "block_structure")
        and isinstance(entry, int)
        and entry > 0
    )
    return [entry] if is_size else []


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Each row's fields, lowest first, one to a byte."""
    data = words.flatten().view(torch.uint8).view(len(words), -1)
    return data if bits == 8 else torch.stack((data & 15, data >> 4), -1).flatten(1)


@cache
def _int4_format(dtype: torch.dtype, k: int, group: int) -> str:
    codes = torch.zeros(1, k, dtype=torch.uint8, device="cpu")
    return from_int4(codes, codes.new_zeros((1, k // group), dtype=dtype), None).format
