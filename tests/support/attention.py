"""Attention in float64, straight from its definition."""

import itertools
import math

import torch

from .bounds import F32_ULP, FUNCTION_ERROR, Estimate, assert_within, product, rounding_error, sum_error


def random_qkv(target, dtype, batch, queries, keys, query_heads, kv_heads, head_size):
    q = target.randn(batch, queries, query_heads, head_size, dtype=dtype)
    k, v = (target.randn(batch, keys, kv_heads, head_size, dtype=dtype) for _ in range(2))
    return q, k, v


def visible(queries, keys, causal=False, window_size=(-1, -1), device="cpu"):
    behind = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    left, right = window_size[0], 0 if causal else window_size[1]
    return ((behind <= left) | (left < 0)) & ((-behind <= right) | (right < 0))


def attention(q, k, v, probability_dtype, softmax_scale=None, softcap=0.0, s_aux=None, **mask):
    """Estimates of out [B, Sq, Hq, D] and lse [B, Hq, Sq]."""
    batch, queries, heads, head_size = q.shape
    keys = k.shape[1]
    q = q.double().transpose(1, 2)
    k, v = (
        tensor.double().transpose(1, 2).repeat_interleave(heads // k.shape[2], dim=1) for tensor in (k, v)
    )
    scores, errors = product(q * (head_size**-0.5 if softmax_scale is None else softmax_scale), k.mT)
    if softcap:
        scores, errors = softcap * torch.tanh(scores / softcap), errors + softcap * FUNCTION_ERROR
    keep = visible(queries, keys, **mask, device=q.device)
    sinks = q.new_full([heads], -math.inf) if s_aux is None else s_aux.double()
    scores = torch.cat(
        [scores.masked_fill(~keep, -math.inf), sinks[:, None, None].expand(batch, -1, queries, 1)], -1
    )

    lse = scores.logsumexp(-1, keepdim=True)
    finite_lse = lse.nan_to_num(neginf=0.0)
    p = (scores[..., :keys] - finite_lse).exp()
    exponent_error = FUNCTION_ERROR + 4 * F32_ULP * finite_lse.abs()
    lse_slack = (p * errors).sum(-1, keepdim=True) + exponent_error + sum_error(keys)
    # Probabilities are rounded while the largest in their row is 1.
    largest = (scores.amax(-1, keepdim=True) - finite_lse).exp().clamp(min=1e-300)
    p_errors = p * (errors + exponent_error) + keep * largest * rounding_error(p / largest, probability_dtype)
    out, slack = product(p, v, p_errors)
    slack = slack + out.abs() * lse_slack
    return Estimate(out.transpose(1, 2), slack.transpose(1, 2)), Estimate(lse[..., 0], lse_slack[..., 0])


def check_attention(target, q, k, v, **options):
    out, lse = target.lanewise.flash_attn_func(q, k, v, return_lse=True, **options)
    assert (out.dtype, lse.dtype) == (q.dtype, torch.float32)
    # Long inputs go a KV head at a time, which bounds the reference's memory.
    batch, queries, query_heads, head_size = q.shape
    step = 1 if batch * query_heads * k.shape[1] * max(queries, head_size) > 1 << 24 else k.shape[2]
    group = query_heads // k.shape[2]
    for first in range(0, k.shape[2], step):
        kv, heads = slice(first, first + step), slice(first * group, (first + step) * group)
        own = {**options, "s_aux": options["s_aux"][heads]} if "s_aux" in options else options
        expected = attention(
            q[:, :, heads], k[:, :, kv], v[:, :, kv], target.between_products(q.dtype), **own
        )
        assert_within(out[:, :, heads], expected[0])
        assert_within(lse[:, heads], expected[1])
    return out, lse


def check_varlen(target, q, k, v, query_offsets, key_offsets, hints=None, **options):
    """The offsets are lists that rise. Queries outside them are checked as a sequence with no keys."""
    spans = [list(itertools.pairwise(offsets)) for offsets in (query_offsets, key_offsets)]
    hints = hints or [max((end - start for start, end in side), default=0) for side in spans]
    out, lse = target.lanewise.flash_attn_varlen_func(
        q, k, v, target.tensor(query_offsets), target.tensor(key_offsets), *hints, return_lse=True, **options
    )
    outside = [((0, query_offsets[0]), (0, 0)), ((query_offsets[-1], len(q)), (0, 0))]
    for query_span, key_span in [*zip(*spans, strict=True), *outside]:
        rows, keys = slice(*query_span), slice(*key_span)
        expected = attention(
            q[None, rows], k[None, keys], v[None, keys], target.between_products(q.dtype), **options
        )
        assert_within(out[None, rows], expected[0])
        assert_within(lse[None, :, rows], expected[1])
    return out, lse
