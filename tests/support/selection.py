"""Top-k, the indexer and sparse attention, against their definitions."""

import itertools
import math

import torch

from .attention import attention
from .bounds import Estimate, assert_same, assert_within, product, sum_error


def check_topk(target, x, k):
    values, indices = target.lanewise.topk(x, k)
    # A stable ascending sort puts NaN last, and ties by index. Zeros and NaNs are given one sign for it.
    negated = 0.0 - x.double()
    expected = negated.where(x == x, math.nan).sort(stable=True).indices[..., :k]
    assert_same(indices, expected.int())
    assert_same(values, x.gather(-1, expected))
    assert_same(values.signbit() | values.isnan(), (x.signbit() | x.isnan()).gather(-1, expected))


def indexer_inputs(target, dtype, batch, queries, keys, heads, head_size):
    return (
        target.randn(batch, queries, heads, head_size, dtype=dtype),
        target.randn(batch, keys, head_size, dtype=dtype),
        target.randn(batch, queries, heads, dtype=torch.float32),
    )


def indexer_scores(q, k, weights, visible=None, scale=1.0):
    dots, slack = product(q.double(), k.double().mT[:, None])
    weights = scale * weights.double()[..., None]
    scores = (weights * dots.relu()).sum(2)
    slack = (weights.abs() * (slack + sum_error(q.shape[2]) * dots.relu())).sum(2)
    if visible is not None:
        scores = scores.masked_fill(
            torch.arange(k.shape[1], device=k.device) >= visible[..., None], -math.inf
        )
    return Estimate(scores, slack)


def check_indexer(target, *inputs, **options):
    scores = target.lanewise.indexer_scores(*inputs, **options)
    assert scores.dtype == torch.float32
    assert_within(scores, indexer_scores(*inputs, **options))


def sparse_inputs(target, dtype, batch, queries, heads, head_size, rows, listed):
    return (
        target.randn(batch, queries, heads, head_size, dtype=dtype),
        target.randn(batch, rows, head_size, dtype=dtype),
        target.randint(0, rows, batch, queries, listed),
    )


def check_sparse(target, q, kv, indices, **options):
    """Against dense attention of each query over its own rows.

    Every copy of a repeated row rounds alike, so it is one key with that many times the weight.
    """
    out = target.lanewise.sparse_attention(q, kv, indices, **options)
    assert out.dtype == q.dtype
    for b, s in itertools.product(*map(range, q.shape[:2])):
        listed, counts = indices[b, s].unique(return_counts=True)
        is_valid = (listed >= 0) & (listed < kv.shape[1])
        rows, bias = kv[b, listed[is_valid]][None, :, None], counts[is_valid].double().log()
        own = (q[b, s, None, None], rows, rows, target.between_products(q.dtype))
        expected = attention(*own, attn_mask=bias, **options)[0]
        assert_within(out[b, s], Estimate(*(part[0, 0] for part in expected)))
    return out
