"""Reorders the columns of a packed weight, without loss."""

from __future__ import annotations

import torch
from torch import Tensor

from .formats import FORMATS, UNIT
from .quantized import QuantizedWeight


def permute_columns(weight: QuantizedWeight, order: Tensor, width: int) -> QuantizedWeight | None:
    """Run j of the result, `width` columns wide, is run `order[j]` of a GGUF or NVFP4 weight.

    None if the runs are narrower than the columns that share a scale.
    """
    source = FORMATS[weight.format]
    target = FORMATS.get(f"{source.name}_g128", source) if width % source.block_size else source
    if width % (source.block_size if target is source else 128):
        return None
    units = (order[:, None] * (width // UNIT) + torch.arange(width // UNIT, device=order.device)).flatten()

    def gathered(rows: Tensor, planes: list[tuple[int, int, int]], length: int) -> Tensor:
        """A plane is the bytes in a field, and log2 of the units that share one before and after."""
        start, parts = 0, []
        for size, before, after in planes:
            if size and before >= 0:
                count = -(-len(units) >> before)
                fields = rows[..., start : start + count * size].unflatten(-1, (count, size))
                parts.append(fields[..., (units[:: 2**after] >> before).to(rows.device), :].flatten(-2))
                start += count * size
        joined = torch.cat(parts, -1)
        return torch.nn.functional.pad(joined, (0, length - joined.shape[-1]))

    low_bits = 2 if source.bits == 3 else 4
    code_planes = [(4 * low_bits, 0, 0), (4 * (source.bits - low_bits), 0, 0)]
    scale_planes = [(4, source.word_shift, target.word_shift), (2, source.half_shift, target.half_shift)]
    if source.name == "mxfp4":
        scale_planes = [(1, 0, 0)]
    code_bytes, scale_bytes = target.row_bytes(len(units) * UNIT)
    codes = gathered(weight.codes, code_planes, code_bytes)
    return QuantizedWeight(codes, gathered(weight.scales, scale_planes, scale_bytes), target.name)
