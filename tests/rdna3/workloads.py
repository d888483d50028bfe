"""The calls that are counted. Together they launch every kernel.

Decoding runs whole matrices of real models on the whole card, so set-up weighs what it does in use. The rest
run one processor's share of a large problem.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from operator import or_
from types import ModuleType

import torch

from tests.rdna3 import emulator
from tests.rdna3.counts import Launch, lane_operations
from tests.support import decoder, delta_rule, planar
from tests.support.targets import HALF_DTYPES, Target
from tests.support.weights import random_mxfp4, random_q4_0, random_weight

HOST = Target("host")
GPT_OSS = {
    "hidden": 2880,
    "inner": 2880,
    "top_k": 4,
    "activation": "gpt_oss",
    "limit": 7.0,
    "interleaved": True,
}
DEEPSEEK_V4 = {"hidden": 4096, "inner": 2048, "top_k": 6}
MATRICES = [(4096, 2880), (5760, 2880), (4096, 4096), (14336, 4096)]  # From gpt-oss and Llama 3 8B.
EXPERTS = 8  # Fewer than either model has, so that tokens share some.


@dataclass
class Call:
    run: Callable[[], object]
    weights: dict[str, object] = field(default_factory=dict)  # Dense, or QuantizedWeights.
    active_share: float = 1.0  # The part of each weight that the call needs.
    by_address: Sequence[torch.Tensor] = ()  # Tensors that a kernel finds in a table.


@dataclass(frozen=True)
class Workload:
    prepare: Callable[[ModuleType, torch.dtype], Call]
    processors: int | None = 1  # None for the card's own.


@dataclass(frozen=True)
class Weight:
    address: int
    needed_bytes: int
    elements: int = 0  # The weights that those bytes stand for, if they are codes.


@dataclass(frozen=True)
class Counted:
    launches: list[Launch]
    weights: dict[str, Weight]

    @property
    def codes(self) -> list[Weight]:
        return [weight for weight in self.weights.values() if weight.elements]

    @property
    def lane_operations_a_weight(self) -> float:
        """0 for a call that names no packed weights."""
        weights = sum(weight.elements for weight in self.codes)
        return weights and lane_operations(self.launches) / weights


def _packed(lanewise, weight_format: str, *shape: int):
    """One random row, repeated: drawing whole matrices would take longer than counting them."""
    if weight_format == "mxfp4":
        blocks, scales = random_mxfp4(HOST, shape[-1])
        row = lanewise.QuantizedWeight(blocks.flatten(), scales, "mxfp4")
    else:
        row = lanewise.QuantizedWeight(*planar.random_parts(HOST, weight_format, shape[-1]), weight_format)
    return row.map(lambda part: part.repeat(*shape[:-1], 1))


def _operands(lanewise, weight) -> tuple:
    return lanewise.functional.quantized.operands("workload", "weight", weight)


def _backward(out: torch.Tensor) -> Call:
    return Call(partial(out.backward, torch.randn_like(out)))


def _attention(lanewise, dtype, *, head_size, queries, keys, causal=False, mask=None, backward=False):
    q = HOST.randn(1, queries, 1 if queries > 1 else 8, head_size, dtype=dtype).requires_grad_(backward)
    k, v = HOST.randn(2, 1, keys, 1, head_size, dtype=dtype).requires_grad_(backward)
    masks = {
        None: {},
        "bool mask": {"attn_mask": torch.rand(queries, keys) < 0.9},
        "additive mask": {"attn_mask": HOST.randn(queries, keys, dtype=dtype)},
        "f32 mask": {"attn_mask": torch.randn(queries, keys)},
        "documents": {"doc_ids": torch.arange(keys)[None] // 700},
        "dropout": {"dropout_p": 0.1},
        "ALiBi": {"alibi_slopes": torch.full([q.shape[2]], 0.01)},
    }
    sinks = torch.zeros(q.shape[2], requires_grad=backward)
    run = partial(lanewise.flash_attn_func, q, k, v, causal=causal, s_aux=sinks, **masks[mask])
    return _backward(run()) if backward else Call(run)


def _packed_training(lanewise, dtype, *, form):
    lengths = torch.tensor([300, 77, 263])
    q, k, v = (HOST.randn(640, heads, 128, dtype=dtype).requires_grad_() for heads in (4, 1, 1))
    if form == "offsets":
        offsets = torch.cat([lengths[:1] * 0, lengths.cumsum(0)])
        run = partial(lanewise.flash_attn_varlen_func, q, k, v, offsets, offsets, 300, 300)
    else:
        ids = torch.repeat_interleave(lengths)[None]
        run = partial(lanewise.flash_attn_func, q[None], k[None], v[None], doc_ids=ids)
    return Call(lambda: _backward(run(causal=True)).run())


def _paged_attention(lanewise, dtype, *, head_size, queries, pages=64, page_size=64):
    q = HOST.randn(1, queries, 8, head_size, dtype=dtype)
    cache = HOST.randn(2, pages, page_size, 1, head_size, dtype=dtype)
    new = HOST.randn(2, 1, queries, 1, head_size, dtype=dtype)
    places = {
        "cache_seqlens": HOST.tensor([pages * page_size - queries]),
        "block_table": torch.randperm(pages)[None],
    }
    return Call(partial(lanewise.flash_attn_with_kvcache, q, *cache, *new, causal=True, **places))


def _rotary_append(lanewise, dtype):
    (q, k, v), cache = HOST.randn(3, 1, 1, 4, 128, dtype=dtype), HOST.randn(2, 1, 64, 4, 128, dtype=dtype)
    angles = HOST.randn(2, 64, 64, dtype=dtype)
    return Call(partial(lanewise.flash_attn_with_kvcache, q, *cache, k, v, *angles, HOST.tensor([63])))


def _fp8_cache(lanewise, dtype, *, head_size, queries, keys):
    q, new = HOST.randn(1, queries, 8, head_size, dtype=dtype), HOST.randn(2, 1, 1, 1, head_size, dtype=dtype)
    k, v = (HOST.randn(1, keys, 1, head_size).to(torch.float8_e4m3fn) for _ in range(2))
    options = {"cache_seqlens": HOST.tensor([keys - 1]), "k_descale": torch.ones(1, 1)}
    return Call(partial(lanewise.flash_attn_with_kvcache, q, k, v, *new, **options), {"k": k, "v": v})


def _matmul(lanewise, dtype, *, m, n, k, backward=False, weight_format="mxfp4"):
    x, weight = HOST.randn(m, k, dtype=dtype), _packed(lanewise, weight_format, n, k)
    if backward:
        return _backward(lanewise.linear(x.requires_grad_(), weight))
    return Call(partial(lanewise.linear, x, weight), {"weight": weight})


def _dense_matmul(lanewise, dtype, *, m, weight_format):
    weight = random_weight(HOST, weight_format, dtype, 1, 512, 2880)
    ids = torch.zeros(m, 1, dtype=torch.int32)
    return Call(partial(lanewise.expert_matmul, HOST.randn(m, 2880, dtype=dtype), ids, weight))


def _weight_gradient(lanewise, dtype):
    weight, ids = HOST.randn(2, 256, 128, dtype=dtype).requires_grad_(), HOST.randint(0, 2, 128, 2)
    return _backward(lanewise.expert_matmul(HOST.randn(128, 128, dtype=dtype), ids, weight))


def _expert_weights(lanewise, formats, hidden, inner):
    return _packed(lanewise, formats[0], EXPERTS, 2 * inner, hidden), _packed(
        lanewise, formats[1], EXPERTS, hidden, inner
    )


def _experts(
    lanewise, dtype, *, tokens, hidden, inner, top_k, backward=False, formats=("mxfp4", "mxfp4"), **gating
):
    gate_up, down = _expert_weights(lanewise, formats, hidden, inner)
    scores = torch.rand(tokens, EXPERTS)
    scores[:, 1] = -1  # One expert stays idle, however many tokens there are.
    routing, ids = scores.topk(top_k)
    x = HOST.randn(tokens, hidden, dtype=dtype).requires_grad_(backward)
    run = partial(lanewise.moe_experts, x, ids, routing, gate_up, down, **gating)
    if backward:
        return _backward(run())
    return Call(run, {"gate_up": gate_up, "down": down}, len(ids.unique()) / EXPERTS)


def _norm(dtype, tokens, hidden):
    return HOST.randn(tokens, hidden, dtype=dtype), HOST.randn(hidden, dtype=dtype), 1e-5, 0.0


def _project_qkv(lanewise, dtype, *, m, k, sizes, formats=("mxfp4",) * 3):
    weights = {name: _packed(lanewise, own, n, k) for name, own, n in zip("qkv", formats, sizes, strict=True)}
    operands = [each for weight in weights.values() for each in (*_operands(lanewise, weight), None)]
    return Call(partial(lanewise.functional.decoder.project_qkv, *_norm(dtype, m, k), *operands), weights)


def _project_gated(lanewise, dtype, *, n, k, weight_format="mxfp4"):
    gate, up = (_packed(lanewise, weight_format, n, k) for _ in range(2))
    run = partial(
        lanewise.functional.decoder.project_gated,
        *_norm(dtype, 1, k),
        *_operands(lanewise, gate),
        *_operands(lanewise, up),
    )
    return Call(run, {"gate": gate, "up": up})


def _project_residual(lanewise, dtype):
    arguments = decoder.residual_arguments(HOST, dtype, "dense", 1, 4096, 256)
    return Call(
        partial(lanewise.functional.decoder.project_residual, **arguments), {"weight": arguments["weight"]}
    )


def _post_norm(lanewise, dtype):
    arguments = decoder.post_norm_arguments(HOST, dtype, 1, 2816, dtype, has_y=True)
    return Call(partial(lanewise.functional.decoder.post_norm, **arguments))


def _routed_experts(lanewise, dtype, *, tokens, hidden, inner, top_k):
    gate_up, down = _expert_weights(lanewise, ("mxfp4", "mxfp4"), hidden, inner)
    router = torch.zeros(EXPERTS, hidden, dtype=dtype)  # So that every token takes the first experts.
    run = partial(
        lanewise.functional.decoder.routed_experts,
        *(*_norm(dtype, tokens, hidden), router, None, top_k, True, HOST.tensor([0])),
        *(
            *_operands(lanewise, gate_up),
            *_operands(lanewise, down),
            None,
            None,
            "swiglu",
            None,
            1.0,
            False,
            1.0,
        ),
    )
    return Call(run, {"gate_up": gate_up, "down": down}, top_k / EXPERTS)


def _shared_expert(lanewise, dtype):
    arguments = decoder.experts_arguments(HOST, dtype, "mxfp4", 1, 2, 4, 512, 64)
    arguments = decoder.with_shared_expert(HOST, arguments, "mxfp4", 64)
    return Call(partial(lanewise.functional.decoder.routed_experts, **arguments))


def _step_attention(lanewise, dtype, *, head_size, fp8=False):
    arguments = decoder.attention_arguments(
        HOST, dtype, 1, (8, 1), head_size, 1024, norm=True, angles=(1, head_size)
    )
    if fp8:
        cache = arguments["cache"].to(torch.float8_e4m3fn)
        arguments |= {"cache": cache, "place": decoder.place_of(cache)}
    return Call(partial(lanewise.functional.decoder.step_attention, **arguments))


def _route(lanewise, dtype):
    logits = HOST.randn(8, 128, dtype=dtype).requires_grad_()
    return Call(lambda: lanewise.moe_route(logits, 4)[1].sum().backward())


def _convert(lanewise, dtype):
    def run():
        raw = lanewise.mxfp4_to_gguf(lanewise.mxfp4_quantize(HOST.randn(64, 2880, dtype=dtype)))
        return lanewise.mxfp4_dequantize(lanewise.mxfp4_from_gguf(raw), dtype)

    return Call(run)


def _convert_planar(lanewise, dtype):
    raw, weight = planar.random_gguf("q4_k", 64, 2048), HOST.randn(64, 2880, dtype=dtype)
    return Call(
        lambda: (lanewise.dequantize(lanewise.from_gguf(raw, 12), dtype), lanewise.quantize(weight, "nvfp4"))
    )


def _norm_and_rotary(lanewise, dtype):
    x, weight = HOST.randn(8, 2880, dtype=dtype), HOST.randn(2880, dtype=dtype)
    heads, angles = HOST.randn(2, 8, 8, 1, 64, dtype=dtype), HOST.randn(2, 8, 1, 64, dtype=dtype)
    ops = lanewise.functional.tokenwise
    return Call(lambda: (ops.rms_norm(x, weight, 1e-6, 0.0), ops.rotary(*heads, *angles)))


def _checksums(lanewise, dtype):
    weights = [HOST.randn(*shape, dtype=dtype) for shape in [(128, 2048), (2048,)]]
    return Call(lanewise.optim.copies.Checksums(weights), by_address=weights)


def _w4a4(lanewise, dtype, *, m):
    x, raw = HOST.randn(m, 4096, dtype=dtype), random_q4_0(HOST, 256, 4096)
    return Call(partial(lanewise.q4_0_matmul, x, raw, int4_activations=True))


def _loss(lanewise, dtype, **options):
    hidden, weight = (
        HOST.randn(4, 64, dtype=dtype).requires_grad_(),
        HOST.randn(49152, 64, dtype=dtype, std=0.3),
    )
    return Call(lambda: (lanewise.vocab_ce_loss(hidden, weight, torch.arange(4), **options) * 2).backward())


def _fp8_attention(lanewise, dtype):
    codes = HOST.randn(3, 1, 256, 1, 128, dtype=dtype).to(torch.float8_e4m3fn)
    return Call(partial(lanewise.fp8_attention, *codes, 1, 1, 1))


def _f32_attention(lanewise, _dtype):
    q, k, v = (
        HOST.randn(1, tokens, 1, 128, dtype=torch.float32).requires_grad_() for tokens in (64, 512, 512)
    )
    return Call(lambda: lanewise.flash_attn_func(q, k, v).sum().backward())


def _f32_append(lanewise, _dtype):
    return _paged_attention(lanewise, torch.float32, head_size=128, queries=1, pages=2, page_size=16)


def _topk(lanewise, dtype):
    return Call(partial(lanewise.topk, HOST.randn(1, 65536, dtype=dtype), 512))


def _sample(lanewise, dtype, **options):
    return Call(partial(lanewise.functional.sampling.sample, HOST.randn(1, 49155, dtype=dtype), **options))


def _indexer(lanewise, dtype, *, head_size):
    q, k = HOST.randn(1, 16, 64, head_size, dtype=dtype), HOST.randn(1, 512, head_size, dtype=dtype)
    return Call(partial(lanewise.indexer_scores, q, k, torch.randn(1, 16, 64)))


def _sparse_attention(lanewise, dtype):
    q, kv = HOST.randn(1, 3, 64, 512, dtype=dtype), HOST.randn(1, 1024, 512, dtype=dtype)
    return Call(partial(lanewise.sparse_attention, q, kv, HOST.randint(0, 1024, 1, 3, 640)))


def _hyper_connections(lanewise, dtype):
    x, parameters = HOST.randn(128, 4, 1024, dtype=dtype), [torch.randn(size) for size in ((24, 4096), 24, 3)]

    def run():
        pre, post, comb = lanewise.hyper_connection_mix(x, *parameters)
        x_next = lanewise.hyper_connection_expand(lanewise.hyper_connection_collapse(x, pre), x, post, comb)
        return lanewise.hyper_connection_collapse(x_next, x, gated=True)

    return Call(run)


def _delta_rule(lanewise, dtype, *, tokens):
    arguments = delta_rule.rule_arguments(HOST, dtype, 1, tokens, (1, 1), (128, 128))
    return Call(partial(lanewise.gated_delta_rule, **arguments))


def _delta_net(lanewise, dtype, *, tokens):
    arguments = delta_rule.net_arguments(HOST, dtype, 1, tokens, (1, 2), (128, 128))
    return Call(partial(lanewise.functional.delta_rule.delta_net, **arguments))


def _workload(prepare, processors=1, **sizes) -> Workload:
    return Workload(partial(prepare, **sizes), processors)


def _attention_workloads(head_size: int, tokens: int, masks: list[str]) -> tuple[dict, dict]:
    """Those that WMMA should bound, and those that decode."""
    attention = partial(_workload, _attention, head_size=head_size)
    paged = partial(_workload, _paged_attention, head_size=head_size)
    forms = {"": {}, ", causal": {"causal": True}} | {f", {mask}": {"mask": mask} for mask in masks}
    prefill = {
        f"attention {phase}, D {head_size}{form}": attention(
            queries=tokens, keys=tokens, backward=phase == "backward", **options
        )
        for phase in ("prefill", "backward")
        for form, options in forms.items()
    }
    prefill[f"attention prefill, D {head_size}, paged"] = paged(queries=32)
    prefill[f"attention prefill, D {head_size}, FP8 cache"] = _workload(
        _fp8_cache, head_size=head_size, queries=16, keys=tokens
    )
    decode = {
        f"attention decode, D {head_size}": attention(None, queries=1, keys=4096),
        f"attention decode, D {head_size}, bool mask": attention(
            None, queries=1, keys=4096, mask="bool mask"
        ),
        f"attention decode, D {head_size}, paged": paged(None, queries=1),
        f"attention decode, D {head_size}, fused": _workload(_step_attention, None, head_size=head_size),
        f"attention decode, D {head_size}, FP8 cache": _workload(
            _fp8_cache, head_size=head_size, queries=1, keys=4 * tokens
        ),
        f"attention decode, D {head_size}, fused, FP8 cache": _workload(
            _step_attention, head_size=head_size, fp8=True
        ),
    }
    return prefill, decode


PREFILL, _DECODE = _attention_workloads(128, 1024, ["bool mask", "additive mask", "documents"])
_SMALL_HEADS = or_(*_attention_workloads(64, 256, ["bool mask", "f32 mask", "dropout", "ALiBi"]))
LARGE_HEADS = or_(*_attention_workloads(256, 256, ["bool mask"]))
GEMMS = {
    f"{name}, {m} rows": _workload(prepare, m=m, **sizes)
    for name, prepare, sizes in [
        ("mxfp4 matmul", _matmul, {"n": 512, "k": 2880}),
        ("mxfp4 matmul backward", _matmul, {"n": 2880, "k": 512, "backward": True}),
        ("dense matmul", _dense_matmul, {"weight_format": "dense"}),
        ("transposed matmul", _dense_matmul, {"weight_format": "transposed"}),
        ("q4_0 matmul of int4", _w4a4, {}),
    ]
    for m in (64, 256)
} | {
    f"q4_k matmul{phase}, {m} rows": _workload(_matmul, m=m, weight_format="q4_k", **sizes)
    for phase, sizes in [("", {"n": 256, "k": 2048}), (" backward", {"n": 2048, "k": 256, "backward": True})]
    for m in (64, 128)
}
# A card's 20 or 48 WGPs have as many rows each, in a matrix of 5120 or 12288.
PLANAR_TOKEN = {
    f"{name} matmul, 1 token": _workload(_matmul, m=1, n=256, k=4096, weight_format=name)
    for name in planar.VARIED
} | {
    "q4_k and q6_k experts, 1 token": _workload(
        _experts, tokens=1, hidden=2048, inner=256, top_k=2, formats=("q4_k", "q6_k")
    ),
    "q4_k and q6_k fused qkv, 1 token": _workload(
        _project_qkv, m=1, k=2048, sizes=(512, 128, 128), formats=("q4_k", "q4_k", "q6_k")
    ),
    "q5_0 fused gate and up, 1 token": _workload(_project_gated, n=128, k=4096, weight_format="q5_0"),
}
ONE_TOKEN = {
    **{f"mxfp4 matmul, 1 token, {n} x {k}": _workload(_matmul, None, m=1, n=n, k=k) for n, k in MATRICES},
    "gpt-oss experts, 1 token": _workload(_experts, None, tokens=1, **GPT_OSS),
    "deepseek-v4 experts, 1 token": _workload(_experts, None, tokens=1, **DEEPSEEK_V4),
    "fused qkv, 1 token": _workload(_project_qkv, None, m=1, k=2880, sizes=(4096, 512, 512)),
    "fused gate and up, 1 token": _workload(_project_gated, None, n=3072, k=4096),
    "fused qwen3 experts, 1 token": _workload(
        _routed_experts, None, tokens=1, hidden=2048, inner=768, top_k=8
    ),
}
FEW_TOKENS = {
    f"experts, {tokens} tokens": _workload(_experts, None, tokens=tokens, **GPT_OSS | {"inner": 256})
    for tokens in range(2, 9)
} | {
    "fused qkv, 8 tokens": _workload(_project_qkv, m=8, k=2880, sizes=(256, 32, 32)),
    "fused experts, 8 tokens": _workload(_routed_experts, tokens=8, hidden=2048, inner=64, top_k=4),
    "fused dense residual, 1 token": _workload(_project_residual),
}
PACKED_TRAINING = {
    f"attention training, D 128, packed by {form}": _workload(_packed_training, form=form)
    for form in ("offsets", "doc_ids")
}
OTHERS = {
    **_DECODE,
    **_SMALL_HEADS,
    "attention backward, D 64, split rows": _workload(
        _attention, None, head_size=64, queries=1024, keys=32, backward=True
    ),
    **PACKED_TRAINING,
    "fused experts and a shared one, 1 token": _workload(_shared_expert, None),
    "attention prefill, D 512, causal": _workload(
        _attention, head_size=512, queries=96, keys=96, causal=True
    ),
    "append with rotary": _workload(_rotary_append),
    "attention decode, D 512, fused": _workload(_step_attention, None, head_size=512),
    "attention decode, D 512, FP8 cache": _workload(_fp8_cache, head_size=512, queries=1, keys=128),
    "attention decode, D 512, fused, FP8 cache": _workload(_step_attention, head_size=512, fp8=True),
    "mxfp4 matmul, 16 rows, odd width": _workload(_matmul, None, m=16, n=33, k=2880),
    "dense matmul, 1 token": _workload(_dense_matmul, m=1, weight_format="dense"),
    "experts backward": _workload(_experts, tokens=4, hidden=256, inner=256, top_k=2, backward=True),
    "experts' weight gradient": _workload(_weight_gradient),
    "routing and its backward": _workload(_route),
    "vocabulary loss and its backward": _workload(_loss),
    "vocabulary loss, capped and smoothed": _workload(_loss, softcap=30.0, label_smoothing=0.1),
    "fused post-norm": _workload(_post_norm),
    "norm and rotary": _workload(_norm_and_rotary),
    "the optimizer's checksums": _workload(_checksums),
    "FP8 attention": _workload(_fp8_attention),
    "f32 attention and its backward": _workload(_f32_attention, None),
    "f32 append": _workload(_f32_append),
    "top-k": _workload(_topk),
    "sampling, top-k and top-p": _workload(_sample, top_k=50, top_p=0.9),
    "sampling, top-p": _workload(_sample, top_p=0.9),
    "indexer, D 128": _workload(_indexer, head_size=128),
    "indexer, D 256": _workload(_indexer, head_size=256),
    "sparse attention": _workload(_sparse_attention),
    "delta rule, 1 token": _workload(_delta_rule, tokens=1),
    "delta rule, 256 tokens": _workload(_delta_rule, tokens=256),
    "delta net, 1 token": _workload(_delta_net, tokens=1),
    "delta net, 64 tokens": _workload(_delta_net, tokens=64),
    "hyper-connections": _workload(_hyper_connections),
    "mxfp4 conversions": _workload(_convert),
    "planar conversions": _workload(_convert_planar),
}
WORKLOADS = PREFILL | LARGE_HEADS | GEMMS | ONE_TOKEN | PLANAR_TOKEN | FEW_TOKENS | OTHERS


@cache
def count(name: str, arch: str, dtype: str) -> Counted:
    lanewise, workload = emulator.load(), WORKLOADS[name]
    with torch.random.fork_rng(devices=[]), emulator.card(arch, workload.processors):
        torch.manual_seed(0)
        with emulator.counting():  # So that a forward pass here is not taken for a test of its kernels.
            call = workload.prepare(lanewise, HALF_DTYPES[dtype])
        for tensor in call.by_address:
            emulator.allow(tensor)
        with emulator.counting() as launches:
            call.run()

    def needed(tensor, elements=0):
        return Weight(
            tensor.data_ptr(), *(round(size * call.active_share) for size in (tensor.nbytes, elements))
        )

    weights = {}
    for name, weight in call.weights.items():
        if isinstance(weight, torch.Tensor):
            weights[name] = needed(weight)
        else:
            weights[f"{name} codes"] = needed(weight.codes, weight.shape.numel())
            weights[f"{name} scales"] = needed(weight.scales)
    return Counted(launches, weights)
