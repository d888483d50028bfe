"""What flash-attn's interface adds to plain attention: any head size, stacked inputs, pages and S_dmask."""

import itertools
import math

import pytest
import torch

from tests.support.attention import assert_attends, check_attention, check_varlen, packed_qkv, random_qkv
from tests.support.attention_gradients import check_gradients, check_varlen_gradients
from tests.support.bounds import assert_same
from tests.support.cache import Cache
from tests.support.calls import good_call


@pytest.mark.parametrize("head_size", [1, 59, 249])
def test_a_head_size_that_8_does_not_divide(target, head_size):
    q, k, v = random_qkv(target, torch.float16, 2, 19, 33, 2, 1, head_size)
    out, _ = check_attention(target, q, k, v, causal=True)
    gradients = check_gradients(target, q, k, v, causal=True)
    assert all(x.is_contiguous() for x in (out, *gradients))


def test_padded_heads_when_packed_wide_single_or_empty(target):
    q, k, v = packed_qkv(target, torch.bfloat16, 21, 30, 13)
    check_varlen(target, q, k, v, [0, 5, 21], [0, 20, 30])
    check_varlen_gradients(target, q, k, v, [0, 5, 21], [0, 20, 30])
    check_attention(target, *random_qkv(target, torch.bfloat16, 1, 1, 1, 1, 1, 509))
    for queries, keys in [(0, 3), (3, 0)]:
        inputs = [x.requires_grad_() for x in random_qkv(target, torch.bfloat16, 2, queries, keys, 2, 1, 13)]
        out = target.lanewise.flash_attn_func(*inputs)
        results = out, *torch.autograd.grad(out.sum(), inputs)
        assert_same(results, tuple(map(torch.zeros_like, (inputs[0], *inputs))))


@pytest.mark.parametrize("is_varlen", [False, True], ids=["batched", "varlen"])
@pytest.mark.parametrize("stacked", ["qkv", "kv"])
def test_stacked_inputs_equal_separate_ones(native, stacked, is_varlen):
    qkv = native.randn(*[2] * (not is_varlen), 23, 3, 2, 16).requires_grad_()
    offsets, prefix = native.tensor([0, 9, 23]), "flash_attn_varlen" if is_varlen else "flash_attn"
    packing = (offsets, offsets, 14, 14) if is_varlen else ()
    options = 0.2, 0.3, True, (7, 0), 5.0, native.randn(2, dtype=torch.float32).abs(), True, True

    def run(name, *inputs):
        torch.manual_seed(1)
        results = getattr(native.lanewise, name)(*inputs, *options)
        return *results, *torch.autograd.grad(results[0].square().sum(), qkv)

    inputs = (qkv, *packing[1:3]) if stacked == "qkv" else (qkv[..., 0, :, :], qkv[..., 1:, :, :], *packing)
    assert_same(
        run(f"{prefix}_{stacked}packed_func", *inputs), run(f"{prefix}_func", *qkv.unbind(-3), *packing)
    )
    wrong = (qkv[..., :2, :, :],) if stacked == "qkv" else (inputs[0], qkv)
    with pytest.raises(
        RuntimeError, match=rf"packed_func: {stacked} is \[.*must have shape.*, {len(stacked)}, h"
    ):
        run(f"{prefix}_{stacked}packed_func", *wrong, *inputs[len(wrong) :])


def test_a_window_may_be_a_tensor(native):
    qkv = random_qkv(native, torch.bfloat16, 1, 9, 9, 1, 1, 8)
    attend = native.lanewise.flash_attn_func
    assert_same(attend(*qkv, window_size=torch.tensor([2, 1])), attend(*qkv, window_size=(2, 1)))


def test_probabilities_are_empty_without_dropout(native):
    qkv = random_qkv(native, torch.bfloat16, 1, 9, 9, 2, 1, 8)
    out, lse, probs = native.lanewise.flash_attn_func(*qkv, return_attn_probs=True)
    assert_attends(native, (out, lse), *qkv)
    assert probs.shape == (0,)


def output_from(probs, v, dropout_p):
    """One sequence's output, from its S_dmask [Hq, Sq, Sk]."""
    kept = probs.double().clamp(min=0) / probs.double().abs().sum(-1, keepdim=True).clamp(min=1e-300)
    values = v.double().repeat_interleave(len(probs) // v.shape[1], 1)
    return torch.einsum("hqk,khd->qhd", kept, values) / (1 - dropout_p)


@pytest.mark.parametrize("form", ["window", "bool_mask", "additive_mask", "documents", "varlen"])
def test_probabilities_explain_the_output(native, form):
    q, k, v = random_qkv(native, torch.float16, 2, 40, 40, 4, 2, 24)
    options = {
        "dropout_p": 0.3,
        "softcap": 2.0,
        "alibi_slopes": native.randn(2, 4, dtype=torch.float32).abs(),
    }
    options |= {
        "window": {"window_size": (9, 3), "softmax_scale": 0.4},
        "bool_mask": {"attn_mask": native.randn(2, 1, 40, 40) > 0},
        "additive_mask": {"attn_mask": native.randn(40, 40)},
        "documents": {"doc_ids": native.randint(0, 3, 2, 40)},
        "varlen": {"causal": True},
    }[form]
    if form == "varlen":
        offsets = native.tensor([0, 50, 80]), native.tensor([0, 31, 80])
        out, _, probs = native.lanewise.flash_attn_varlen_func(
            *(x.flatten(0, 1) for x in (q, k, v)),
            *offsets,
            50,
            torch.tensor(49),
            **options,
            return_attn_probs=True,
        )
        out, v = out.split([50, 30]), v.flatten(0, 1).split([31, 49])
    else:
        out, _, probs = native.lanewise.flash_attn_func(q, k, v, **options, return_attn_probs=True)
    assert (probs.shape, probs.dtype) == ((2, 4, 128, 128), torch.float16)
    assert int((probs < 0).sum()) / int((probs != 0).sum()) == pytest.approx(0.3, abs=0.04)
    for own_probs, own_out, own_v in zip(probs, out, v, strict=True):
        own_probs = own_probs[:, : len(own_out), : len(own_v)]
        torch.testing.assert_close(own_out.double(), output_from(own_probs, own_v, 0.3), rtol=0, atol=0.01)
        own_probs.zero_()
    assert not probs.any()


def check_paged(target, cache, counts, lengths, **options):
    """Sequences of `counts` queries, after two that are in none. `lengths` may claim more than the pages."""
    q = cache.tokens(2 + sum(counts) + 1)[0][0]
    rows, keys = (list(itertools.accumulate(sizes, initial=2)) for sizes in (counts, lengths))
    packing = target.tensor(rows), target.tensor(keys), max(counts), max(lengths)
    out, lse = target.lanewise.flash_attn_varlen_func(
        q, cache.k, cache.v, *packing, block_table=cache.table, return_lse=True, **options
    )
    for index, (start, end) in enumerate(itertools.pairwise(rows)):
        k, v = cache.sequences[:, index, None, : lengths[index]]
        results = out[None, start:end], lse[None, :, start:end]
        assert_attends(target, results, q[None, start:end], k, v, **options)
    assert not out[[0, 1, -1]].any() and (lse[:, [0, 1, -1]] == -math.inf).all()


@pytest.mark.parametrize("counts", [[1, 1, 0, 2, 1], [70, 3, 0, 5, 17]], ids=["few_rows", "many_rows"])
@pytest.mark.parametrize(("page_size", "head_size"), [(16, 64), (7, 128), (112, 512), (1, 12)])
def test_packed_queries_over_pages(target, page_size, head_size, counts):
    lengths = [100, 1, 30, 0, 113]
    cache = Cache(target, torch.bfloat16, lengths, 112, page_size, 1, head_size)
    check_paged(target, cache, counts, lengths, causal=True, window_size=(80, 0))


def test_pages_change_nothing_in_alibi(target):
    cache = Cache(target, torch.bfloat16, [20, 45], 48, 16, 1, 8)
    q, slopes = cache.tokens(9)[0][0], target.randn(2, 2, dtype=torch.float32).abs()
    packing = target.tensor([0, 4, 9]), target.tensor([0, 20, 65]), 5, 45
    k, v = torch.cat([cache.sequences[:, 0, :20], cache.sequences[:, 1, :45]], 1)
    attend = target.lanewise.flash_attn_varlen_func
    paged = attend(q, cache.k, cache.v, *packing, alibi_slopes=slopes, block_table=cache.table)
    assert_same(paged, attend(q, k, v, *packing, alibi_slopes=slopes))


def test_pages_have_no_backward_pass(native):
    call = good_call(native, "flash_attn_varlen_func:paged")
    out, _ = call(q=call.arguments["q"].requires_grad_())
    with pytest.raises(RuntimeError, match="with block_table: q requires a gradient"):
        out.sum().backward()
