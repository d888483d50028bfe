"""The gradients' global L2 norm."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops import ops
from . import chunks, shards


class _GpuNorms:
    """Norms of gradients of one device and dtype. Each costs an allocation, so small ones are joined."""

    def __init__(self, shapes: Mapping[int, torch.Size]) -> None:
        joins: dict[tuple[torch.Size, int], list[int]] = defaultdict(list)
        elements: dict[torch.Size, int] = defaultdict(int)  # So far, for each shape of a row.
        self._alone = []
        for number, shape in shapes.items():
            if shape and chunks.is_small(shape.numel()):
                row = shape[1:]
                joins[row, elements[row] // chunks.CHUNK_ELEMENTS].append(number)
                elements[row] += shape.numel()
            else:
                self._alone.append(number)
        self._alone += [join[0] for join in joins.values() if len(join) == 1]
        self._joins = [join for join in joins.values() if len(join) > 1]

    def __call__(self, grads: Sequence[Tensor]) -> Tensor:
        norms = [
            torch.linalg.vector_norm(torch.cat([grads[number] for number in join]), dtype=torch.float32)
            for join in self._joins
        ]
        if self._alone:
            norms += torch._foreach_norm([grads[number] for number in self._alone], 2, dtype=torch.float32)
        return torch.stack(norms)


class _LocalNorm:
    """The norm of this rank's part of the gradients at the indices `numbers`."""

    def __init__(self, params: Sequence[Any], numbers: Sequence[int]) -> None:
        self._on_host: list[int] = []
        on_gpus: dict[tuple[int, torch.dtype], dict[int, torch.Size]] = defaultdict(dict)
        for number in numbers:
            part = shards.local_part(params[number])
            if part.is_cpu:
                self._on_host.append(number)
            elif part.numel():
                on_gpus[part.get_device(), params[number].grad.dtype][number] = part.shape
        self._on_gpus = list(map(_GpuNorms, on_gpus.values()))

    def __call__(self, grads: Sequence[Tensor]) -> float:
        pending = [norms(grads) for norms in self._on_gpus]  # All start before any is waited for.
        host_norm = math.sqrt(ops.sum_of_squares([grads[number] for number in self._on_host]))
        return math.hypot(host_norm, *(norm for norms in pending for norm in norms.tolist()))


class Norm:
    """Groups the gradients once, by sharding and device. It holds no reference to them."""

    def __init__(self, params: Sequence[Any]) -> None:
        numbers: dict[shards.Sharding | None, list[int]] = defaultdict(list)
        for number, param in enumerate(params):
            numbers[shards.sharding_of(param) if shards.is_distributed(param) else None].append(number)
        self._norms = {sharding: _LocalNorm(params, alike) for sharding, alike in numbers.items()}

    def __call__(self, grads: Sequence[Tensor]) -> float:
        """`grads` has this rank's shard for a DTensor parameter. Any other is whole on every rank."""
        norms = [(sharding, norm(grads)) for sharding, norm in self._norms.items()]
        return math.hypot(
            *(
                x if sharding is None else math.sqrt(shards.sum_over_ranks(x * x, sharding))
                for sharding, x in norms
            )
        )
