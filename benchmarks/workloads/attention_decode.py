"""Decoding as servers call it: over a cache, over pages, or packed. The peers read the same keys unpaged."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from ..workload import Call, Contender, Row, Workload
from .attention import FLASH, GPU_SHAPES, Shape, against_sdpa, rotating


def _paged(cache: Tensor, table: Tensor) -> Tensor:
    pages = cache.view(table.numel(), -1, *cache.shape[2:])
    return torch.empty_like(pages).index_copy_(0, table.flatten().long(), pages)


def _cached(
    shape: Shape,
    page_size: int | None,
    appends: bool,
    lanewise: ModuleType,
    device: torch.device,
    *,
    rotary: bool = False,
) -> Workload:
    """An append writes the last key again, so every call has the same result. The peers append nothing."""
    q, k, v = qkv = shape.random(device)
    new = [cache[:, -1:].clone() for cache in (k, v)] if appends else []
    lengths = torch.full([shape.batch], shape.keys - appends, dtype=torch.int32, device=device)
    table = None
    if page_size:
        table = torch.randperm(shape.batch * shape.keys // page_size, device=device).int()
        table = table.view(shape.batch, -1)
        k, v = _paged(k, table), _paged(v, table)
    attend = partial(lanewise.flash_attn_with_kvcache, cache_seqlens=lengths, block_table=table, causal=True)
    if rotary:  # By angles of 0, so that the result is still the peers'.
        cos = q.new_ones(shape.keys, q.shape[3] // 2)
        attend = partial(attend, rotary_cos=cos, rotary_sin=torch.zeros_like(cos))
    return against_sdpa(shape, qkv, partial(rotating, attend, q, k, v, *new))


def _packed(shape: Shape, lanewise: ModuleType, device: torch.device) -> Workload:
    qkv = shape.random(device)
    starts = torch.arange(shape.batch + 1, dtype=torch.int32, device=device)
    packing = (starts, starts * shape.keys, 1, shape.keys)

    def ours(*packed: Tensor) -> Tensor:
        return lanewise.flash_attn_varlen_func(*packed, *packing, causal=True)[:, None]

    def flash(*packed: Tensor) -> Tensor:
        return torch.ops.aten._flash_attention_forward(*packed, *packing, 0.0, False, False)[0][:, None]

    def calls(function: Callable[..., Tensor]) -> list[Call]:
        return rotating(function, *(tensor.flatten(0, 1) for tensor in qkv))

    workload = against_sdpa(shape, qkv, partial(calls, ours))
    workload.peers = [*workload.peers, Contender(f"{FLASH} varlen", partial(calls, flash))]
    return workload


def rows(device: torch.device) -> list[Row]:
    if device.type != "cuda":
        return []
    long, batched = GPU_SHAPES["decode-32k"], GPU_SHAPES["decode-8x4k"]
    builders = {
        "kvcache-32k": partial(_cached, long, None, False),
        "kvcache-8x4k": partial(_cached, batched, None, False),
        "kvcache-append-8x4k": partial(_cached, batched, None, True),
        "kvcache-rotary-8x4k": partial(_cached, batched, None, True, rotary=True),
        "paged256-32k": partial(_cached, long, 256, False),
        "paged16-8x4k": partial(_cached, batched, 16, False),
        "varlen-decode-8x4k": partial(_packed, batched),
    }
    return [Row(f"attention/{name}", build) for name, build in builders.items()]
