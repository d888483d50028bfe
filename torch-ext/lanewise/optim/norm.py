"""The gradients' global L2 norm."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .shards import is_distributed

_PIECE_ELEMENTS = 2**18  # Bounds the f64 temporary.


def _norm_of(grads: Sequence[Tensor]) -> float:
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for grad in grads:
        if grad.is_cpu and grad.numel() > _PIECE_ELEMENTS:
            kinds[grad.device, grad.dtype] += grad.reshape(-1).split(_PIECE_ELEMENTS)
        elif grad.numel():
            kinds[grad.device, grad.dtype].append(grad)
    norms: list[float] = []
    for (device, _), alike in kinds.items():
        # On the CPU, torch's f32 sum depends on the SIMD width.
        dtype = torch.float64 if device.type == "cpu" else torch.float32
        norms += torch.stack(torch._foreach_norm(alike, 2, dtype=dtype)).tolist()
    return math.hypot(*norms)


def _over_ranks(norm: float, mesh: Any, is_sharded: Sequence[bool]) -> float:
    square = torch.tensor(norm * norm, dtype=torch.float64, device=mesh.device_type)
    for dim in range(mesh.ndim):
        if is_sharded[dim]:
            torch.distributed.all_reduce(square, group=mesh.get_group(dim))
    return math.sqrt(square.item())


def total_norm(params: Sequence[Any], grads: Sequence[Tensor]) -> float:
    """`grads` has this rank's shard for a DTensor parameter. Any other gradient is whole on every rank."""
    whole: list[Tensor] = []
    sharded: dict[tuple[Any, tuple[bool, ...]], list[Tensor]] = defaultdict(list)
    for param, grad in zip(params, grads):
        if is_distributed(param):
            sharded[param.device_mesh, tuple(not place.is_replicate() for place in param.placements)].append(
                grad
            )
        else:
            whole.append(grad)
    return math.hypot(_norm_of(whole), *(_over_ranks(_norm_of(part), *key) for key, part in sharded.items()))
