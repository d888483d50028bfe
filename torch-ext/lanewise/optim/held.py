"""Lists of tensors that cross into the library once, however many ops then read them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from .._ops import ops

_hold, _digest = ops.hold.default, ops.held_digest.default


@torch._disable_dynamo
def _release(held: int) -> None:
    # The garbage collector may call this while a model is being traced.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        ops.release.default(held)


class Held:
    """The library holds the tensors, under `id`, for as long as this lives. None may be a DTensor."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        with torch._C.DisableTorchFunctionSubclass():
            self.id: int = _hold(tensors)
        weakref.finalize(self, _release, self.id).atexit = False

    def forms(self) -> int:
        """A 64-bit hash of every tensor's layout, device, dtype and shape."""
        return _digest(self.id, True, False)

    def addresses(self) -> int:
        return _digest(self.id, False, True)

    def places(self) -> int:
        """A hash of the forms, strides and addresses."""
        return _digest(self.id, True, True)
