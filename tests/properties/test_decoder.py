"""A decode step's fused ops follow float64 at any shape and mix of options, in the layouts of our layers."""

import torch

from tests.support import decoder
from tests.support.weights import FORMATS

from .case import for_any_case


def width(case, weight_format, most):
    unit = 32 if weight_format == "mxfp4" else 8
    return unit * case.size(most // unit)


def bias_dtype(case):
    return case.pick([None, torch.float32, torch.bfloat16, torch.float16])


@for_any_case
def test_projections(case):
    target, weight_format = case.target, case.pick(["dense", "mxfp4"])
    common = target, case.dtype, weight_format, case.size(8), width(case, weight_format, 6000)
    sizes, bias, offset = [case.size(60) for _ in range(3)], bias_dtype(case), case.pick([0.0, 1.0])
    decoder.check_qkv(target, decoder.qkv_arguments(*common, sizes, bias, offset))
    decoder.check_qkvz(
        target, decoder.qkvz_arguments(*common, [*sizes, case.size(60)][: 1 + case.size(3)], offset)
    )
    activation = {"activation": case.pick(["swiglu", "gelu_tanh"])}
    decoder.check_gated(target, decoder.gated_arguments(*common, sizes[0], offset) | activation)
    decoder.check_residual(
        target,
        decoder.residual_arguments(*common, sizes[1], bias, case.pick([1.0, 0.22]), case.pick([None, 8])),
    )


@for_any_case
def test_post_norm(case):
    sizes = case.size(8), 8 * case.size(1024)
    arguments = decoder.post_norm_arguments(case.target, case.dtype, *sizes, bias_dtype(case), case.flag())
    decoder.check_post_norm(case.target, arguments)


@for_any_case
def test_routed_experts(case):
    weight_format, experts = case.pick(FORMATS), case.size(40)
    counts = case.size(8), case.size(min(experts, 6)), experts
    widths = 32 + width(case, weight_format, 256), width(case, weight_format, 64)
    arguments = decoder.experts_arguments(
        *(case.target, case.dtype, weight_format, *counts, *widths, bias_dtype(case), case.pick([0.0, 1.0])),
        renormalize=case.flag(),
        activation=case.pick(["swiglu", "gpt_oss", "gelu_tanh"]),
        limit=case.pick([None, 1.0]),
        interleaved=case.flag(),
        scale=case.pick([1.0, 0.22]),
    )
    if case.flag():
        arguments = decoder.with_shared_expert(case.target, arguments, "dense", width(case, "dense", 600))
    decoder.check_experts(case.target, arguments)


@for_any_case
def test_step_attention(case):
    batch, kv_heads, head_size = case.size(3), case.size(2), 8 * case.size(64)
    heads, length = (kv_heads * case.size(6), kv_heads), case.size(300) - 1
    rotated = 16 * case.size(max(head_size // 16, 1))
    angles = case.pick([1, batch]), case.pick([rotated, rotated // 2])
    arguments = decoder.attention_arguments(
        *(case.target, case.dtype, case.size(8), heads, head_size, length),
        paddings=[case.size(length + 1) - 1 for _ in range(batch)],
        first=case.size(length + 1) - 1,
        spare=case.pick([0, 70]),
        norm=case.flag(),
        angles=angles if rotated <= head_size and case.flag() else None,
        rotated=rotated,
        most_keys=case.size(600),
        softcap=case.pick([0.0, 3.0]),
        sinks=case.pick([None, case.floats(heads[0])]),
        window_left=case.pick([-1, case.size(200) - 1]),
    )
    decoder.check_attention(case.target, arguments)
