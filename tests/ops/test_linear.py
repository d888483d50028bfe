"""Products with planar weights. test_mxfp4_matmul.py tries the rest of the same kernels at more edges."""

import math

import pytest
import torch

from tests.support import decoder, layouts, planar
from tests.support.bounds import assert_same
from tests.support.matmul import check_expert_matmul, check_linear
from tests.support.moe import GPT_OSS, Layer, random_ids
from tests.support.weights import each_part, random_mxfp4, random_weight

each_kind = pytest.mark.parametrize("name", planar.KINDS)
each_format = pytest.mark.parametrize("name", planar.VARIED)


def from_gguf(target, name, n, k):
    raw = planar.random_gguf(name, n, planar.whole_blocks(name, k)).to(target.device)
    return target.lanewise.from_gguf(raw, planar.ggml_type(name))


@pytest.mark.kernels_ci
@pytest.mark.parametrize("name", planar.GGUF)
@pytest.mark.parametrize("m", [2, 20])
def test_a_gguf_weight_is_rounded_at_most_once(target, dtype, name, m):
    weight = from_gguf(target, name, 21, 352)
    check_linear(
        target, target.randn(m, weight.shape[1], dtype=dtype), weight, target.randn(21), is_exact=False
    )


@pytest.mark.kernels_ci
@pytest.mark.parametrize("name", ["q8_0", "nvfp4"])
def test_a_weight_of_our_own_quantizer(target, dtype, name):
    weight = target.lanewise.quantize(target.randn(21, 352, dtype=dtype), name)
    assert_same(target.lanewise.dequantize(weight), planar.values_of(weight).bfloat16())
    check_linear(target, target.randn(2, 352, dtype=dtype), weight, is_exact=False)


@each_format
@pytest.mark.parametrize("m", [8, 32])
def test_one_hot_rows_give_the_weights(target, dtype, name, m):
    weight = planar.random_weight(target, name, 17, planar.whole_blocks(name, 288))
    columns = torch.randperm(weight.shape[1])[:m].to(target.device)
    x = torch.nn.functional.one_hot(columns, weight.shape[1]).to(dtype)
    expected = planar.values_of(weight).T[columns].to(dtype)
    assert_same(target.lanewise.linear(x, weight), expected)


@pytest.mark.few_processors
@each_kind
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 1, 32), (1, 83, 2336), (3, 130, 96), (8, 18, 4384), (9, 33, 1440), (70, 264, 160), (256, 9, 64)],
)
def test_matches_float64(target, dtype, name, m, n, k):
    k = planar.whole_blocks(name, k)
    weight = each_part(layouts.followed_by_poison, planar.random_weight(target, name, n, k))
    bias = target.randn(n, dtype=torch.float32) if n % 2 else None
    check_linear(target, layouts.embedded(target.randn(m, k, dtype=dtype)), weight, bias)


@pytest.mark.parametrize("name", ["int4_bf16_g32", "int4_f16_g64", "int4_f32_g128", "int4_bf16_g256"])
@pytest.mark.parametrize("m", [1, 9])
def test_groups_that_outlast_a_word_of_zero_points(target, name, m):
    check_linear(target, target.randn(m, 2400), planar.random_weight(target, name, 18, 2400))


@pytest.mark.few_processors
@pytest.mark.parametrize("bias", [None, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", [torch.clone, lambda x: x.transpose(0, 1)], ids=["plain", "transposed"])
def test_many_rows(target, bias, layout):
    """Enough for a slab, on a real GPU and on an emulated one with one processor."""
    processors = torch.cuda.get_device_properties().multi_processor_count if target.device == "cuda" else 1
    x, weight = target.randn(3, 101 * processors, 256), planar.random_weight(target, "q5_0", 232, 256)
    check_linear(target, layout(x), weight, bias and target.randn(232, dtype=bias))


@pytest.mark.parametrize(("n", "calls"), [(32, 0), (8192, 1)])
def test_only_a_large_product_calls_torch_s_gemm(gpu, n, calls):
    x, weight = gpu.randn(1024, 2048), planar.random_weight(gpu, "q4_k", n, 2048)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gpu.lanewise.linear(x, weight)
    assert sum(event.name == "aten::linear" for event in profile.events()) == calls
    check_linear(gpu, x, weight)


@pytest.mark.parametrize("name", ["q4_k", "q8_0", "nvfp4"])
@pytest.mark.parametrize("m", [1, 8, 64, 512])
def test_full_size(gpu, name, m):
    check_linear(gpu, gpu.randn(m, 4096), planar.random_weight(gpu, name, 9728, 4096), gpu.randn(9728))


@each_kind
@pytest.mark.parametrize("m", [3, 12])
def test_a_nan_stays_in_its_row(target, name, m):
    x = target.randn(m, 256)
    x[1, 77] = math.nan
    out = target.lanewise.linear(x, planar.random_weight(target, name, 16, 256))
    assert_same(out.isnan(), (torch.arange(m, device=target.device) == 1)[:, None].expand(m, 16))


@pytest.mark.parametrize("name", ["q5_0", "q6_k"])
@pytest.mark.parametrize("m", [2, 12])
@pytest.mark.parametrize("layout", [*layouts.ALL, layouts.past_32_bits(0)])
def test_any_layout_gives_the_same_bits(target, name, m, layout):
    x, weight = target.randn(m, 256), planar.random_weight(target, name, 33, 256)
    assert_same(target.lanewise.linear(layout(x), weight.map(layout)), target.lanewise.linear(x, weight))


def test_mxfp4_is_the_same_in_either_form(target):
    x, (blocks, scales) = target.randn(2, 64), random_mxfp4(target, 5, 64)
    for weight in ((blocks, scales), target.lanewise.QuantizedWeight(blocks.flatten(1), scales, "mxfp4")):
        assert_same(target.lanewise.linear(x, weight), target.lanewise.mxfp4_matmul(x, (blocks, scales)))


@pytest.mark.parametrize("name", ["q4_k", "mxfp4"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_large_product_takes_several_slabs(gpu, dtype, name, has_bias):
    n, k = 4360, 4352
    weight = gpu.lanewise.quantize(gpu.randn(n, k), name) if name == "mxfp4" else from_gguf(gpu, name, n, k)
    bias = gpu.randn(n, dtype=dtype) if has_bias else None
    check_linear(gpu, gpu.randn(2, 260, k, dtype=dtype) / 8, weight, bias, is_exact=name == "mxfp4")


@pytest.mark.parametrize(("m", "n", "k"), [(0, 5, 32), (3, 0, 32), (3, 5, 0)])
def test_empty_inputs(target, m, n, k):
    weight, bias = target.lanewise.quantize(target.randn(n, k), "nvfp4"), target.randn(n)
    assert_same(target.lanewise.linear(target.randn(m, k), weight, bias), bias.expand(m, n))


@each_kind
@pytest.mark.parametrize("tokens", [2, 50])
def test_expert_matmul(target, dtype, name, tokens):
    k = planar.whole_blocks(name, 96)
    weight = planar.random_weight(target, name, 3, 40, k)
    check_expert_matmul(
        target, target.randn(tokens, k, dtype=dtype), random_ids(target, tokens, 2, 3), weight, 40
    )


@pytest.mark.parametrize(
    ("gate_up", "down"),
    [("q4_k", "q6_k"), ("q5_k", "q5_1"), ("nvfp4", "mxfp4"), ("iq4_xs", "dense"), ("q3_k", "q8_0")],
)
@pytest.mark.parametrize(("tokens", "options"), [(1, GPT_OSS), (4, {}), (30, {}), (30, GPT_OSS)])
def test_experts_of_two_formats(target, dtype, gate_up, down, tokens, options):
    hidden, inner = planar.whole_blocks(gate_up, 64), planar.whole_blocks(down, 32)
    layer = Layer.random(target, dtype, "dense", tokens, 2, 3, hidden, inner, dtype, **options)
    layer.gate_up = random_weight(target, gate_up, dtype, 3, 2 * inner, hidden)
    layer.down = random_weight(target, down, dtype, 3, hidden, inner)
    layer.check(target)
    layer.check_backward(target)


@pytest.mark.few_processors
@pytest.mark.parametrize(
    "names",
    [
        ("q4_k", "q4_k", "q6_k"),
        ("q3_k", "iq4_xs", "q5_k"),
        ("q8_0", "nvfp4", "int4_bf16_g64"),
        ("q4_0", "mxfp4", "dense"),
    ],
    ids="-".join,
)
@pytest.mark.parametrize("rows", [1, 7])
def test_fused_qkv_of_three_formats(target, dtype, names, rows):
    decoder.check_qkv(target, decoder.qkv_arguments(target, dtype, names, rows, 512, (70, 19, 19), dtype))


@each_kind
def test_the_other_fused_ops(target, dtype, name):
    k = planar.whole_blocks(name, 288)
    decoder.check_gated(target, decoder.gated_arguments(target, dtype, name, 2, k, 27))
    decoder.check_residual(target, decoder.residual_arguments(target, dtype, name, 3, k, 35, dtype))


@pytest.mark.parametrize("name", ["q4_1", "nvfp4"])
def test_the_fused_expert_layer(target, dtype, name):
    decoder.check_experts(target, decoder.experts_arguments(target, dtype, name, 3, 2, 4, 96, 32))
