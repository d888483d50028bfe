"""Attention forward and backward. The gradients of q, k and v are what is checked."""

from __future__ import annotations

from functools import partial
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..timing import rotation, time_calls
from ..workload import Call, Contender, Outcome, Row, Trial, Workload
from .attention import FLASH, GPU_SHAPES, Shape, in_f32
from .attention_packed import Attend, Documents, flash_varlen, sdpa

_DOCUMENTS = Documents((700, 130, 1024, 77, 900, 511, 250, 504), heads=16, kv_heads=2)
_BERT = Shape(512, 512, batch=32, heads=12, kv_heads=12, size=64)
_CUDNN = "cuDNN", SDPBackend.CUDNN_ATTENTION
_BACKENDS = (FLASH, SDPBackend.FLASH_ATTENTION), _CUDNN
_PRODUCTS = 3.5  # Two forward and five backward, over the forward pass's two.


def _gradients(attend: Attend, q: Tensor, k: Tensor, v: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    with torch.enable_grad():
        return torch.autograd.grad(attend(*leaves), leaves, grad)


def _by_token(*gradients: Tensor) -> Tensor:
    """One row for each token. A row for each head would not do: a first token's query has no gradient."""
    return torch.cat(gradients, 2).flatten(2)


def _contender(name: str, attend: Attend, inputs: list[Tensor], setting: str = "") -> Contender:
    """A call gives the gradient of q. The first copy's other two are kept, and joined to it off the clock."""
    kept: list[Tensor] = []

    def step(is_first: bool, *tensors: Tensor) -> Tensor:
        grad_q, *others = _gradients(attend, *tensors)
        if is_first:
            kept[:] = others
        return grad_q

    def prepare() -> list[Call]:
        tensors = inputs
        if setting == "BHSD":
            tensors = [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in inputs]
        return [partial(step, index == 0, *copy) for index, copy in enumerate(rotation(*tensors))]

    return Contender(name, prepare, setting, lambda grad_q: _by_token(grad_q, *kept))


def _random(shape: Shape, device: torch.device) -> list[Tensor]:
    qkv = shape.random(device)
    return [*qkv, torch.randn_like(qkv[0])]


def _workload(
    inputs: list[Tensor], ours: Attend, peers: list[Contender], reference: Attend, forward_flops: float
) -> Workload:
    return Workload(
        _contender("Lanewise", ours, inputs),
        peers,
        lambda: _by_token(*_gradients(reference, *(tensor.float() for tensor in inputs))),
        read_bytes=sum(tensor.nbytes for tensor in inputs),
        flops=_PRODUCTS * forward_flops,
    )


def _dense(shape: Shape, lanewise: ModuleType, device: torch.device) -> Workload:
    inputs = _random(shape, device)
    peers = [
        _contender(name, partial(sdpa, backend, is_causal=shape.causal), inputs, layout)
        for name, backend in _BACKENDS
        for layout in ("BSHD", "BHSD")
    ]
    ours = partial(lanewise.flash_attn_func, causal=shape.causal)
    return _workload(inputs, ours, peers, partial(in_f32, causal=shape.causal), shape.flops)


def _dropout(shape: Shape, lanewise: ModuleType, device: torch.device) -> Workload:
    """Each library draws its own mask, so there is no result to check."""
    inputs = _random(shape, device)

    def trial(name: str, attend: Attend) -> Trial:
        def run() -> Outcome:
            timed = time_calls(_contender(name, partial(attend, dropout_p=0.1), inputs).prepare(), device)
            return Outcome(timed.microseconds, graphed=timed.graphed)

        return Trial(name, run)

    return Workload(
        trial("Lanewise", lanewise.flash_attn_func),
        [trial(name, partial(sdpa, backend)) for name, backend in _BACKENDS],
        flops=_PRODUCTS * shape.flops,
    )


def _alibi(shape: Shape, lanewise: ModuleType, device: torch.device) -> Workload:
    """SDPA takes the biases as a mask, which is built off the clock."""
    inputs, positions = _random(shape, device), torch.arange(shape.keys, device=device)
    slopes = 2 ** (-8 * torch.arange(1, shape.heads + 1, device=device) / shape.heads)
    biases = -slopes[None, :, None, None] * (positions[:, None] - positions).abs()
    peers = [
        _contender(name, partial(sdpa, backend, attn_mask=biases.bfloat16()), inputs)
        for name, backend in (("SDPA efficient", SDPBackend.EFFICIENT_ATTENTION), _CUDNN)
    ]
    ours = partial(lanewise.flash_attn_func, alibi_slopes=slopes)
    return _workload(inputs, ours, peers, partial(sdpa, SDPBackend.MATH, attn_mask=biases), shape.flops)


def _extra_mebibytes(attend: Attend, inputs: list[Tensor]) -> int:
    """The peak of one step, beyond its inputs, its output and the three gradients."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _gradients(attend, *inputs)
    results = sum(tensor.nbytes for tensor in inputs)
    return round((torch.cuda.max_memory_allocated() - before - results) / 2**20)


def _f32_math(documents: Documents, ours: Attend, inputs: list[Tensor]) -> Contender:
    keep = documents.keep(inputs[0].device)

    def math(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return sdpa(SDPBackend.MATH, q.float(), k.float(), v.float(), attn_mask=keep).to(q.dtype)

    memory = ""
    if keep.is_cuda:
        memory = f"+{_extra_mebibytes(math, inputs)} MiB, ours +{_extra_mebibytes(ours, inputs)}"
    return _contender("f32 math", math, inputs, memory)


def _packed(documents: Documents, form: str, lanewise: ModuleType, device: torch.device) -> Workload:
    inputs, ours = _random(documents.shape, device), documents.ours(form, lanewise, device)
    peers = [
        _f32_math(documents, ours, inputs),
        _contender(FLASH, documents.by_offsets(flash_varlen, device), inputs, "varlen"),
    ]
    return _workload(inputs, ours, peers, documents.reference, documents.flops)


def _packed_f32(documents: Documents, form: str, lanewise: ModuleType, device: torch.device) -> Workload:
    inputs = [torch.randn_like(tensor, dtype=torch.float32) for tensor in _random(documents.shape, device)]
    ours, group = documents.ours(form, lanewise, device), documents.heads // documents.kv_heads

    def efficient(q: Tensor, *kv: Tensor) -> Tensor:
        """torch's only fused backend for f32. It takes no grouped heads."""
        qkv = q, *(tensor.repeat_interleave(group, 2) for tensor in kv)
        parts = zip(*(tensor.split(list(documents.lengths), 1) for tensor in qkv), strict=True)
        return torch.cat([sdpa(SDPBackend.EFFICIENT_ATTENTION, *part, is_causal=True) for part in parts], 1)

    peers = [
        _f32_math(documents, ours, inputs),
        _contender("SDPA efficient", efficient, inputs, "a call for each document"),
    ]
    workload = _workload(inputs, ours, peers, documents.reference, documents.flops)
    workload.ours.tolerance = 1e-4
    return workload


def rows(device: torch.device) -> list[Row]:
    if device.type != "cuda":
        return []
    return [
        Row("attention/train-4k", partial(_dense, GPU_SHAPES["prefill-4k"])),
        Row("attention/bert-dropout", partial(_dropout, _BERT)),
        Row("attention/bert-alibi", partial(_alibi, _BERT)),
        Row("attention/train-doc-ids-4k", partial(_packed, _DOCUMENTS, "ids")),
        Row("attention/train-packed-4k", partial(_packed, _DOCUMENTS, "offsets")),
        Row("attention/f32-train-doc-ids-4k", partial(_packed_f32, _DOCUMENTS, "ids")),
        Row("attention/f32-train-packed-4k", partial(_packed_f32, _DOCUMENTS, "offsets")),
    ]
