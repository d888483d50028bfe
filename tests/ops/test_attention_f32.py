"""f32 attention keeps f32's precision: each result is within 1e-5 of float64, by relative L2."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.ops.test_attention_backward import check_like_eager, hiding, rows_of_large_values
from tests.ops.test_attention_dropout import RATE, factors, seeded
from tests.support import layouts
from tests.support.attention import assert_attends, attention, check_varlen, kept, packed_qkv, random_qkv
from tests.support.attention_gradients import (
    assert_gradients,
    batched_gradients,
    check_varlen_gradients,
    packed_gradients,
    relative_error,
    run_backward,
)
from tests.support.bounds import assert_same
from tests.support.cache import Cache
from tests.support.calls import peak_bytes
from tests.support.masks import additive, documents, random_keep

F32, BOUND = torch.float32, 1e-5
CAUSAL = {"causal": True}

# batch, queries, keys, query heads, KV heads, head size. A block takes 64 rows by 64 keys, and 128 channels.
SHAPES = {
    "decode": ((2, 1, 77, 4, 2, 64), CAUSAL),
    "split_keys": ((1, 2, 700, 2, 1, 8), {}),
    "split_rows": ((1, 130, 20, 8, 1, 136), {}),
    "square": ((1, 129, 129, 1, 1, 72), CAUSAL),
    "group_of_7": ((1, 19, 63, 14, 2, 40), CAUSAL),
    "two_parts": ((1, 33, 66, 2, 1, 200), {}),
    "more_queries_than_keys": ((1, 150, 33, 1, 1, 128), CAUSAL),
    "window": ((1, 90, 300, 1, 1, 24), {"window_size": (37, 20), "softmax_scale": -0.3}),
    "large_softcap": ((1, 40, 70, 1, 1, 16), {"softcap": 300.0, "softmax_scale": 0.5}),
}


def assert_precise(actual, expected):
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=False)]
    assert max(errors) < BOUND, errors


def check(target, q, k, v, dropout_p=0.0, **options):
    attend = partial(seeded, target.lanewise.flash_attn_func, dropout_p=dropout_p)
    grad, known = target.randn(*q.shape, dtype=F32), dict(options)
    if dropout_p:
        known["dropout"] = factors(target, q, (len(q), q.shape[2], q.shape[1], k.shape[1]), k.shape[2])
    results, gradients = (
        attend(q, k, v, return_lse=True, **options),
        run_backward(attend, q, k, v, grad, **options),
    )
    expected = batched_gradients(target, q, k, v, grad, **known)
    assert_attends(target, results, q, k, v, **known)
    assert_gradients(gradients, expected)
    out = attention(q, k, v, F32, **known)[0]
    assert_precise([results[0], *gradients], [estimate.value for estimate in (out, *expected)])


@pytest.mark.few_processors
@pytest.mark.parametrize(("shape", "options"), SHAPES.values(), ids=SHAPES)
def test_matches_float64(target, shape, options):
    check(target, *map(layouts.embedded, random_qkv(target, F32, *shape)), **options)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("dropout_p", [0.0, RATE])
def test_every_option_together(target, dropout_p):
    options = {
        "attn_mask": additive(random_keep(target, 2, 1, 70, 70), F32),
        "doc_ids": documents(target, [(0, 60), (1, 10)], [(1, 5), (0, 9), (1, 56)]),
        "s_aux": target.randn(4, dtype=F32),
        "alibi_slopes": target.tensor([0.5, 0.0, 0.1, 0.25], F32),
    }
    qkv = random_qkv(target, F32, 2, 70, 70, 4, 2, 16)
    check(target, *qkv, dropout_p, softmax_scale=0.3, window_size=(40, 3), softcap=5.0, **options)


@pytest.mark.parametrize("last", [2, 0], ids=["in_runs", "returning"])
def test_documents(target, last):
    ids = documents(target, [(0, 70), (1, 140), (last, 30)])
    check(target, *random_qkv(target, F32, 1, 240, 240, 2, 1, 8), doc_ids=ids, causal=True)


@pytest.mark.parametrize(("head_size", "keys"), [(264, 70), (512, 20), (392, 300)])
def test_wide_heads(target, head_size, keys):
    qkv = random_qkv(target, F32, 1, 3, keys, 2, 1, head_size)
    results = target.lanewise.flash_attn_func(*qkv, return_lse=True)
    assert_attends(target, results, *qkv)
    assert_precise(results, [estimate.value for estimate in attention(*qkv, F32)])


def test_packed_sequences_among_padding(target):
    q, k, v = packed_qkv(target, F32, 100, 190, 24)
    grad, offsets = target.randn(*q.shape, dtype=F32), ([3, 4, 4, 75, 90], [2, 100, 110, 180, 180])
    for tensor, side in zip((q, k, v, grad), (*offsets, *offsets[::-1]), strict=True):
        tensor[: side[0]] = tensor[side[-1] :] = math.nan
    options = {"causal": True, "s_aux": target.randn(4, dtype=F32)}
    check_varlen(target, q, k, v, *offsets, **options)
    actual = check_varlen_gradients(target, q, k, v, *offsets, grad, **options)
    expected = packed_gradients(target, q, k, v, grad, *offsets, **options)
    assert_precise(actual, [estimate.value for estimate in expected])


@pytest.mark.parametrize("page_size", [None, 16], ids=["dense", "paged"])
@pytest.mark.parametrize(("queries", "splits"), [(1, 3), (40, 1)])
def test_cache(target, queries, splits, page_size):
    cache = Cache(target, F32, [0, 37, 129], 160, page_size, 2, 40)
    options = {"causal": True, "s_aux": target.randn(4), "given": {"num_splits": splits}}
    cache.check(*cache.tokens(queries), **options)


@pytest.mark.parametrize("how", ["window_and_padding", "additive", "together"])
def test_keys_that_no_query_sees_never_matter(target, how):
    q, k, v = random_qkv(target, F32, 1, 45 if "window" in how else 150, 150, 1, 1, 8)
    options, attend = hiding(target, how, 150), target.lanewise.flash_attn_func
    keep = kept(q, k, **{name: value for name, value in options.items() if name != "softcap"})
    unseen, results = ~keep[0].any(0).any(0), []
    assert unseen.any()
    for fill in (0.0, math.nan):
        k[:, unseen] = v[:, unseen] = fill
        results.append((attend(q, k, v, **options), *run_backward(attend, q, k, v, q, **options)))
    assert_same(*results)


def test_rows_of_large_values(target):
    qkv = random_qkv(target, F32, 1, 14, 140, 2, 1, 32)
    check_like_eager(target, *qkv, attn_mask=rows_of_large_values(target, 14, 140))


def in_float64(q, k, v, **options):
    heads_first = (tensor.double().transpose(1, 2) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, enable_gqa=True, **options).transpose(1, 2)


@pytest.mark.parametrize(
    ("shape", "causal"),
    [
        ((1, 2048, 2048, 16, 2, 128), True),
        ((8, 700, 900, 8, 8, 256), False),
        ((1, 64, 131072, 2, 1, 64), False),
    ],
    ids=["training", "no_splits", "long"],
)
def test_full_size_against_torch_and_the_same_bits_each_time(gpu, shape, causal):
    qkv = random_qkv(gpu, F32, *shape)
    grad = torch.randn_like(qkv[0])

    def results(attend, **options):
        return attend(*qkv, **options), *run_backward(attend, *qkv, grad, **options)

    first = results(gpu.lanewise.flash_attn_func, causal=causal)
    assert_precise(first, results(in_float64, is_causal=causal))
    assert_same(results(gpu.lanewise.flash_attn_func, causal=causal), first)


def test_training_on_256k_tokens_takes_linear_memory(gpu):
    q, k, v = random_qkv(gpu, F32, 1, 1 << 18, 1 << 18, 2, 1, 64)
    ids = torch.arange(1 << 18, device=gpu.device)[None] // 512
    peak = peak_bytes(
        lambda: run_backward(gpu.lanewise.flash_attn_func, q, k, v, q, causal=True, doc_ids=ids)
    )
    assert peak < 1.1 * (2 * q.nbytes + k.nbytes + v.nbytes)
