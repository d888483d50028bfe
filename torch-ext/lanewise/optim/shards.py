"""The part of each parameter that this rank steps. The state of a sharded one is a DTensor on the host."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Sharding(NamedTuple):
    mesh: Any
    placements: tuple[Any, ...]


def is_distributed(tensor: object) -> bool:
    # Importing DTensor takes a second, and some builds lack it. Whoever has one has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and issubclass(type(tensor), module.DTensor)


def local_part(tensor: Any) -> Tensor:
    return tensor._local_tensor if is_distributed(tensor) else tensor


def mesh_of(ranks: Any, groups: Sequence[Any]) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    device_type = next((param.device.type for group in groups for param in group["params"]), "cpu")
    return ranks if isinstance(ranks, DeviceMesh) else DeviceMesh.from_group(ranks, device_type)


def is_group_or_1d_mesh(ranks: Any) -> bool:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

    return isinstance(ranks, ProcessGroup) or (isinstance(ranks, DeviceMesh) and ranks.ndim == 1)


def is_split_by_rows(param: Tensor, mesh: Any) -> bool:
    """Whether every rank of `mesh` holds the parameter, but steps only some of its rows."""
    return mesh is not None and param.dim() > 0 and not is_distributed(param)


def rows_of(tensor: Tensor, mesh: Any, rank: int | None = None) -> Tensor:
    """A rank's rows, split as FSDP2 splits them, so that each can load the other's checkpoints."""
    rank = mesh.get_local_rank() if rank is None else rank
    rows = -(-len(tensor) // mesh.size())
    return tensor[rank * rows : (rank + 1) * rows]


def own_part(param: Tensor, part: Tensor, mesh: Any) -> Tensor:
    """What this rank steps, of the local part of a parameter or of its gradient."""
    return rows_of(part, mesh) if is_split_by_rows(param, mesh) else part


def local_gradient(param: Any, grad: Any) -> Tensor:
    if is_distributed(grad) and grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)  # Tensor parallelism leaves partial sums.
    return local_part(grad)


def new_state(param: Tensor, mesh: Any) -> Tensor:
    """Uninitialized f32 on the host, for this rank's part."""
    model = param.detach()
    if is_split_by_rows(param, mesh):
        from torch.distributed.tensor import DTensor, Shard

        whole = torch.empty(param.shape, device="meta")
        model = DTensor.from_local(
            rows_of(whole, mesh), mesh, [Shard(0)], shape=whole.shape, stride=whole.stride()
        )
    return torch.empty_like(model, dtype=torch.float32, device="cpu", memory_format=torch.contiguous_format)


def sharding_of(tensor: Any) -> Sharding:
    return Sharding(tensor.device_mesh, tuple(tensor.placements))


def state_sharding(param: Tensor, mesh: Any) -> Sharding | None:
    """How a parameter's state is sharded. None means a plain tensor."""
    if is_split_by_rows(param, mesh):
        from torch.distributed.tensor import Shard

        return Sharding(mesh, (Shard(0),))
    return sharding_of(param) if is_distributed(param) else None


def shardings_of(params: Sequence[Any], mesh: Any) -> dict[Sharding, Any]:
    """The shardings of the parameters' state, each with a device that its ranks can communicate on.

    A replicated model may have moved since `mesh` was made, as it does under the Trainer.
    """
    return {
        sharding: sharding.mesh.device_type if is_distributed(param) else param.device
        for param in params
        if (sharding := state_sharding(param, mesh))
    }


def coordinates(sharding: Sharding) -> list[int]:
    """Which shard is held. An unpickled mesh keeps those of the rank that saved it."""
    places = zip(sharding.mesh.get_coordinate(), sharding.placements)
    return [coordinate for coordinate, place in places if not place.is_replicate()]


def own_rank(sharding: Sharding) -> int:
    return int(sharding.mesh.mesh[tuple(sharding.mesh.get_coordinate())])


def ranks_of(sharding: Sharding) -> tuple[int, ...]:
    """This rank, and those that hold the other shards of its replica."""
    places = zip(sharding.mesh.get_coordinate(), sharding.placements)
    index = tuple(coordinate if place.is_replicate() else slice(None) for coordinate, place in places)
    return tuple(sharding.mesh.mesh[index].flatten().tolist())


def sum_over_ranks(value: float, sharding: Sharding, device: Any = None) -> float:
    """Sums over `ranks_of(sharding)`. It returns only when all have called it."""
    total = torch.tensor(value, dtype=torch.float64, device=device or sharding.mesh.device_type)
    for dim, place in enumerate(sharding.placements):
        if not place.is_replicate():
            torch.distributed.all_reduce(total, group=sharding.mesh.get_group(dim))
    return total.item()


def offsets_and_sizes(tensor: Any) -> tuple[list[int], list[int]]:
    """Where this rank's part of a DTensor lies in the whole."""
    (chunk,) = tensor.__create_chunk_list__()
    return list(chunk.offsets), list(chunk.sizes)


def own_part_of(saved: Tensor, state: Any) -> Tensor:
    """This rank's part of a saved tensor, which is either whole or sharded as `state` is."""
    if is_distributed(saved) or not is_distributed(state):
        return local_part(saved).detach()
    from torch.distributed.tensor import distribute_tensor

    return local_part(
        distribute_tensor(saved.detach(), state.device_mesh, state.placements, src_data_rank=None)
    )


def first_element(state: Any) -> int:
    """Where this rank's part starts in the flattened whole."""
    index = 0
    if is_distributed(state):
        for offset, size in zip(offsets_and_sizes(state)[0], state.shape):
            index = index * size + offset
    return index


def exchange_rows(params: Sequence[Tensor], mesh: Any) -> None:
    """Gives every rank the rows that the others stepped."""
    import torch.distributed as dist

    group, pending = mesh.get_group(), []
    for param in params:
        for rank in range(mesh.size()):
            rows = rows_of(param.detach(), mesh, rank)
            if rows.numel():
                packed = rows.contiguous()
                work = dist.broadcast(packed, dist.get_global_rank(group, rank), group, async_op=True)
                pending.append(work)
                if packed is not rows:
                    work.wait()
                    rows.copy_(packed)
    for work in pending:
        work.wait()
