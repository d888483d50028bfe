"""Attention follows float64 at any shape, layout and mix of options."""

import math

import torch

from tests.support.attention import (
    assert_attends,
    attention,
    check_attention,
    check_varlen,
    kept,
    packed_qkv,
    random_qkv,
)
from tests.support.attention_gradients import batched_gradients, packed_gradients, run_backward
from tests.support.bounds import assert_within
from tests.support.cache import Cache
from tests.support.eight_bit import assert_rows_near, check_fp8, quantized, rounded_inputs
from tests.support.fp8_cache import Fp8Cache
from tests.support.masks import additive, random_keep

from .case import for_any_case

HUGE = [2**31 - 1, 2**32 + 1, 2**63 - 1]


def heads(case, largest_size=256):
    """Query heads, KV heads and the head size."""
    kv_heads = case.size(2)
    return kv_heads * case.size(7), kv_heads, 8 * case.size(largest_size // 8)


def packed_inputs(case, largest_size=256):
    queries, keys = case.size(150), case.size(400)
    *counts, head_size = heads(case, largest_size)
    return packed_qkv(case, case.dtype, queries, keys, head_size, counts)


def softmax_options(case, query_heads):
    options = {
        "causal": case.flag(),
        "window_size": [case.pick([-1, case.size(300) - 1, case.pick(HUGE)]) for _ in range(2)],
        "softcap": case.pick([0.0, 0.0, 2.0]),
        "softmax_scale": case.pick([None, 0.05, -0.1]),
    }
    if case.pick([False, False, True]):
        options["alibi_slopes"] = case.floats(query_heads, std=0.05)
    return options | ({"s_aux": case.floats(query_heads, std=2.0)} if case.flag() else {})


def assert_each_within(actual, expected):
    """Element by element alone: with a few keys a gradient cancels, and its norm bounds nothing."""
    for gradient, estimate in zip(actual, expected, strict=False):
        assert_within(gradient, estimate)


def hide_unseen_keys(q, k, v, options):
    """Gives k and v with NaN wherever no query may look."""
    masks = {
        name: options[name] for name in ("attn_mask", "doc_ids", "causal", "window_size") if name in options
    }
    seen = kept(q, k, **masks).any(2).unflatten(1, (k.shape[2], -1)).any(2).mT[..., None]
    return k.where(seen, math.nan), v.where(seen, math.nan)


@for_any_case
def test_forward(case):
    q, k, v = random_qkv(case, case.dtype, case.size(2), case.size(150), case.size(900), *heads(case, 512))
    check_attention(case, q, k, v, **softmax_options(case, q.shape[2]))


@for_any_case
def test_masks_and_gradients(case):
    queries = case.size(130)
    keys = case.pick([queries, case.size(200)])
    q, k, v = random_qkv(case, case.dtype, case.size(2), queries, keys, *heads(case))
    options = softmax_options(case, q.shape[2])
    if case.flag():
        keep = random_keep(case, *(case.pick([1, extent]) for extent in (len(q), q.shape[2], queries)), keys)
        options["attn_mask"] = case.pick([keep, additive(keep, case.dtype), additive(keep, torch.float32)])
    if keys == queries and case.flag():
        ids = case.indices(3, len(q), keys)
        options["doc_ids"] = ids.sort().values if case.flag() else ids

    attend, poisoned = case.lanewise.flash_attn_func, hide_unseen_keys(q, k, v, options)
    assert_attends(case, attend(q, *poisoned, return_lse=True, **options), q, k, v, **options)
    grad = case.randn(*q.shape, dtype=case.dtype)
    actual = run_backward(attend, q, *poisoned, grad, **options)
    assert_each_within(actual, batched_gradients(case, q, k, v, grad, **options))


@for_any_case
def test_packed_sequences_and_their_gradients(case):
    q, k, v = packed_inputs(case)
    count, options = case.size(6), softmax_options(case, q.shape[1])
    wild = [case.indices(len(x) + 1, count + 1).sort().values for x in (q, k)]
    offsets = [each.clamp(0, len(x)).tolist() for each, x in zip(wild, (q, k), strict=True)]
    hints = [case.pick([case.size(500), 0, case.pick(HUGE)]) for _ in range(2)]
    check_varlen(case, q, k, v, *offsets, hints, **options)

    grad = case.randn(*q.shape, dtype=case.dtype)
    actual = run_backward(case.lanewise.flash_attn_varlen_func, q, k, v, grad, *wild, *hints, **options)
    assert_each_within(actual, packed_gradients(case, q, k, v, grad, *offsets, **options))


@for_any_case
def test_offsets_in_no_order_read_nothing_but_the_tensors(case):
    """What overlapping sequences share is unspecified, but it cannot come from the NaN around the inputs."""
    q, k, v = packed_inputs(case, 64)
    count = case.size(6)
    offsets = [case.indices(len(x) + 1, count + 1) for x in (q, k)]
    packing = *offsets, case.size(500), case.size(500)
    attend = case.lanewise.flash_attn_varlen_func
    assert attend(q, k, v, *packing, causal=case.flag()).abs().max() <= v.abs().max() * 1.01
    gradients = run_backward(attend, q, k, v, torch.ones_like(q), *packing)
    assert [x.shape for x in gradients] == [q.shape, k.shape, v.shape]


@for_any_case
def test_a_cache_with_any_lengths_and_pages(case):
    query_heads, kv_heads, head_size = heads(case, 512)
    page_size = case.pick([None, case.size(128)])
    capacity = (page_size or 1) * case.size(400 // (page_size or 1))
    lengths = case.indices(capacity + 1, case.size(3))
    takes_fp8 = case.dtype != torch.float32 or not case.runs_gpu_kernels
    cache = (Fp8Cache if case.flag() and takes_fp8 else Cache)(
        case, case.dtype, lengths.clamp(-1, capacity).tolist(), capacity, page_size, kv_heads, head_size
    )
    cache.lengths = lengths
    if page_size:
        wild = case.indices(cache.pages, *cache.table.shape)
        cache.table = wild.where((wild < 0) | (wild >= cache.pages), cache.table.to(wild.dtype))
    if case.flag():
        cache.pad_left(case.indices(capacity + 1, len(lengths)).tolist())
    cache.k, cache.v = map(case.written, cache.stored())
    q, *new = cache.tokens(case.size(40), query_heads // kv_heads)
    splits = {"num_splits": case.pick([0, 0, 1, 3, 1000, case.pick(HUGE)])}
    cache.check(q, *new * case.flag(), given=splits, **softmax_options(case, query_heads))


@for_any_case
def test_eight_bits(case):
    q, k, v = random_qkv(case, case.dtype, case.size(2), case.size(140), 1 + case.size(400), *heads(case))
    causal, fp8_v = case.flag(), case.flag()
    check_fp8(case, *quantized([q, k, v]), causal=causal)
    out = case.lanewise.int8_attention(q, k, v + 2, causal=causal, fp8_v=fp8_v)  # No row of means nears 0.
    expected = attention(*rounded_inputs(case, q, k, v + 2, fp8_v), q.dtype, causal=causal)[0]
    assert_rows_near(out, expected.value, 0.15 if fp8_v else 0.03)
