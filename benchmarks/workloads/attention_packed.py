"""Causal documents packed into one row, and described by offsets, by ids or by a dense mask."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from ..workload import Call, Contender, Row, Workload
from .attention import FLASH, Shape, in_f32, rotating

Attend = Callable[..., Tensor]  # Of q, k and v.


@dataclass(frozen=True)
class Documents:
    """Its attention functions take and give [1, tokens, heads, size]."""

    lengths: tuple[int, ...]
    heads: int = 32
    kv_heads: int = 8

    @property
    def shape(self) -> Shape:
        tokens = sum(self.lengths)
        return Shape(tokens, tokens, causal=True, heads=self.heads, kv_heads=self.kv_heads)

    @property
    def flops(self) -> float:
        return sum(replace(self.shape, queries=length, keys=length).flops for length in self.lengths)

    def ids(self, device: torch.device) -> Tensor:
        return torch.repeat_interleave(torch.tensor(self.lengths)).to(device, torch.int32)

    def keep(self, device: torch.device) -> Tensor:
        ids = self.ids(device)
        return (ids[:, None] == ids).tril_()

    def reference(self, *qkv: Tensor) -> Tensor:
        documents = zip(*(tensor.split(list(self.lengths), 1) for tensor in qkv), strict=True)
        return torch.cat([in_f32(q, k, v, causal=True) for q, k, v in documents], 1)

    def by_offsets(self, varlen: Callable[..., Tensor], device: torch.device) -> Attend:
        offsets = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device=device)
        packing = (offsets, offsets, max(self.lengths), max(self.lengths))
        # The backward pass of squeeze is a view, where that of indexing is a copy.
        return lambda *qkv: varlen(*(x.squeeze(0) for x in qkv), *packing, causal=True).unsqueeze(0)

    def ours(self, form: str, lanewise: ModuleType, device: torch.device) -> Attend:
        if form == "offsets":
            return self.by_offsets(lanewise.flash_attn_varlen_func, device)
        return partial(lanewise.flash_attn_func, causal=True, doc_ids=self.ids(device)[None])


_DOCUMENTS = Documents((2900, 130, 1024, 77, 5000, 511, 2048, 700, 3994))


def flash_varlen(*arguments: object, causal: bool) -> Tensor:
    return torch.ops.aten._flash_attention_forward(*arguments, 0.0, causal, False)[0]


def sdpa(backend: SDPBackend, *qkv: Tensor, **options: Any) -> Tensor:
    """With tokens before heads, as ours takes them."""
    q, k, v = (tensor.transpose(1, 2) for tensor in qkv)
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options).transpose(1, 2)


def _flex(
    sees: Callable[..., Tensor], mask_is_timed: bool, qkv: list[Tensor], compiles_mask: bool = False
) -> list[Call]:
    tokens, device = qkv[0].shape[1], qkv[0].device
    compiled = torch.compile(flex_attention, dynamic=False)
    create = torch.compile(create_block_mask, dynamic=False) if compiles_mask else create_block_mask
    block_mask = partial(create, sees, None, None, tokens, tokens, device=device)
    prepared = None if mask_is_timed else block_mask()

    def attend(*tensors: Tensor) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in tensors)
        out = compiled(q, k, v, block_mask=block_mask() if mask_is_timed else prepared, enable_gqa=True)
        return out.transpose(1, 2)

    return rotating(attend, *qkv)


def _workload(documents: Documents, qkv: list[Tensor], ours: Attend, peers: list[Contender]) -> Workload:
    return Workload(
        Contender("Lanewise", partial(rotating, ours, *qkv)),
        peers,
        partial(documents.reference, *qkv),
        read_bytes=sum(tensor.nbytes for tensor in qkv),
        flops=documents.flops,
    )


def _packed(documents: Documents, form: str, lanewise: ModuleType, device: torch.device) -> Workload:
    qkv, ids = documents.shape.random(device), documents.ids(device)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (ids[query] == ids[key]) & (key <= query)

    peers = [Contender(FLASH, partial(rotating, documents.by_offsets(flash_varlen, device), *qkv), "varlen")]
    if form == "offsets":  # One row is enough for a peer that compiles.
        peers.append(Contender("FlexAttention", partial(_flex, sees, False, qkv), "ready block mask"))
    return _workload(documents, qkv, documents.ours(form, lanewise, device), peers)


def _masked(documents: Documents, lanewise: ModuleType, device: torch.device) -> Workload:
    """Each call reads the whole mask, which no cache holds, so the copies of q, k and v share one."""
    qkv, keep = documents.shape.random(device), documents.keep(device)
    mask = torch.full_like(keep, -torch.inf, dtype=torch.bfloat16).masked_fill_(keep, 0)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return mask[query, key] == 0

    cudnn = partial(sdpa, SDPBackend.CUDNN_ATTENTION, attn_mask=mask[None, None])
    peers = [
        Contender("cuDNN", partial(rotating, cudnn, *qkv)),
        Contender("FlexAttention, mask unread", partial(_flex, sees, False, qkv), "ready block mask"),
        Contender("FlexAttention", partial(_flex, sees, True, qkv), "block mask timed"),
        Contender("FlexAttention", partial(_flex, sees, True, qkv, True), "compiled block mask timed"),
    ]
    workload = _workload(documents, qkv, partial(lanewise.flash_attn_func, attn_mask=mask), peers)
    workload.read_bytes += mask.nbytes
    return workload


def rows(device: torch.device) -> list[Row]:
    if device.type != "cuda":
        return []
    return [
        Row("attention/packed-16k", partial(_packed, _DOCUMENTS, "offsets")),
        Row("attention/doc-ids-16k", partial(_packed, _DOCUMENTS, "ids")),
        Row("attention/masked-16k", partial(_masked, _DOCUMENTS)),
    ]
