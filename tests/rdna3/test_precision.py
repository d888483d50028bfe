"""What a card's arithmetic does to the ops: how far long sums drift, and what must stay exact."""

import math

import pytest
import torch

from tests.rdna3.chips import FULL
from tests.support.attention import attention, random_qkv
from tests.support.attention_gradients import run_backward
from tests.support.bounds import Estimate, assert_same, assert_within, rdna3_error, sum_error
from tests.support.matmul import check_mxfp4, check_mxfp4_gradient
from tests.support.targets import HALF_DTYPES, Target
from tests.support.weights import random_mxfp4, values_of

pytestmark = pytest.mark.emulated
each_dtype = pytest.mark.parametrize("dtype", HALF_DTYPES.values(), ids=HALF_DTYPES)
each_kernel = pytest.mark.parametrize("m", [1, 9], ids=["dot2", "wmma"])


@pytest.fixture
def card():
    """With one processor, no sum is split to fill the card."""
    torch.manual_seed(0)
    target = Target(FULL, card=FULL, processors=1)
    with target.active(poison=True):
        yield target


@each_dtype
@pytest.mark.parametrize("first_block", [0, 12], ids=["even", "large from the start"])
def test_a_long_sum_of_one_sign_drifts_within_its_bound(card, dtype, first_block):
    """The bias cancels the sum, so that the output's own rounding does not hide the drift."""
    k = 32768
    x, (blocks, scales) = card.randn(1, k, dtype=dtype).abs(), random_mxfp4(card, 8, k)
    blocks &= 0x77
    scales[:, 0] += first_block
    exact = (x.double() @ values_of((blocks, scales)).T).repeat(1, 33)
    weight, bias = (blocks.repeat(33, 1, 1), scales.repeat(33, 1)), -exact[0].float()  # Two tiles wide.
    gemm, gemv = (card.lanewise.mxfp4_matmul(x.expand(m, k), weight, bias)[:1] for m in (9, 1))
    usual = Estimate(exact + bias, sum_error(k) * exact)
    print(f"drift: {(gemm / exact).min():.2g} of the sum, {(gemm / usual.slack).min():.2g} of sum_error")
    assert_within(gemv, usual)
    assert_within(gemm, Estimate(usual.value, usual.slack + rdna3_error(exact, k)))
    if first_block and dtype == torch.float16:  # bf16 products have fewer bits to lose.
        assert (gemm < -usual.slack).any()


@each_dtype
def test_attention_over_many_values_of_one_sign(card, dtype):
    keys = 32768
    q, k, v = random_qkv(card, dtype, 1, 2, keys, 1, 1, 64)
    q, v = q / 8, v.abs()
    value, slack = attention(q, k, v, dtype)[0]
    out = card.lanewise.flash_attn_func(q.repeat(1, 65, 1, 1), k, v)
    assert_within(out[:, :2], Estimate(value, slack + rdna3_error(value, keys)))


@each_kernel
def test_subnormal_f16_activations_count(card, m):
    x, (blocks, scales) = card.randn(m, 1024, dtype=torch.float16, std=2.0**-23), random_mxfp4(card, 32, 1024)
    check_mxfp4(card, x, (blocks, scales + 10))
    check_mxfp4_gradient(card, x[:, :32], (blocks, scales + 10))


@each_kernel
@each_dtype
def test_one_hot_rows_read_the_weights_exactly(card, dtype, m):
    """Among them are zeros of both signs, each of which may take a unit from the sum."""
    weight = random_mxfp4(card, 256, 64)
    x = torch.eye(m + 1, 64, dtype=dtype)
    x[0] = 0
    assert_same(card.lanewise.mxfp4_matmul(x, weight), (x.double() @ values_of(weight).T).to(dtype))


@each_dtype
def test_masks_give_exact_zeros_and_one_key_gives_its_value(card, dtype):
    q, k, v = random_qkv(card, dtype, 1, 40, 80, 2, 2, 64)
    mask = torch.eye(40, 80, dtype=torch.bool)
    mask[::3] = False
    out = card.lanewise.flash_attn_func(q, k, v, attn_mask=mask)
    assert_same(out, v[:, :40] * mask.any(1)[:, None, None])
    grad_q, grad_k, grad_v = run_backward(card.lanewise.flash_attn_func, q, k, v, out + 1, attn_mask=mask)
    assert not grad_q[:, ::3].any()
    assert not grad_k[:, ~mask.any(0)].any() and not grad_v[:, ~mask.any(0)].any()


@each_dtype
def test_hidden_values_of_any_size_change_no_bit(card, dtype):
    """Their signs can: a zero probability times a value is a zero of that sign."""
    q, k, v = random_qkv(card, dtype, 1, 256, 256, 2, 2, 64)
    mask = torch.rand(2, 256).repeat(128, 1) < 0.5  # Even rows share one mask, and odd rows another.
    huge = torch.where(mask[0, :, None, None], v, v.new_tensor(torch.finfo(dtype).max).copysign(v))
    outs = [card.lanewise.flash_attn_func(q, k, values, attn_mask=mask)[:, ::2] for values in (v, huge)]
    assert_same(*outs)


@each_kernel
@each_dtype
def test_an_infinite_activation_keeps_its_sign(card, dtype, m):
    x, weight = card.randn(m, 64, dtype=dtype), random_mxfp4(card, 64, 64)
    x[0, 5] = -math.inf
    out = card.lanewise.mxfp4_matmul(x, weight)
    assert_same(out[0], (-math.inf * values_of(weight)[:, 5]).to(dtype))
    assert out[1:].isfinite().all()
