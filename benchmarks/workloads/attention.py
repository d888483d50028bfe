"""Attention forward, against torch's fused backends."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..timing import rotation
from ..workload import Call, Contender, Row, Workload

FLASH = "SDPA flash" if torch.version.hip else "FA2"


@dataclass(frozen=True)
class Shape:
    queries: int
    keys: int
    causal: bool = False  # Only with as many queries as keys, where every library aligns the mask alike.
    batch: int = 1
    heads: int = 32
    kv_heads: int = 8
    size: int = 128

    def random(self, device: torch.device) -> list[Tensor]:
        rows = [(self.queries, self.heads), (self.keys, self.kv_heads), (self.keys, self.kv_heads)]
        return [torch.randn(self.batch, *row, self.size, dtype=torch.bfloat16, device=device) for row in rows]

    @property
    def flops(self) -> float:
        pairs = self.queries * ((self.keys + 1) / 2 if self.causal else self.keys)
        return 4 * self.batch * self.heads * self.size * pairs


GPU_SHAPES = {
    "prefill-4k": Shape(4096, 4096, causal=True),
    "prefill-16k": Shape(16384, 16384, causal=True),
    "prefill-d64": Shape(4096, 4096, causal=True, heads=64, size=64),
    "cross": Shape(786, 7984, heads=28, kv_heads=4),
    "decode-32k": Shape(1, 32768),
    "decode-8x4k": Shape(1, 4096, batch=8),
}
_CPU_SHAPES = {"prefill-1k": Shape(1024, 1024, causal=True), "decode-4k": Shape(1, 4096)}


def in_f32(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """A block of queries at a time, so that the scores fit."""
    q, k, v = q.float().unflatten(2, (k.shape[2], -1)) * q.shape[-1] ** -0.5, k.float(), v.float()
    positions = torch.arange(k.shape[1], device=q.device)
    blocks = []
    for start in range(0, q.shape[1], 256):
        end = start + 256
        seen = slice(end if causal else None)
        scores = torch.einsum("bqhgd,bkhd->bhgqk", q[:, start:end], k[:, seen])
        if causal:
            scores.masked_fill_(positions[seen] > positions[start:end, None], -torch.inf)
        blocks.append(torch.einsum("bhgqk,bkhd->bqhgd", scores.softmax(-1), v[:, seen]))
    return torch.cat(blocks, 1).flatten(2, 3)


def rotating(function: Callable[..., Tensor], *tensors: Tensor) -> list[Call]:
    return [partial(function, *copy) for copy in rotation(*tensors)]


def _sdpa(
    name: str, backend: SDPBackend, dtype: torch.dtype, shape: Shape, qkv: list[Tensor]
) -> list[Contender]:
    """The backend with each layout that might suit it."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            grouped = q.shape[1] != k.shape[1]
            return F.scaled_dot_product_attention(q, k, v, is_causal=shape.causal, enable_gqa=grouped)

    def prepare(layout: str) -> list[Call]:
        q, k, v = (tensor.to(dtype).transpose(1, 2) for tensor in qkv)
        if layout != "BSHD":
            q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        if layout == "folded":  # A group's heads pose as the queries of one head.
            q = q.view(shape.batch, shape.kv_heads, -1, shape.size)
        return rotating(attend, q, k, v)

    def finish(out: Tensor) -> Tensor:
        return out.reshape(shape.batch, shape.heads, shape.queries, shape.size).transpose(1, 2)

    layouts = ["BSHD", "BHSD"] + ["folded"] * (shape.queries == 1)
    precision = "f32 " if dtype == torch.float32 else ""
    return [Contender(name, partial(prepare, layout), precision + layout, finish) for layout in layouts]


def against_sdpa(shape: Shape, qkv: list[Tensor], ours: Callable[[], list[Call]]) -> Workload:
    q, k, v = qkv
    if q.is_cuda:
        backends = [
            (FLASH, SDPBackend.FLASH_ATTENTION, q.dtype),
            ("cuDNN", SDPBackend.CUDNN_ATTENTION, q.dtype),
        ]
    else:
        backends = [("SDPA", SDPBackend.FLASH_ATTENTION, dtype) for dtype in (q.dtype, torch.float32)]
    return Workload(
        Contender("Lanewise", ours),
        [peer for backend in backends for peer in _sdpa(*backend, shape, qkv)],
        partial(in_f32, q, k, v, shape.causal),
        read_bytes=q.nbytes + k.nbytes + v.nbytes,
        flops=shape.flops,
    )


def _batched(shape: Shape, lanewise: ModuleType, device: torch.device) -> Workload:
    qkv = shape.random(device)
    attend = partial(lanewise.flash_attn_func, causal=shape.causal)
    return against_sdpa(shape, qkv, partial(rotating, attend, *qkv))


def rows(device: torch.device) -> list[Row]:
    shapes = GPU_SHAPES if device.type == "cuda" else _CPU_SHAPES
    return [Row(f"attention/{name}", partial(_batched, shape)) for name, shape in shapes.items()]
