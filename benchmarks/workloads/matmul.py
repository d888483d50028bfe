"""Packed matmuls, against dense ones and other packed kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from ..peers import ggml, humming
from ..timing import rotation
from ..weights import GGUF_FORMATS, Gguf, Mxfp4, random_dense
from ..workload import Call, Contender, Row, Workload

_SHAPES = ((14336, 4096), (5760, 2880))
_GPU_ROWS = (1, 8, 64, 512, 4096)
_SWEEP = (1, 2, 4, 8, 9, 16, 17, 24, 32, 33, 48, 64, 65, 96, 128, 129, 192, 256, 384, 512, 1024, 2048, 4096)


def _dense_peers(x: Tensor, values: Tensor) -> list[Contender]:
    def prepare(dtype: torch.dtype) -> list[Call]:
        return [partial(F.linear, x.to(dtype), weight) for (weight,) in rotation(values.to(dtype))]

    if x.is_cuda:
        name = "torch bf16" if torch.version.hip else "cuBLAS bf16"
        return [Contender(name, partial(prepare, torch.bfloat16))]
    return [
        Contender("torch dense", partial(prepare, torch.bfloat16), "bf16"),
        Contender("torch dense", partial(prepare, torch.float32), "f32"),
    ]


def _workload(
    x: Tensor, values: Tensor, packed: Sequence[Tensor], ours: Callable[..., Tensor], peers: list[Contender]
) -> Workload:
    return Workload(
        Contender("Lanewise", lambda: [partial(ours, *copy) for copy in rotation(*packed)]),
        peers + _dense_peers(x, values),
        lambda: F.linear(x.float(), values),
        read_bytes=sum(tensor.nbytes for tensor in packed),
        flops=2 * len(x) * values.numel(),
    )


def _mxfp4(
    m: int, n: int, k: int, batches: Sequence[int], lanewise: ModuleType, device: torch.device
) -> Workload:
    x, weight = torch.randn(m, k, dtype=torch.bfloat16, device=device), Mxfp4.random(n, k, device=device)
    peers = humming.matmul(x, weight, batches) if x.is_cuda else ggml.matmul(x, weight.gguf(), ggml.MXFP4)
    return _workload(x, weight.values(), weight, lambda *pair: lanewise.mxfp4_matmul(x, pair), peers)


def _planar(format: str, m: int, n: int, k: int, lanewise: ModuleType, device: torch.device) -> Workload:
    x, peers = torch.randn(m, k, dtype=torch.bfloat16, device=device), []
    if format in GGUF_FORMATS:
        raw, ggml_type, values = Gguf.random(format, n, k, device)
        weight = lanewise.from_gguf(raw, ggml_type)
        peers = [] if x.is_cuda else ggml.matmul(x, raw, ggml_type)
    else:
        weight = lanewise.quantize(random_dense(n, k, device=device), format)
        values = lanewise.dequantize(weight, torch.float32)
    return _workload(
        x,
        values,
        weight[:2],
        lambda *pair: lanewise.linear(x, lanewise.QuantizedWeight(*pair, format)),
        peers,
    )


def _w4a4(m: int, n: int, k: int, lanewise: ModuleType, device: torch.device) -> Workload:
    x, weight = torch.randn(m, k, dtype=torch.bfloat16, device=device), Gguf.random("q4_0", n, k, device)
    peers = [] if x.is_cuda else ggml.matmul(x, weight.raw, weight.ggml_type)
    ours = partial(lanewise.q4_0_matmul, x, int4_activations=True)
    workload = _workload(x, weight.values, [weight.raw], ours, peers)
    workload.ours.tolerance = 0.25  # Fifteen levels put about 10% of noise on the activations.
    return workload


def rows(device: torch.device) -> list[Row]:
    on_gpu = device.type == "cuda"
    batches = _GPU_ROWS if on_gpu else (1, 8, 64)
    sweep = [m for m in _SWEEP if on_gpu or m <= 256]
    mxfp4 = [
        Row(f"{group}/{n}x{k}/m{m}", partial(_mxfp4, m, n, k, sizes))
        for group, sizes in (("matmul", batches), ("sweep/matmul", sweep))
        for n, k in _SHAPES
        for m in sizes
    ]
    n, k = _SHAPES[0]
    prefill = 512 if on_gpu else 64
    planar = [
        Row(f"{format}/{n}x{k}/m{m}", partial(_planar, format, m, n, k))
        for format in ("nvfp4", *GGUF_FORMATS)
        for m in (1, 8, prefill)
    ]
    return [*mxfp4, *planar, Row(f"q4_0/{n}x{k}/m{prefill}-int4", partial(_w4a4, prefill, n, k))]
