"""A GPU kernel that only reads."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl


@triton.jit
def _sum_words(words, count, sums, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    total = tl.zeros([BLOCK], tl.int32)
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        total += tl.load(words + offsets, mask=offsets < count, other=0)
    tl.store(sums + tl.program_id(0), tl.sum(total))


def _read(block: int, warps: int, most_programs: int, words: torch.Tensor) -> torch.Tensor:
    programs = min(triton.cdiv(len(words), block), most_programs)
    sums = words.new_empty(programs)
    _sum_words[(programs,)](words, len(words), sums, BLOCK=block, num_warps=warps)
    return sums.view(torch.float32)


def readers(sm_count: int) -> list[Callable[[torch.Tensor], torch.Tensor]]:
    """Ways to read int32 words: a program for each block, or a few persistent ones on each SM."""
    return [
        partial(_read, 2048, 4, 2**30),
        partial(_read, 8192, 8, 2**30),
        partial(_read, 8192, 8, 2 * sm_count),
        partial(_read, 8192, 8, 4 * sm_count),
    ]
