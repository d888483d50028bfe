"""flash_attn_with_kvcache: a sequence's row and first key in the cache, and the rotation of new tokens."""

import pytest
import torch

from tests.support import layouts
from tests.support.bounds import assert_same
from tests.support.cache import Cache, angles, rotated

each_storage = pytest.mark.parametrize("page_size", [None, 16], ids=["dense", "paged"])
few_and_many = pytest.mark.parametrize("queries", [1, 20], ids=["few_rows", "many_rows"])


@each_storage
@few_and_many
@pytest.mark.parametrize("head_size", [64, 512])
def test_left_padding_is_never_read(target, head_size, queries, page_size):
    cache = Cache(target, torch.bfloat16, [200, 37, 9, 5], 224, page_size, 1, head_size)
    cache.pad_left([3, 37, 2**40, -(2**40)])
    cache.check(*cache.tokens(queries), causal=True)


@pytest.mark.parametrize("splits", [1, 3])
def test_left_padding_with_one_length_for_all(target, splits):
    cache = Cache(target, torch.float16, [300, 300], 300, None, 1, 8)
    cache.pad_left([0, 131])
    for length in (300, None):
        cache.check(cache.tokens(2)[0], given={"cache_seqlens": length, "num_splits": splits})


def test_left_padding_changes_nothing_in_alibi(target):
    cache = Cache(target, torch.bfloat16, [40], 40, None, 1, 8)
    q, slopes = cache.tokens(3)[0], target.randn(2, dtype=torch.float32).abs()
    expected = target.lanewise.flash_attn_with_kvcache(
        q, cache.k[:, 11:], cache.v[:, 11:], alibi_slopes=slopes
    )
    cache.pad_left([11])
    assert_same(cache.run(q, alibi_slopes=slopes)[0], expected)


@few_and_many
@pytest.mark.parametrize("length", [None, 50], ids=["tensor", "int"])
def test_sequences_name_their_rows(target, length, queries):
    cache = Cache(target, torch.bfloat16, [length or 70, length or 3, length or 20], 96, 96, 1, 8)
    cache.table[2] = cache.pages
    cache.k, cache.v = map(layouts.embedded, cache.stored())
    cache.pad_left([5, 0, 1])
    given = {
        "block_table": None,
        "cache_batch_idx": cache.table[:, 0],
        "cache_seqlens": length or cache.lengths,
    }
    cache.check(*cache.tokens(queries), given=given, causal=True)


@each_storage
def test_a_head_size_that_8_does_not_divide(target, page_size):
    cache = Cache(target, torch.float16, [1, 37], 48, page_size, 1, 59)
    cache.check(*cache.tokens(3), causal=True)


def check_rotary(cache, q, k, v, cos, sin, interleaved, given=None, **options):
    rotary = {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
    before = q.clone(), k.clone()
    results = cache.run(q, k, v, **rotary, **options, **(given or {}))
    assert_same((q, k), before)
    q = rotated(q, cos, sin, cache.lengths, interleaved, advances=bool(options))
    cache.assert_step(results, q, rotated(k, cos, sin, cache.lengths, interleaved), v, **options)


@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
@pytest.mark.parametrize(("head_size", "rotary_dim"), [(128, 128), (80, 32), (13, 6)])
def test_rotary(target, dtype, head_size, rotary_dim, interleaved):
    cache = Cache(target, dtype, [0, 30, -1, 47], 48, 16, 2, head_size)
    tokens = (x.bfloat16().to(dtype) for x in cache.tokens(3))
    check_rotary(cache, *tokens, *angles(target, 48, rotary_dim), interleaved, causal=True)


@pytest.mark.parametrize("options", [{}, {"window_size": (9, -1)}, {"window_size": (-1, 1)}], ids=str)
@pytest.mark.parametrize(("queries", "appended"), [(4, 4), (5, 2), (0, 2), (2, 0)])
def test_queries_advance_only_under_a_window(target, queries, appended, options):
    cache = Cache(target, torch.bfloat16, [20, 20], 32, None, 1, 16)
    q, (_, k, v) = cache.tokens(queries)[0], cache.tokens(appended)
    cos, sin = (x.float() for x in angles(target, 25, 16))  # With one length, only its positions are needed.
    check_rotary(cache, layouts.embedded(q), k, v, cos, sin, True, {"cache_seqlens": 20}, **options)


def test_rotary_counts_left_padding(target):
    cache = Cache(target, torch.bfloat16, [20, 9], 32, None, 1, 24)
    cache.pad_left([7, 9])
    check_rotary(cache, *cache.tokens(2), *angles(target, 32, 16), False, causal=True)


def test_both_names_for_the_lse(native):
    cache = Cache(native, torch.bfloat16, [5], 8)
    q = cache.tokens(1)[0]
    assert_same(cache.run(q, return_lse=False, return_softmax_lse=True), cache.run(q))
