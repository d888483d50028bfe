"""The least time in which this machine can move a row's bytes, or do its arithmetic."""

from __future__ import annotations

import functools
from functools import partial

import torch

from .results import Limit
from .timing import rotation, time_calls
from .workload import Workload

_LARGEST_READ = 2**31  # Time is proportional to size long before this, and a model needs the memory.


@functools.cache
def _read_microseconds(size: int, device: torch.device) -> float:
    words = size // 64 * 16  # Triton vectorizes a load only if 16 divides the count.
    if device.type == "cuda":
        from .read_kernel import readers

        data = torch.randint(-(2**31), 2**31, (words,), dtype=torch.int32, device=device)
        ways = readers(torch.cuda.get_device_properties(device).multi_processor_count)
    else:
        data = torch.rand(words)
        ways = [torch.sum, lambda x: torch.dot(x, x)]
    copies = rotation(data)
    return min(time_calls([partial(read, *copy) for copy in copies], device).microseconds for read in ways)


@functools.cache
def _streamed_bytes_per_microsecond(device: torch.device) -> float:
    copies = rotation(*(torch.rand(2**25, device=device) for _ in range(2)))
    timed = time_calls([partial(a.add_, b) for a, b in copies], device)
    return 3 * copies[0][0].nbytes / timed.microseconds


@functools.cache
def _flops_per_microsecond(device: torch.device) -> float:
    def rate(size: int, dtype: torch.dtype) -> float:
        a, b = torch.randn(2, size, size, dtype=dtype, device=device)
        return 2 * size**3 / time_calls([partial(torch.mm, a, b.T)], device).microseconds

    if device.type == "cuda":
        return rate(8192, torch.bfloat16)
    return max(rate(1024, torch.bfloat16), rate(1024, torch.float32))


def limit_of(workload: Workload, device: torch.device) -> Limit:
    """Whichever limit binds."""
    if workload.streamed_bytes:
        return Limit("stream", workload.streamed_bytes / _streamed_bytes_per_microsecond(device))
    size = min(workload.read_bytes, _LARGEST_READ)
    read = Limit("read", _read_microseconds(size, device) * workload.read_bytes / size)
    if not workload.flops:
        return read
    compute = Limit("compute", workload.flops / _flops_per_microsecond(device))
    return max(read, compute, key=lambda limit: limit.microseconds)
