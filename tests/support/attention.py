"""Attention in float64, straight from its definition."""

import itertools
import math

import torch

from .bounds import F32_ULP, FUNCTION_ERROR, Estimate, assert_within, product, rounding_error, sum_error


def random_qkv(target, dtype, batch, queries, keys, query_heads, kv_heads, head_size):
    q = target.randn(batch, queries, query_heads, head_size, dtype=dtype)
    k, v = (target.randn(batch, keys, kv_heads, head_size, dtype=dtype) for _ in range(2))
    return q, k, v


def packed_qkv(target, dtype, queries, keys, head_size=64, heads=(4, 2)):
    return [tensor[0] for tensor in random_qkv(target, dtype, 1, queries, keys, *heads, head_size)]


def behind(queries, keys, device):
    """How far each key lies behind each query, when the last of both align."""
    return torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)


def visible(queries, keys, causal=False, window_size=(-1, -1), device="cpu"):
    distance = behind(queries, keys, device)
    left, right = window_size[0], 0 if causal else window_size[1]
    return ((distance <= left) | (left < 0)) & ((-distance <= right) | (right < 0))


def kept(q, k, attn_mask=None, doc_ids=None, **window):
    """Which keys each query sees: [B, Hq, Sq, Sk]."""
    keep = visible(q.shape[1], k.shape[1], **window, device=q.device)
    if doc_ids is not None:
        keep = keep & (doc_ids[:, None, :, None] == doc_ids[:, None, None, :])
    if attn_mask is not None:
        keep = keep & (attn_mask if attn_mask.dtype == torch.bool else attn_mask != -math.inf)
    return keep.expand(q.shape[0], q.shape[2], q.shape[1], k.shape[1])


class Softmax:
    """One attention's probabilities, with their errors. Its tensors are [B, Hq, tokens, ...].

    `dropout` multiplies each probability, by 0 or 1 / (1 - p).
    """

    def __init__(
        self,
        q,
        k,
        v,
        probability_dtype,
        softmax_scale=None,
        softcap=0.0,
        s_aux=None,
        alibi_slopes=None,
        dropout=1.0,
        **mask,
    ):
        batch, queries, heads, head_size = q.shape
        keys, keep, bias = k.shape[1], kept(q, k, **mask), mask.get("attn_mask")
        self.keep, self.scale = keep, head_size**-0.5 if softmax_scale is None else softmax_scale
        self.dropout = dropout
        self.q = q.double().transpose(1, 2)
        self.k, self.v = (
            x.double().transpose(1, 2).repeat_interleave(heads // k.shape[2], 1) for x in (k, v)
        )
        scores, errors = product(self.q * self.scale, self.k.mT)
        self.slope = Estimate(1.0)  # Of the softcap.
        if softcap:
            tanh, errors = torch.tanh(scores / softcap), errors + softcap * FUNCTION_ERROR
            scores, self.slope = softcap * tanh, Estimate(1 - tanh.square(), 2 * errors / softcap)
        if alibi_slopes is not None:
            penalty = alibi_slopes.double()[..., None, None] * behind(queries, keys, q.device).abs()
            scores, errors = scores - penalty, errors + 4 * F32_ULP * penalty.abs()
        if bias is not None and bias.is_floating_point():
            bias = bias.double().nan_to_num(neginf=0.0)
            scores, errors = scores + bias, errors + 4 * F32_ULP * bias.abs().clamp(max=1e5)
        sinks = self.q.new_full([heads], -math.inf) if s_aux is None else s_aux.double()
        scores = torch.cat(
            [scores.masked_fill(~keep, -math.inf), sinks[:, None, None].expand(batch, -1, queries, 1)], -1
        )

        lse = scores.logsumexp(-1, keepdim=True)
        finite_lse = lse.nan_to_num(neginf=0.0)
        p, self.p_sink = (scores - finite_lse).exp().split([keys, 1], -1)
        exponent_error = FUNCTION_ERROR + 4 * F32_ULP * finite_lse.abs()
        self.lse = Estimate(lse, (p * errors).sum(-1, keepdim=True) + exponent_error + sum_error(keys))
        self.p = Estimate(p, p * (errors + exponent_error))
        # Probabilities are rounded while the largest in their row is 1.
        largest = (scores.amax(-1, keepdim=True) - finite_lse).exp().clamp(min=1e-300)
        rounding = keep * largest * rounding_error(p / largest, probability_dtype)
        out, slack = product(p * dropout, self.v, (self.p.slack + rounding) * dropout)
        self.out = Estimate(out, slack + out.abs() * self.lse.slack)


def attention(q, k, v, probability_dtype, **options):
    """Estimates of out [B, Sq, Hq, D] and lse [B, Hq, Sq]."""
    softmax = Softmax(q, k, v, probability_dtype, **options)
    return (
        Estimate(*(part.transpose(1, 2) for part in softmax.out)),
        Estimate(*(part[..., 0] for part in softmax.lse)),
    )


def head_groups(q, k, options):
    """Slices of the query and KV heads, with their options. Long inputs go a KV head at a time, to fit."""
    batch, queries, query_heads, head_size = q.shape
    step = 1 if batch * query_heads * k.shape[1] * max(queries, head_size) > 1 << 24 else k.shape[2]
    group = query_heads // k.shape[2]
    for first in range(0, k.shape[2], step):
        heads, own = slice(first * group, (first + step) * group), dict(options)
        for name in options.keys() & {"s_aux", "alibi_slopes"}:
            own[name] = options[name][..., heads]
        for name in options.keys() & {"attn_mask", "dropout"}:
            own[name] = options[name].expand(batch, query_heads, queries, k.shape[1])[:, heads]
        yield heads, slice(first, first + step), own


def assert_attends(target, results, q, k, v, **options):
    out, lse = results
    assert (out.dtype, lse.dtype) == (q.dtype, torch.float32)
    for heads, kv, own in head_groups(q, k, options):
        expected = attention(
            q[:, :, heads], k[:, :, kv], v[:, :, kv], target.between_products(q.dtype), **own
        )
        assert_within(out[:, :, heads], expected[0])
        assert_within(lse[:, heads], expected[1])


def check_attention(target, q, k, v, **options):
    results = target.lanewise.flash_attn_func(q, k, v, return_lse=True, **options)
    assert_attends(target, results, q, k, v, **options)
    return results


def sequences(queries, keys, query_offsets, key_offsets):
    """Slices of the queries and keys of each sequence. Padding comes as sequences that lack one side."""
    spans = [itertools.pairwise(offsets) for offsets in (query_offsets, key_offsets)]
    padding = [(span, (0, 0)) for span in ((0, query_offsets[0]), (query_offsets[-1], queries))]
    padding += [((0, 0), span) for span in ((0, key_offsets[0]), (key_offsets[-1], keys))]
    return [(slice(*rows), slice(*seen)) for rows, seen in [*zip(*spans, strict=True), *padding]]


def longest(offsets):
    return max((end - start for start, end in itertools.pairwise(offsets)), default=0)


def check_varlen(target, q, k, v, query_offsets, key_offsets, hints=None, **options):
    """The offsets are lists that rise."""
    hints = hints or (longest(query_offsets), longest(key_offsets))
    out, lse = target.lanewise.flash_attn_varlen_func(
        q, k, v, target.tensor(query_offsets), target.tensor(key_offsets), *hints, return_lse=True, **options
    )
    for rows, keys in sequences(len(q), len(k), query_offsets, key_offsets):
        results = out[None, rows], lse[None, :, rows]
        assert_attends(target, results, q[None, rows], k[None, keys], v[None, keys], **options)
    return out, lse
