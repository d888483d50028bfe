"""ALiBi, in every form of attention."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.attention import (
    assert_attends,
    attention,
    check_attention,
    packed_qkv,
    random_qkv,
    sequences,
)
from tests.support.attention_gradients import (
    assert_gradients,
    batched_gradients,
    check_gradients,
    run_backward,
)
from tests.support.bounds import assert_same
from tests.support.masks import additive, documents, random_keep

# batch, queries, keys, query heads, KV heads, head size.
SHAPES = {
    "decode": ((2, 1, 150, 6, 2, 64), {"causal": True}),
    "causal": ((1, 70, 70, 2, 1, 128), {"causal": True}),
    "keys_on_both_sides": ((2, 23, 100, 3, 1, 64), {}),
    "more_queries_than_keys": ((1, 90, 20, 1, 1, 256), {}),
    "window": ((1, 40, 200, 2, 2, 24), {"window_size": (37, 5)}),
}


def random_slopes(target, *shape):
    return target.randn(*shape, dtype=torch.float32, std=0.1).abs()


def test_the_reference_is_sdpa_with_the_paper_s_biases(cpu):
    q, k, v = random_qkv(cpu, torch.float64, 1, 5, 5, 8, 8, 8)
    slopes = 0.5 ** torch.arange(1, 9, dtype=torch.float64)
    biases = slopes[:, None, None] * torch.arange(5) + torch.full((5, 5), -torch.inf).triu(1)
    expected = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), biases).transpose(1, 2)
    out, _ = attention(q, k, v, torch.float32, causal=True, alibi_slopes=slopes)
    torch.testing.assert_close(out.value, expected)


@pytest.mark.parametrize(("shape", "options"), SHAPES.values(), ids=SHAPES)
def test_matches_float64(target, dtype, shape, options):
    qkv, slopes = random_qkv(target, dtype, *shape), random_slopes(target, shape[0], shape[3])
    check_attention(target, *qkv, alibi_slopes=slopes, **options)
    check_gradients(target, *qkv, alibi_slopes=slopes, **options)


def test_wide_heads(target):
    qkv = random_qkv(target, torch.bfloat16, 1, 20, 50, 2, 1, 512)
    check_attention(target, *qkv, alibi_slopes=random_slopes(target, 2))


def test_it_comes_after_the_softcap_and_adds_to_a_mask(target):
    qkv = random_qkv(target, torch.float16, 2, 37, 37, 4, 2, 40)
    options = {
        "alibi_slopes": target.tensor([0.5, 0.0, -0.1, 0.25], torch.bfloat16),
        "attn_mask": additive(random_keep(target, 2, 1, 37, 37), torch.float32),
        "doc_ids": documents(target, [(0, 30), (1, 7)], [(1, 5), (0, 9), (1, 23)]),
        "s_aux": target.randn(4, dtype=torch.float32),
        "softcap": 1.5,
    }
    check_attention(target, *qkv, **options)
    check_gradients(target, *qkv, **options)


def test_each_packed_sequence_has_its_own_slopes_and_positions(target):
    offsets = [2, 30, 30, 35, 76], [1, 41, 50, 52, 122]
    q, k, v = packed_qkv(target, torch.float16, 80, 125)
    slopes, grad = random_slopes(target, 4, 4), target.randn(*q.shape, dtype=q.dtype)
    function, packing = target.lanewise.flash_attn_varlen_func, (*map(target.tensor, offsets), 41, 70)
    out, lse = function(q, k, v, *packing, alibi_slopes=slopes, return_lse=True)
    gradients = run_backward(function, q, k, v, grad, *packing, alibi_slopes=slopes)
    for i in (0, 2, 3):
        rows, keys = sequences(80, 125, *offsets)[i]
        qkv = q[None, rows], k[None, keys], v[None, keys]
        assert_attends(target, (out[None, rows], lse[None, :, rows]), *qkv, alibi_slopes=slopes[i])
        assert_gradients(
            [gradient[None, part] for gradient, part in zip(gradients, (rows, keys, keys), strict=True)],
            batched_gradients(target, *qkv, grad[None, rows], alibi_slopes=slopes[i]),
        )


@pytest.mark.parametrize(("queries", "splits"), [(1, 3), (20, 0)])
def test_a_cache_s_queries_sit_at_each_sequence_s_end(target, queries, splits):
    q, k, v = random_qkv(target, torch.bfloat16, 2, queries, 256, 4, 2, 64)
    lengths, slopes, table = [200, 31], random_slopes(target, 2, 4), target.tensor([[0, 1], [2, 3]])
    out, lse = target.lanewise.flash_attn_with_kvcache(
        q,
        *(cache.view(4, 128, 2, 64) for cache in (k, v)),
        cache_seqlens=target.tensor(lengths),
        block_table=table,
        alibi_slopes=slopes,
        num_splits=splits,
        return_lse=True,
    )
    for i, length in enumerate(lengths):
        qkv = q[None, i], k[None, i, :length], v[None, i, :length]
        assert_attends(target, (out[None, i], lse[None, i]), *qkv, alibi_slopes=slopes[i])


def test_slopes_may_have_any_strides(native):
    qkv, slopes = random_qkv(native, torch.float16, 2, 9, 9, 4, 2, 8), random_slopes(native, 4, 2).T
    outs = [
        native.lanewise.flash_attn_func(*qkv, alibi_slopes=each) for each in (slopes, slopes.contiguous())
    ]
    assert_same(*outs)


@pytest.mark.parametrize(
    ("slopes", "message"),
    [
        (torch.ones(2), r"\[query_heads\] or \[batch, query_heads\]"),
        (torch.ones(1, 4), r"\[query_heads\] or \[batch, query_heads\]"),
        (torch.ones(4, dtype=torch.int32), "must be bfloat16, float16 or float32"),
    ],
)
def test_bad_slopes_are_refused(cpu, slopes, message):
    with pytest.raises(RuntimeError, match=f"alibi_slopes.*{message}"):
        cpu.lanewise.flash_attn_func(*random_qkv(cpu, torch.float32, 2, 3, 3, 4, 2, 8), alibi_slopes=slopes)


def test_a_gradient_for_the_slopes_is_refused(cpu):
    qkv, slopes = random_qkv(cpu, torch.float32, 1, 3, 3, 4, 2, 8), torch.ones(4, requires_grad=True)
    with pytest.raises(RuntimeError, match="alibi_slopes requires a gradient"):
        cpu.lanewise.flash_attn_func(*qkv, alibi_slopes=slopes).sum().backward()
