"""Captures a function of static tensors as a CUDA or HIP graph, if a replay would do all that it does."""

from __future__ import annotations

import threading
from typing import Any, Callable

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..step_mask import NotReplayableError

capturing = threading.RLock()

_aten = torch.ops.aten
_TOLERANCE = 2**-6  # Of the largest logit. Our kernels repeat their bits, but a model's own may not.


class _Audit(TorchDispatchMode):
    """Stops at an op that a graph cannot hold. A capture that fails instead can leave torch unusable."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise NotReplayableError(f"its step draws random numbers, in {op}; call model.eval()")
        result = op(*args, **(kwargs or {}))
        leaves = tree_leaves((args, kwargs, result))
        if op is _aten.index.Tensor or op.overloadpacket in (_aten.index_put, _aten.index_put_):
            syncs = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            syncs = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
        devices = {leaf.device for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()}
        uploads = op is _aten.lift_fresh.default and result.is_cuda
        if syncs or uploads or len(devices) > 1:
            raise NotReplayableError(f"its step passes data between the host and the device, in {op}")
        return result


def audited(run: Callable[[], Tensor]) -> Tensor:
    with _Audit():
        return run()


class Graph:
    def __init__(self, run: Callable[[], Tensor], stream: torch.cuda.Stream, pool: Any) -> None:
        self._graph = torch.cuda.CUDAGraph()
        current = torch.cuda.current_stream(stream.device)
        stream.wait_stream(current)
        try:
            with capturing, torch.cuda.stream(stream):
                expected = audited(run)  # On this stream, because hipBLASLt must be warmed up on it.
                self._graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._output = run()
                finally:
                    self._graph.capture_end()
        finally:
            current.wait_stream(stream)
        self._output.fill_(torch.nan)
        bound = _TOLERANCE * expected.nan_to_num(0, 0, 0).abs().max().item()
        if not torch.allclose(self.replay(), expected, rtol=0, atol=bound, equal_nan=True):
            raise NotReplayableError(
                "the first replay differed from a direct run; the driver's graphs are faulty"
            )

    def replay(self) -> Tensor:
        """The result lasts until the next replay of any graph of the pool."""
        self._graph.replay()
        return self._output
