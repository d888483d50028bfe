"""Stops a step at an op that a graph cannot hold. A capture that fails instead can leave torch unusable."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..step_mask import NotReplayableError

_aten = torch.ops.aten
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_)
_COPIES = (_aten._to_copy, _aten.copy_)


class Audit(TorchDispatchMode):
    """A first run may sync, as it probes the layers. No run may draw, or a seed would give other tokens."""

    def __init__(self, *, may_sync: bool = False) -> None:
        super().__init__()
        self._may_sync = may_sync

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode composite ops arrive whole, and their tags say only what they might do.
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise NotReplayableError(f"its step draws random numbers, in {op}; call model.eval()")
        result = op(*args, **kwargs)
        if not self._may_sync and (_reads_values(op, args) or _crosses_devices(op, (args, kwargs), result)):
            raise NotReplayableError(f"its step passes data between the host and the device, in {op}")
        return result


def _reads_values(op: Any, args: Any) -> bool:
    if op.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _crosses_devices(op: Any, arguments: Any, result: Any) -> bool:
    if op is _aten.lift_fresh.default:  # torch.tensor(...)
        return result.is_cuda
    tensors = [leaf for leaf in tree_leaves((arguments, result)) if isinstance(leaf, Tensor)]
    # Any op but a copy takes a 0-dim tensor on the CPU as a number.
    return len({each.device for each in tensors if each.dim() or op.overloadpacket in _COPIES}) > 1
