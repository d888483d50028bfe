"""DeepSeek V4's operators at its own sizes, against torch and torch.compile."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from ..workload import Call, Contender, Row, Workload
from .attention import rotating

HEADS, HEAD_SIZE, WINDOW, SELECTED = 64, 512, 128, 512
INDEXER_HEAD_SIZE = 128
STREAMS, HIDDEN, EPS = 4, 4096, 1e-6


def _random(device: torch.device, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=device)


def _against_compiled(
    ours: Callable[..., Tensor], plain: Callable[..., Tensor], inputs: list[Tensor], reference: Call
) -> Workload:
    def compiled() -> list[Call]:
        torch.compiler.reset()
        return rotating(torch.compile(plain, dynamic=False), *inputs)

    return Workload(
        Contender("Lanewise", partial(rotating, ours, *inputs)),
        [Contender("torch.compile", compiled)],
        reference,
        read_bytes=sum(tensor.nbytes for tensor in inputs),
    )


def _topk(rows: int, columns: int, k: int, lanewise: ModuleType, device: torch.device) -> Workload:
    x = _random(device, rows, columns, dtype=torch.float32)

    def peer(is_sorted: bool) -> Contender:
        calls = partial(rotating, lambda x: torch.topk(x, k, sorted=is_sorted).values, x)
        setting = "sorted" if is_sorted else "unsorted"
        return Contender("torch.topk", calls, setting, lambda values: values.sort(descending=True).values)

    ours = Contender("Lanewise", partial(rotating, lambda x: lanewise.topk(x, k)[0], x), tolerance=0)
    return Workload(ours, [peer(False), peer(True)], lambda: x.topk(k).values, read_bytes=x.nbytes)


def _plain_indexer(q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
    dots = (q.flatten(1, 2) @ k.mT).unflatten(1, q.shape[1:3])
    return (dots.float().relu() * weights[..., None]).sum(2)


def _indexer(queries: int, keys: int, lanewise: ModuleType, device: torch.device) -> Workload:
    q, k = _random(device, 1, queries, HEADS, INDEXER_HEAD_SIZE), _random(device, 1, keys, INDEXER_HEAD_SIZE)
    weights = _random(device, 1, queries, HEADS, dtype=torch.float32)

    def reference() -> Tensor:
        parts = zip(q.float().split(16, 1), weights.split(16, 1), strict=True)
        return torch.cat([_plain_indexer(own_q, k.float(), own_weights) for own_q, own_weights in parts], 1)

    workload = _against_compiled(lanewise.indexer_scores, _plain_indexer, [q, k, weights], reference)
    workload.flops = 2 * q.numel() * keys
    return workload


def _plain_sparse(q: Tensor, kv: Tensor, indices: Tensor, sinks: Tensor) -> Tensor:
    rows = kv[0, indices[0].clamp(min=0)]
    scores = ((q[0] @ rows.mT).float() * HEAD_SIZE**-0.5).masked_fill(indices[0, :, None] < 0, -math.inf)
    top = scores.amax(-1, keepdim=True)
    weights = (scores - top).exp()
    weights = weights / (weights.sum(-1, keepdim=True) + (sinks[:, None] - top).exp())
    return (weights.to(q.dtype) @ rows)[None]


def _sparse(queries: int, compressed: int, lanewise: ModuleType, device: torch.device) -> Workload:
    """Every list is full: a sliding window, then a random choice of the compressed rows."""
    raw = queries + WINDOW - 1
    window = torch.arange(raw, device=device).unfold(0, WINDOW, 1)
    chosen = torch.rand(queries, compressed, device=device).topk(SELECTED).indices
    indices = torch.cat([window, raw + chosen], 1).int()[None]
    q, kv = _random(device, 1, queries, HEADS, HEAD_SIZE), _random(device, 1, raw + compressed, HEAD_SIZE)
    sinks = _random(device, HEADS, dtype=torch.float32)

    def ours(q: Tensor, kv: Tensor, indices: Tensor, sinks: Tensor) -> Tensor:
        return lanewise.sparse_attention(q, kv, indices, s_aux=sinks)

    workload = _against_compiled(
        ours,
        _plain_sparse,
        [q, kv, indices, sinks],
        lambda: _plain_sparse(q.float(), kv.float(), indices, sinks),
    )
    workload.read_bytes = q.nbytes + len(indices.unique()) * kv[0, 0].nbytes
    workload.flops = 4 * q.numel() * indices.shape[-1]
    return workload


def _plain_hyper_connection(x: Tensor, fn: Tensor, base: Tensor, scale: Tensor) -> Tensor:
    streams, sizes = x.float(), [STREAMS, STREAMS, STREAMS**2]
    flat = streams.flatten(1)
    mixes = (flat @ fn.T * (flat.square().mean(1, keepdim=True) + EPS).rsqrt()).split(sizes, 1)
    pre, post, comb = (mixes[i] * scale[i] + bias for i, bias in enumerate(base.split(sizes)))
    comb = comb.unflatten(1, (STREAMS, STREAMS)).softmax(2) + EPS
    for dim in [1] + [2, 1] * 19:
        comb = comb / (comb.sum(dim, keepdim=True) + EPS)
    y = ((pre.sigmoid() + EPS)[..., None] * streams).sum(1).to(x.dtype)
    # A real sublayer stands here, so no kernel can span the collapse and the expansion.
    torch._dynamo.graph_break()
    mixed = (comb[..., None] * x.float()[:, :, None]).sum(1)
    return (2 * post.sigmoid()[..., None] * y.float()[:, None] + mixed).to(x.dtype)


def _hyper_connection(tokens: int, lanewise: ModuleType, device: torch.device) -> Workload:
    """All three ops around a sublayer that does nothing."""
    outputs, token_size = STREAMS * (STREAMS + 2), STREAMS * HIDDEN
    x = _random(device, tokens, STREAMS, HIDDEN)
    fn, base = (_random(device, outputs, *shape, dtype=torch.float32) for shape in ([token_size], []))
    parameters = [fn * token_size**-0.5, base, torch.ones(3, device=device)]

    def ours(x: Tensor, *parameters: Tensor) -> Tensor:
        pre, post, comb = lanewise.hyper_connection_mix(x, *parameters)
        return lanewise.hyper_connection_expand(lanewise.hyper_connection_collapse(x, pre), x, post, comb)

    workload = _against_compiled(
        ours,
        _plain_hyper_connection,
        [x, *parameters],
        lambda: _plain_hyper_connection(x.float(), *parameters),
    )
    if tokens > 1:  # Each op reads x, one writes it, and the sublayer's row is written and read.
        workload.streamed_bytes = 4 * x.nbytes + 2 * x[:, 0].nbytes + fn.nbytes
    return workload


def rows(device: torch.device) -> list[Row]:
    builders = {
        "topk-1x64k": partial(_topk, 1, 65536, 512),
        "topk-8x256k": partial(_topk, 8, 262144, 2048),
        "topk-512x64k": partial(_topk, 512, 65536, 512),
        "indexer-q1": partial(_indexer, 1, 65536),
        "sparse-q1": partial(_sparse, 1, 16384),
        "hyper-t1": partial(_hyper_connection, 1),
    }
    if device.type == "cuda":
        builders |= {
            "indexer-q512": partial(_indexer, 512, 65536),
            "sparse-q2048": partial(_sparse, 2048, 16384),
            "hyper-t2048": partial(_hyper_connection, 2048),
        }
    return [Row(f"deepseek/{name}", builders[name]) for name in sorted(builders)]
