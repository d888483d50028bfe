"""Host copies of GPU or strided weights, and the checksums that detect other code's writes to those."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._ops import ops
from . import chunks

_checksums = ops.checksums.default


class Checksums:
    """Checksums tensors on one device in one launch. It holds only addresses, so none of them may move."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._device, self._count = tensors[0].device, len(tensors)
        # Torch would hand the op a temporary in place of a lazily negated tensor.
        self._table, self._tiles = ops.checksum_table(
            [torch._neg_view(x) if x.is_neg() else x for x in tensors]
        )

    def __call__(self) -> list[int]:
        return _checksums(self._table.to(self._device, non_blocking=True), self._count, self._tiles).tolist()


@dataclass
class HostCopy:
    values: Tensor  # A master, or a shadow in the weights' own dtype.
    dtype: torch.dtype  # The weights'.
    checksum: int | None = None  # Of the weights that `values` stand for. None if that is not known.

    def read(self, weights: Tensor) -> None:
        """A chunk at a time, which bounds the temporaries."""
        for place in chunks.places(weights.shape):
            values = self.values[place]
            if values.dtype == self.dtype:
                values.copy_(weights[place])
            else:
                # As in the kernel, an element whose master still rounds to the weight keeps its low bits.
                on_host = weights[place].to("cpu").resolve_neg()
                is_kept = values.to(self.dtype).view(torch.int16) == on_host.view(torch.int16)
                torch.where(is_kept, values, on_host.float(), out=values)


def host_copy(weights: Tensor, master: Tensor | None, earlier: HostCopy | None) -> HostCopy:
    """Reuses `earlier` and its checksum if it still fits. Without a master, the copy is a shadow."""
    if earlier is not None and earlier.dtype == weights.dtype:
        is_shadow = (earlier.values.dtype, earlier.values.shape) == (weights.dtype, weights.shape)
        if is_shadow if master is None else earlier.values.is_set_to(master):
            return earlier
    values = torch.empty(weights.shape, dtype=weights.dtype, device="cpu") if master is None else master
    return HostCopy(values, weights.dtype)
