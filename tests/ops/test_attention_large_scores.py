"""Scores so large that f32 rounds them by whole units. Equal keys tie, so the right result is certain."""

import pytest
import torch

from tests.support.attention_gradients import RELATIVE_L2_BOUND, run_backward
from tests.support.eight_bit import decoded, quantized

KINDS, SCALE = 7, 0.3
SIZES = [
    (torch.float16, 48.0),
    (torch.float16, 768.0),
    (torch.float16, 12288.0),
    (torch.bfloat16, 3 * 2.0**40),
]
each_size = pytest.mark.parametrize(("dtype", "size"), SIZES, ids=["1e4", "1e7", "1e9", "1e26"])


def tied(target, dtype, size, queries, keys, head_size=32):
    """A query picks the keys of its kind. The first head's scores are negative. Every fifth query is 0."""
    signs = 1.0 - 2 * (torch.arange(1, KINDS + 1)[:, None] >> torch.arange(head_size) % 3 & 1)
    q, k = (signs[torch.arange(count) % KINDS][None, :, None] * size for count in (queries, keys))
    q = q.repeat(1, 1, 2, 1)
    q[..., head_size // 4 :], k[..., head_size // 4 :] = -size, size
    q[:, :, 1, head_size // 4 :] = size
    q[:, 4::5] = 0
    return q.to(target.device, dtype), k.to(target.device, dtype), target.randn(*k.shape, dtype=dtype)


def exact(q, k, v, causal=False):
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    scores = q @ k.mT * SCALE
    if causal:
        later = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(k.shape[2] - q.shape[2] + 1)
        scores = scores.masked_fill(later, -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2)


def assert_rows_close(actual, expected, share=RELATIVE_L2_BOUND):
    errors, sizes = (actual - expected).norm(dim=-1), expected.norm(dim=-1)
    assert (errors <= share * sizes.clamp(min=sizes.mean())).all()


@each_size
@pytest.mark.parametrize("call", ["dense", "packed", "masked"])
def test_both_passes(target, dtype, size, call):
    q, k, v = tied(target, dtype, size, 40, 150)
    grad = target.randn(*q.shape, dtype=dtype) / 16
    options = {"softmax_scale": SCALE}
    if call == "masked":
        options["attn_mask"] = torch.zeros(40, 150, device=target.device)

    def attend(q, k, v):
        if call != "packed":
            return target.lanewise.flash_attn_func(q, k, v, **options)
        offsets = target.tensor([0, 40]), target.tensor([0, 150])
        return target.lanewise.flash_attn_varlen_func(q[0], k[0], v[0], *offsets, 40, 150, **options)[None]

    assert_rows_close(attend(q, k, v), exact(q, k, v))
    grad_q, *actual = run_backward(attend, q, k, v, grad)
    _, *expected = run_backward(exact, *(x.double() for x in (q, k, v, grad)))
    assert grad_q.isfinite().all()  # Tied keys cancel in it.
    for ours, theirs in zip(actual, expected, strict=True):
        assert_rows_close(ours, theirs)


@each_size
@pytest.mark.parametrize("splits", [1, 3])
def test_decode(target, dtype, size, splits):
    q, k, v = tied(target, dtype, size, 6, 400)
    out = target.lanewise.flash_attn_with_kvcache(
        q, k, v, softmax_scale=SCALE, causal=True, num_splits=splits
    )
    assert_rows_close(out, exact(q, k, v, causal=True))


@each_size
def test_heads_of_128(target, dtype, size):
    q, k, v = tied(target, dtype, size, 40, 150, head_size=128)
    assert_rows_close(target.lanewise.flash_attn_func(q, k, v, softmax_scale=SCALE), exact(q, k, v))


@each_size
@pytest.mark.parametrize("queries", [1, 20])
def test_sparse(target, dtype, size, queries):
    q, k, _ = tied(target, dtype, size, queries, 150, head_size=512)
    indices = torch.arange(150, dtype=torch.int32, device=target.device).expand(1, queries, 150)
    out = target.lanewise.sparse_attention(q, k[:, :, 0], indices, softmax_scale=SCALE)
    assert_rows_close(out, exact(q, k, k))


@each_size
def test_fp8(target, dtype, size):
    codes, scales = quantized(tied(target, dtype, size, 40, 300))
    out = target.lanewise.fp8_attention(*codes, *scales, softmax_scale=SCALE)
    assert_rows_close(out, exact(*decoded(codes, scales)), 0.03)


@pytest.mark.parametrize("fp8_v", [False, True])
def test_int8_keys_that_span_more_than_f16(target, fp8_v):
    q, k, v = (target.randn(1, count, 1, 16, dtype=torch.float16) for count in (8, 64, 64))
    k[..., 0] = -65504
    k[:, 37, :, 0] = 65504
    q[..., 0] = 8
    out = target.lanewise.int8_attention(q, k, v, softmax_scale=SCALE, fp8_v=fp8_v)
    assert_rows_close(
        out, exact(q, k, v), 0.07 if fp8_v else RELATIVE_L2_BOUND
    )  # e4m3 rounds by a sixteenth.


def test_large_rows_leave_the_bits_of_other_rows(target):
    q, k, v = (target.randn(1, count, 1, 32) for count in (40, 150, 150))
    grad, beside = target.randn(*q.shape), q.clone()
    beside[:, ::2] *= 1e9
    attend = target.lanewise.flash_attn_func
    assert torch.equal(attend(q, k, v)[:, 1::2], attend(beside, k, v)[:, 1::2])
    assert torch.equal(*(run_backward(attend, x, k, v, grad)[0][:, 1::2] for x in (q, beside)))
