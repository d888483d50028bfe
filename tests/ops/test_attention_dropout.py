"""Attention dropout: results under a known mask, the mask's statistics, and the use of torch's generator."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.attention import assert_attends, attention, packed_qkv, random_qkv, sequences
from tests.support.attention_gradients import assert_gradients, batched_gradients, gradients, run_backward
from tests.support.bounds import assert_same
from tests.support.masks import additive, documents, random_keep

RATE = 0.3
# batch, queries, keys, query heads, KV heads, head size.
SHAPES = {
    "one_query": ((2, 1, 150, 2, 2, 64), {}),
    "split_keys": ((1, 3, 700, 2, 1, 8), {}),
    "causal": ((1, 135, 135, 2, 1, 64), {"causal": True}),
    "group_of_3": ((2, 23, 70, 3, 1, 128), {}),
    "large_heads": ((1, 70, 40, 1, 1, 256), {}),
    "window": ((1, 40, 200, 2, 2, 24), {"window_size": (37, 5)}),
}


def seeded(function, *arguments, **options):
    torch.manual_seed(7)
    return function(*arguments, **options)


def factors(target, q, shape, kv_heads, starts=None):
    """What a seeded call multiplies each probability by."""
    module = target.lanewise.functional.dropout
    return module.kept_scores(seeded(module.draw_seed, q, RATE), RATE, shape, kv_heads, starts).double() / (
        1 - RATE
    )


def check(target, q, k, v, backward=True, **options):
    function = partial(seeded, target.lanewise.flash_attn_func, dropout_p=RATE)
    dropout = factors(target, q, (len(q), q.shape[2], q.shape[1], k.shape[1]), k.shape[2])
    assert_attends(target, function(q, k, v, return_lse=True, **options), q, k, v, dropout=dropout, **options)
    if backward:
        grad = target.randn(*q.shape, dtype=q.dtype)
        actual = run_backward(function, q, k, v, grad, **options)
        assert_gradients(actual, batched_gradients(target, q, k, v, grad, dropout=dropout, **options))


def test_the_reference_is_torch_s_math_attention_with_a_given_mask(cpu):
    q, k, v = random_qkv(cpu, torch.float64, 2, 9, 12, 2, 2, 8)
    grad, keep = torch.randn_like(q), torch.rand(2, 2, 9, 12) > RATE

    def torch_s(*qkv):
        heads = (x.transpose(1, 2) for x in qkv)
        math_attention = torch.ops.aten._scaled_dot_product_attention_math
        return math_attention(*heads, dropout_p=RATE, dropout_mask=keep)[0].transpose(1, 2)

    dropout = keep.double() / (1 - RATE)
    ours = (
        attention(q, k, v, q.dtype, dropout=dropout)[0],
        *gradients(q, k, v, grad, q.dtype, dropout=dropout)[:3],
    )
    expected = [torch_s(q, k, v), *run_backward(torch_s, q, k, v, grad)]
    torch.testing.assert_close([estimate.value for estimate in ours], expected)


@pytest.mark.parametrize(("shape", "options"), SHAPES.values(), ids=SHAPES)
def test_matches_float64(target, dtype, shape, options):
    check(target, *random_qkv(target, dtype, *shape), **options)


def test_wide_heads(target):
    check(target, *random_qkv(target, torch.bfloat16, 1, 20, 50, 2, 1, 512), backward=False)


def test_every_option_together(target):
    options = {
        "alibi_slopes": target.tensor([0.5, 0.0, 0.1, 0.25], torch.float32),
        "attn_mask": additive(random_keep(target, 2, 1, 37, 37), torch.float32),
        "doc_ids": documents(target, [(0, 30), (1, 7)], [(1, 5), (0, 9), (1, 23)]),
        "s_aux": target.randn(4, dtype=torch.float32),
    }
    check(target, *random_qkv(target, torch.float16, 2, 37, 37, 4, 2, 40), softcap=5.0, **options)


def test_packed_sequences(target):
    offsets = [2, 30, 35, 76], [1, 41, 52, 122]
    q, k, v = packed_qkv(target, torch.bfloat16, 80, 125)
    grad, tensors = target.randn(*q.shape), [target.tensor(each) for each in offsets]
    function = partial(seeded, target.lanewise.flash_attn_varlen_func, dropout_p=RATE)
    out, lse = function(q, k, v, *tensors, 41, 70, return_lse=True)
    actual = run_backward(function, q, k, v, grad, *tensors, 41, 70)
    all_factors = factors(target, q, (3, 4, 41, 70), 2, [each[:-1] for each in tensors])
    for own, (rows, keys) in zip(all_factors, sequences(80, 125, *offsets), strict=False):
        qkv = q[None, rows], k[None, keys], v[None, keys]
        dropout = own[:, : qkv[0].shape[1], : qkv[1].shape[1]]
        assert_attends(target, (out[None, rows], lse[None, :, rows]), *qkv, dropout=dropout)
        assert_gradients(
            [gradient[None, part] for gradient, part in zip(actual, (rows, keys, keys), strict=True)],
            batched_gradients(target, *qkv, grad[None, rows], dropout=dropout),
        )


def test_a_rate_of_1_drops_everything(target):
    q, k, v = random_qkv(target, torch.float16, 1, 20, 20, 2, 1, 8)
    function = partial(target.lanewise.flash_attn_func, dropout_p=1.0)
    assert not any(result.any() for result in (function(q, k, v), *run_backward(function, q, k, v, q)))


def observed_mask(target, rate):
    """[2, 4, 512, 256], read from the output: scores are equal, and V is the identity."""
    q = torch.zeros(2, 512, 4, 256, dtype=torch.bfloat16, device=target.device)
    v = torch.eye(256).to(q)[None, :, None].expand(2, -1, 2, -1)
    return target.lanewise.flash_attn_func(q, v, v, rate).transpose(1, 2) != 0


def above_diagonal(squares):
    return squares[torch.ones_like(squares, dtype=torch.bool).triu(1)]


@pytest.mark.parametrize("rate", [0.002, 0.1, 0.5, 0.9])
def test_the_mask_looks_like_independent_draws(native, rate):
    """Each statistic is within five standard deviations of what independent draws give."""
    first, second = (
        (observed_mask(native, rate).double() - (1 - rate)) / math.sqrt(rate * (1 - rate)) for _ in range(2)
    )

    def assert_centred(terms):
        assert terms.sum().abs() < 5 * math.sqrt(terms.numel())

    assert_centred(first)
    assert_centred(first * second)
    for dim, size in enumerate(first.shape):
        for lag in (lag for lag in (1, 2, 8, 16, 64) if lag < size):
            assert_centred(first.narrow(dim, 0, size - lag) * first.narrow(dim, lag, size - lag))
    square = first[..., :256, :]
    assert_centred(above_diagonal(square * square.mT))
    if rate < 0.1:  # What follows has tails too heavy for such a bound when drops are rare.
        return
    assert_centred(first[..., 1:, 1:] * first[..., :-1, 1:] * first[..., 1:, :-1] * first[..., :-1, :-1])
    for lines in (first, first.mT):
        length = lines.shape[-1]
        assert_centred((lines.sum(-1).square() / length - 1) / math.sqrt(2))
        unit = F.normalize(lines - lines.mean(-1, keepdim=True), dim=-1)
        correlations = above_diagonal(unit @ unit.mT)
        assert_centred((correlations.square() * (length - 1) - 1) / math.sqrt(2))


def step(function, q, k, v):
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out = function(*leaves)
    out.backward(q)
    return out.detach(), *(leaf.grad for leaf in leaves)


def twice(lanewise, q, k, v):
    return lanewise.flash_attn_func(q, k, v, RATE) - lanewise.flash_attn_func(q, k, v, RATE)


def test_the_seed_decides_every_bit(native):
    qkv = random_qkv(native, torch.bfloat16, 2, 150, 150, 4, 2, 64)
    run = partial(step, partial(native.lanewise.flash_attn_func, dropout_p=RATE), *qkv)
    first = seeded(run)
    assert not torch.equal(run()[0], first[0])
    assert_same(seeded(run), first)


def test_a_rate_of_0_draws_nothing(native):
    qkv = random_qkv(native, torch.bfloat16, 1, 5, 5, 1, 1, 8)
    expected = seeded(torch.rand, 4, device=native.device)
    seeded(step, partial(native.lanewise.flash_attn_func, dropout_p=0.0), *qkv)
    assert_same(torch.rand(4, device=native.device), expected)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_recomputes_the_same_mask(native, use_reentrant):
    qkv, function = random_qkv(native, torch.bfloat16, 1, 40, 40, 2, 1, 16), partial(twice, native.lanewise)
    checkpointed = partial(checkpoint, function, use_reentrant=use_reentrant)
    assert_same(seeded(step, checkpointed, *qkv), seeded(step, function, *qkv))


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_compiled_graph_draws_for_each_call_and_keeps_the_mask_for_backward(cpu, checkpoints):
    qkv, lanewise = random_qkv(cpu, torch.float32, 1, 12, 12, 2, 1, 8), cpu.lanewise

    def function(*qkv):
        if checkpoints:
            return checkpoint(lambda *qkv: twice(lanewise, *qkv), *qkv, use_reentrant=False)
        return twice(lanewise, *qkv)

    compiled = torch.compile(function, backend="aot_eager_decomp_partition", fullgraph=True)
    first = step(compiled, *qkv)
    out, _, _, grad_v = step(compiled, *qkv)
    assert out.any() and not torch.equal(out, first[0])
    # The output is linear in V, so these are equal if both passes have one mask.
    torch.testing.assert_close((grad_v * qkv[2]).sum(), (out * qkv[0]).sum(), rtol=1e-4, atol=1e-4)


def test_each_replay_of_a_graph_draws_as_an_eager_call_does(gpu):
    qkv = random_qkv(gpu, torch.bfloat16, 2, 100, 100, 4, 2, 64)
    run = partial(step, partial(gpu.lanewise.flash_attn_func, dropout_p=RATE), *qkv)
    expected = [seeded(run), run()]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    torch.manual_seed(7)
    for eager in expected:
        graph.replay()
        assert_same(results, eager)
    assert not torch.equal(expected[0][0], expected[1][0])
