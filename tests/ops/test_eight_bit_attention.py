"""The error of eight-bit attention is its roundings, so each row is held to the size that those give it."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import layouts
from tests.support.attention import attention, random_qkv
from tests.support.bounds import assert_same
from tests.support.eight_bit import (
    E4M3,
    assert_rows_near,
    check_fp8,
    decoded,
    has_byte_products,
    quantized,
    rounded_inputs,
    tie_steps,
)

# Batch, queries, keys, query heads, KV heads, head size.
SHAPES = [
    *[(1, 1, 1, 1, 1, 8), (2, 37, 129, 7, 1, 128), (1, 127, 127, 2, 2, 72), (2, 70, 33, 4, 2, 64)],
    *[(1, 257, 257, 2, 1, 128), (1, 3, 2100, 8, 2, 120), (1, 20, 130, 2, 1, 256)],
]
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)
each_mask = pytest.mark.parametrize("causal", [False, True])


def cosine(a, b):
    return F.cosine_similarity(a.double().flatten(), b.double().flatten(), 0).item()


def sdpa(q, k, v, **options):
    heads_first = (tensor.float().transpose(1, 2) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, enable_gqa=True, **options).transpose(1, 2)


@each_shape
@each_mask
def test_fp8(target, shape, causal):
    check_fp8(target, *quantized(random_qkv(target, torch.bfloat16, *shape)), causal=causal)


@pytest.mark.parametrize("scale", [0.0, -0.1])
@pytest.mark.kernels_ci
def test_fp8_scales(target, scale):
    inputs = quantized(random_qkv(target, torch.bfloat16, 1, 40, 140, 2, 1, 32))
    check_fp8(target, *inputs, softmax_scale=scale, causal=True)


@pytest.mark.kernels_ci
def test_fp8_decodes_every_byte_as_torch_does(target):
    v = torch.arange(256, dtype=torch.uint8, device=target.device).view(E4M3).view(1, 1, 2, 128)
    zeros = torch.zeros_like(v)
    assert_same(target.lanewise.fp8_attention(zeros, zeros, v, 1.0, 1.0, 1.0), v.bfloat16())


@pytest.mark.parametrize("keys", [1024, 131072])
def test_fp8_keeps_a_long_tail_of_small_probabilities(target, keys):
    """One key has half of the weight, and each of the rest far less than e4m3 can hold beside it."""
    q, k = torch.zeros(1, 2, 1, 128), torch.zeros(1, keys, 1, 128)
    q[..., :2], k[..., 1], k[0, 0, 0, 0] = 1, 0.3 * torch.randn(keys, 1), math.log(keys)
    v = torch.rand(1, keys, 1, 128) + 0.5
    v[:, 0] = 0
    codes, scales = quantized([tensor.to(target.device) for tensor in (q, k, v)])
    out = target.lanewise.fp8_attention(*codes, *scales, softmax_scale=1.0)
    torch.testing.assert_close(out.float(), sdpa(*decoded(codes, scales), scale=1.0), rtol=0.01, atol=0)


def test_fp8_keeps_the_tail_without_splitting_it(gpu):
    q, k = (torch.zeros(1, tokens, 1, 128, device=gpu.device) for tokens in (40000, 131072))
    q[..., 0], k[0, 0, 0, 0] = 1, math.log(131072)
    codes, scales = quantized([q, k, torch.rand_like(k) + 0.5])
    expected = sdpa(*decoded([codes[0][:, :1], *codes[1:]], scales), scale=1.0)
    out = gpu.lanewise.fp8_attention(*codes, *scales, softmax_scale=1.0)
    torch.testing.assert_close(out.float(), expected.expand_as(out), rtol=0.01, atol=0)


def test_fp8_on_the_cross_workload(gpu):
    codes, scales = quantized(random_qkv(gpu, torch.bfloat16, 1, 786, 7984, 28, 4, 128))
    similarity = cosine(gpu.lanewise.fp8_attention(*codes, *scales), sdpa(*decoded(codes, scales)))
    print(f"{gpu.name}: cosine {similarity:.6f}")
    assert similarity >= 0.9995


@each_shape
@each_mask
@pytest.mark.parametrize("fp8_v", [False, True])
def test_int8(target, dtype, shape, causal, fp8_v):
    q, k, v = random_qkv(target, dtype, *shape)
    k += 4 * target.randn(*shape[4:], dtype=dtype)
    v *= target.randn(*shape[4:], dtype=dtype).exp()
    out = target.lanewise.int8_attention(q, k, v, causal=causal, fp8_v=fp8_v)
    assert out.dtype == dtype
    codes = rounded_inputs(target, q, k, v, fp8_v)
    exact, rounded = (attention(*qkv, dtype, causal=causal)[0] for qkv in ((q, k, v), codes))
    assert cosine(out, exact.value) >= 0.9985
    if fp8_v and has_byte_products(target, shape[-1]):  # It rounds each probability by up to a sixteenth.
        assert_rows_near(out, rounded.value, 0.15)
    else:
        ties = attention(*codes[:2], tie_steps(v), dtype, causal=causal)[0].value if fp8_v else 0.0
        assert_rows_near(out, rounded.value, 0.03, ties)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("fp8_v", [False, True])
def test_int8_rounds_as_documented(target, fp8_v):
    q, k, v = random_qkv(target, torch.float16, 1, 64, 200, 2, 1, 64)
    if fp8_v and has_byte_products(target, 64):
        q = torch.zeros_like(q)  # Equal probabilities, which e4m3 holds.
    out = target.lanewise.int8_attention(q, k, v, fp8_v=fp8_v)
    if target.is_rdna3:
        assert_same(out, target.lanewise.flash_attn_func(q, k, v))
    else:
        rounded = sdpa(*rounded_inputs(target, q, k, v, fp8_v))
        assert (out - rounded).norm() < 0.25 * (out - sdpa(q, k, v)).norm()


@pytest.mark.parametrize("head_size", [64, 256])
@pytest.mark.parametrize("scale", [1e-5, 5e-3, 6e-3, 1e3], ids=["soft", "sharp", "coarse", "huge"])
def test_int8_on_codes_that_need_no_rounding(target, dtype, head_size, scale):
    """Products rise from key to key up to the largest there is, and the keys' mean is 0."""
    q, k = (target.randint(-3, 4, 1, tokens, 1, head_size) for tokens in (40, 96))
    q[..., 0], k[..., 1] = 127, 127
    k[0, :, 0, 0] = torch.arange(96) // 5
    q[:, 0], k[:, -1] = 127, 127
    q, k = q.to(dtype), torch.cat([-k, k], 1).to(dtype)
    v = target.randn(*k.shape, dtype=dtype)
    out = target.lanewise.int8_attention(q, k, v, softmax_scale=scale, causal=True)
    assert_rows_near(out, attention(q, k, v, dtype, softmax_scale=scale, causal=True)[0].value, 0.015)


@pytest.mark.parametrize("scale", [0.0, -0.1])
def test_int8_scales_and_zeros(target, scale):
    q, k, v = random_qkv(target, torch.float16, 1, 140, 140, 4, 2, 32)
    q[:, 3] = k[:, :, 1] = v[..., 5] = 0
    for fp8_v in (False, True):
        out = target.lanewise.int8_attention(q, k, v, softmax_scale=scale, causal=True, fp8_v=fp8_v)
        assert cosine(out, attention(q, k, v, q.dtype, softmax_scale=scale, causal=True)[0].value) >= 0.9985


def test_int8_does_not_hide_a_nan(target):
    q, k, v = random_qkv(target, torch.bfloat16, 1, 5, 40, 3, 3, 16)
    q[0, 2, 0, 1] = k[0, 7, 1, 3] = v[0, 9, 2, 4] = math.nan
    for fp8_v in (False, True):
        assert_same(target.lanewise.int8_attention(q, k, v, fp8_v=fp8_v).isnan(), sdpa(q, k, v).isnan())


@pytest.mark.parametrize("fp8_v", [False, True])
def test_int8_on_a_long_prefill(gpu, fp8_v):
    q, k, v = random_qkv(gpu, torch.bfloat16, 1, 4099, 4099, 8, 2, 128)
    similarity = cosine(
        gpu.lanewise.int8_attention(q, k, v, causal=True, fp8_v=fp8_v), sdpa(q, k, v, is_causal=True)
    )
    print(f"{gpu.name}, fp8_v={fp8_v}: cosine {similarity:.6f}")
    assert similarity >= 0.9985


@pytest.mark.parametrize("layout", [*layouts.ALL, layouts.past_32_bits(1)])
def test_layouts(target, layout):
    qkv = random_qkv(target, torch.bfloat16, 2, 5, 40, 4, 2, 24)
    (codes, scales), lanewise = quantized(qkv), target.lanewise
    assert_same(lanewise.fp8_attention(*map(layout, codes), *scales), lanewise.fp8_attention(*codes, *scales))
    assert_same(
        lanewise.int8_attention(*map(layout, qkv), fp8_v=True), lanewise.int8_attention(*qkv, fp8_v=True)
    )


@pytest.mark.parametrize("shape", [(0, 2, 2, 1, 1, 8), (1, 0, 2, 1, 1, 8), (1, 2, 0, 1, 1, 8)], ids=str)
def test_empty_inputs(target, shape):
    qkv = random_qkv(target, torch.bfloat16, *shape)
    assert_same(target.lanewise.int8_attention(*qkv), torch.zeros_like(qkv[0]))
    assert_same(
        target.lanewise.fp8_attention(*(x.to(E4M3) for x in qkv), 1.0, 1.0, 1.0), torch.zeros_like(qkv[0])
    )
