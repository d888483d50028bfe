"""The gradients' global L2 norm."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops import ops
from .shards import is_distributed


def _norm_of(grads: Sequence[Tensor]) -> float:
    on_host: list[Tensor] = []
    on_gpus: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)
    for grad in grads:
        if grad.is_cpu:
            on_host.append(grad)
        elif grad.numel():
            on_gpus[grad.get_device(), grad.dtype].append(grad)
    # Every GPU starts before the first is waited for.
    pending = [torch.stack(torch._foreach_norm(alike, 2, dtype=torch.float32)) for alike in on_gpus.values()]
    host_norm = math.sqrt(ops.sum_of_squares(on_host)) if on_host else 0.0
    return math.hypot(host_norm, *(norm for norms in pending for norm in norms.tolist()))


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
