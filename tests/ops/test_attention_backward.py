"""The gradients of flash_attn_func and flash_attn_varlen_func."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.support import layouts
from tests.support.attention import attention, check_attention, kept, packed_qkv, random_qkv
from tests.support.attention_gradients import (
    RELATIVE_L2_BOUND,
    batched_gradients,
    check_gradients,
    check_varlen_gradients,
    gradients,
    relative_error,
    run_backward,
)
from tests.support.bounds import assert_same, assert_within
from tests.support.calls import peak_bytes
from tests.support.masks import additive, documents, hiding_only_together, random_keep

CAUSAL = {"causal": True}

# batch, queries, keys, query heads, KV heads, head size. A block holds 64 or 128 queries or keys, and
# streams the other side past them 16 to 64 at a time.
SHAPES = {
    "one_key": ((1, 1, 1, 1, 1, 8), {}),
    "one_query": ((2, 1, 77, 4, 2, 64), CAUSAL),
    "square_64": ((1, 129, 129, 2, 1, 64), CAUSAL),
    "square_128": ((1, 128, 128, 2, 2, 128), CAUSAL),
    "square_256": ((1, 65, 65, 2, 1, 256), CAUSAL),
    "bidirectional": ((2, 70, 130, 1, 1, 128), {}),
    "whole_tiles": ((1, 257, 257, 1, 1, 24), CAUSAL),
    "group_of_7": ((1, 19, 63, 14, 2, 40), CAUSAL),
    "more_queries_than_keys": ((1, 200, 33, 1, 1, 64), CAUSAL),
    "sliding_window": ((1, 270, 270, 1, 1, 64), {"window_size": (31, 0)}),
    "two_sided_window": ((1, 90, 300, 1, 1, 72), {"window_size": (37, 20)}),
}


def test_the_reference_is_the_derivative_of_the_forward_reference(cpu):
    q, k, v = random_qkv(cpu, torch.float64, 2, 9, 12, 4, 2, 8)
    grad, mask = torch.randn_like(q), additive(random_keep(cpu, 9, 12), q.dtype)
    options = {"softcap": 2.0, "causal": True, "attn_mask": mask, "s_aux": cpu.randn(4, dtype=q.dtype)}

    def forward(q, k, v, **options):
        return attention(q, k, v, torch.float32, **options)[0].value

    ours = [estimate.value for estimate in gradients(q, k, v, grad, torch.float32, **options)]
    torch.testing.assert_close(ours, list(run_backward(forward, q, k, v, grad, **options)))


@pytest.mark.parametrize(("shape", "options"), SHAPES.values(), ids=SHAPES)
def test_matches_float64(target, dtype, shape, options):
    check_gradients(target, *random_qkv(target, dtype, *shape), **options)


@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("feature", ["softcap", "mask", "both"])
def test_softcap_and_masks(target, dtype, head_size, feature):
    q, k, v = random_qkv(target, dtype, 1, 40, 140, 2, 1, head_size)
    keep = random_keep(target, 2, 40, 140)
    options = {
        "softcap": {"softcap": 1.5},
        "mask": {"attn_mask": keep},
        "both": {"softcap": 1.5, "attn_mask": additive(keep, dtype)},
    }
    check_gradients(target, q, k, v, **options[feature])


@pytest.mark.kernels_ci
def test_every_option_together(target, dtype):
    q, k, v = random_qkv(target, dtype, 2, 37, 37, 4, 2, 40)
    options = {
        "attn_mask": additive(random_keep(target, 2, 1, 37, 37), torch.float32),
        "doc_ids": documents(target, [(0, 30), (1, 7)], [(1, 5), (0, 9), (1, 23)]),
        "s_aux": target.randn(4, dtype=torch.float32),
    }
    check_gradients(target, q, k, v, softmax_scale=0.3, window_size=(20, 3), softcap=5.0, **options)


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_scales_that_are_not_positive(target, scale):
    check_gradients(target, *random_qkv(target, torch.float16, 1, 40, 70, 2, 1, 64), softmax_scale=scale)


@pytest.mark.parametrize("head_size", [8, 72, 96, 136, 192, 248])
def test_sinks_over_short_documents_at_head_sizes_between_the_tile_widths(target, head_size):
    qkv = map(layouts.embedded, random_qkv(target, torch.bfloat16, 1, 68, 68, 4, 2, head_size))
    ids, sinks = (
        documents(target, [(0, 1), (1, 2), (2, 65)]),
        target.tensor([-3, 0, 4, -math.inf], torch.float32),
    )
    grad_sinks = check_gradients(target, *qkv, causal=True, doc_ids=ids, s_aux=sinks)[3]
    assert grad_sinks[:3].all() and grad_sinks[3] == 0


@pytest.mark.few_processors
@pytest.mark.parametrize("causal", [False, True], ids=["both_ways", "causal"])
def test_documents_that_return_after_a_gap(target, causal):
    ids = documents(target, [(4, 70), (9, 190), (4, 30)])
    check_gradients(
        target, *random_qkv(target, torch.bfloat16, 1, 290, 290, 2, 1, 32), doc_ids=ids, causal=causal
    )


@pytest.mark.parametrize("window", [(-1, 0), (40, 25)], ids=["causal", "window"])
def test_unbroken_documents_beside_a_sequence_with_a_gap(target, window):
    ids = documents(target, [(1, 45), (2, 1), (3, 70), (0, 14)], [(1, 30), (2, 90), (1, 10)])
    qkv = random_qkv(target, torch.bfloat16, 2, 130, 130, 3, 1, 128)
    check_gradients(target, *qkv, doc_ids=ids, window_size=window)


@pytest.mark.parametrize("head_size", [24, 72, 136])
def test_few_keys_whose_rows_are_split_among_blocks(target, dtype, head_size):
    """From 1024 rows to a KV head, a GPU sums dK and dV in parts."""
    q, k, v = random_qkv(target, dtype, 2, 61, 20, 34, 2, head_size)
    first = check_gradients(target, q, k, v, q)
    assert_same(run_backward(target.lanewise.flash_attn_func, q, k, v, q), first)


@pytest.mark.parametrize("packing", ["doc_ids", "cu_seqlens"])
def test_split_rows_of_packed_documents(target, packing):
    q, k, v = random_qkv(target, torch.bfloat16, 1, 150, 150, 7, 1, 128)
    if packing == "doc_ids":
        check_gradients(target, q, k, v, causal=True, doc_ids=documents(target, [(0, 2), (1, 137), (2, 11)]))
    else:
        check_varlen_gradients(target, q[0], k[0], v[0], *[[1, 2, 139, 148]] * 2, causal=True)


@pytest.mark.parametrize("head_size", [64, 128])
def test_rows_and_keys_that_the_window_leaves_out_may_hold_nan(target, head_size):
    attend = partial(target.lanewise.flash_attn_func, window_size=(20, 0))
    for queries, keys in ((45, 150), (70, 33)):
        q, k, v = random_qkv(target, torch.bfloat16, 1, queries, keys, 2, 1, head_size)
        grad = target.randn(*q.shape)
        expected = check_gradients(target, q, k, v, grad, window_size=(20, 0))
        rows, unseen = max(queries - keys, 0), max(keys - queries - 20, 0)
        grad[:, :rows] = k[:, :unseen] = v[:, :unseen] = math.nan
        assert_same(run_backward(attend, q, k, v, grad), expected)


@pytest.mark.parametrize("long_side", ["queries", "keys"])
def test_a_few_pairs_after_long_runs_of_empty_tiles(target, long_side):
    keep = torch.zeros(20, 4200, dtype=torch.bool, device=target.device)
    keep[:, 2040:2050] = keep[1:, 4095:4097] = keep[-3:, -1] = True
    keep = keep if long_side == "keys" else keep.T.contiguous()
    check_gradients(target, *random_qkv(target, torch.bfloat16, 1, *keep.shape, 1, 1, 8), attn_mask=keep)


@pytest.mark.parametrize("sink", [None, 1.0])
def test_rows_that_see_no_key_get_no_gradient(target, sink):
    q, k, v = random_qkv(target, torch.bfloat16, 1, 70, 70, 4, 2, 64)
    keep = torch.ones(70, 70, dtype=torch.bool, device=target.device)
    keep[[3, 69]] = False
    options = {} if sink is None else {"s_aux": target.tensor([sink] * 4, q.dtype)}
    assert not check_gradients(target, q, k, v, attn_mask=keep, **options)[0][:, [3, 69]].any()


def test_large_finite_mask_values(target):
    q, k, v = random_qkv(target, torch.bfloat16, 1, 40, 140, 2, 1, 64)
    mask = torch.zeros(40, 140, device=target.device)
    mask[:, :70], mask[5] = torch.finfo(mask.dtype).min, -1e3
    assert check_gradients(target, q, k, v, attn_mask=mask)[0][:, 5].any()


def eager(q, k, v, attn_mask=None, softcap=0.0, s_aux=None):
    """As transformers writes it, in f32, where a bias of -1e9 swallows the score that it is added to."""
    q, k, v = (x.float().transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (q, k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if softcap:
        scores = (softcap * torch.tanh(scores.double() / softcap)).float()
    if attn_mask is not None:
        scores = scores + attn_mask.float()
    if s_aux is not None:
        scores = torch.cat([scores, s_aux[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return (scores.softmax(-1)[..., : k.shape[2]] @ v).transpose(1, 2)


def check_like_eager(target, q, k, v, **options):
    """Row by row, so that a few wrong rows cannot hide among the rest."""
    grad = target.randn(*q.shape, dtype=q.dtype)
    attend = target.lanewise.flash_attn_func
    ours = attend(q, k, v, **options), *run_backward(attend, q, k, v, grad, **options)
    exact = [x.float() for x in (q, k, v, grad)]
    theirs = eager(*exact[:3], **options), *run_backward(eager, *exact, **options)
    for name, actual, expected in zip(("out", "q", "k", "v", "s_aux"), ours, theirs, strict=False):
        errors, sizes = (actual - expected).norm(dim=-1), expected.norm(dim=-1)
        assert (errors <= RELATIVE_L2_BOUND * sizes.clamp(min=sizes.mean())).all(), name


def left_padded(target, tokens, padding, value, dtype):
    position = torch.arange(tokens, device=target.device)
    hidden = (position > position[:, None]) | (position < padding)
    return torch.zeros(tokens, tokens, dtype=dtype, device=target.device).masked_fill(hidden, value)


LOWEST = {dtype: torch.finfo(dtype).min for dtype in (torch.float32, torch.bfloat16, torch.float16)}


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_left_padding_under_a_causal_mask_of_finfo_min(target, dtype, head_size):
    """The last row of padding predicts the first token, so it has a gradient."""
    qkv = random_qkv(target, dtype, 2, 40, 40, 2, 1, head_size)
    for mask_type, lowest in LOWEST.items():
        check_like_eager(target, *qkv, attn_mask=left_padded(target, 40, 9, lowest, mask_type))


def rows_of_large_values(target, queries, keys):
    """Rows of one value, of two by turns, and of one beside ordinary keys, or beside none."""
    largest, lowest = torch.finfo(torch.float32).max, LOWEST[torch.float32]
    pairs = [(value, value) for value in (lowest, -1e4, -65504, -1e9, -1e30, 1e9, largest)]
    pairs += [(lowest, -3e38), (lowest, LOWEST[torch.bfloat16]), (-1e30, -1e9), (1e9, 0)]
    pairs += [(lowest, 0), (0, 0), (lowest, -math.inf)]
    by_turns = target.tensor(pairs, torch.float32)[:, torch.arange(keys) // 3 % 2]
    by_turns[-1, 1:] = -math.inf  # One key, so the log of the sum is 0.
    return by_turns[torch.arange(queries) % len(pairs)]


@pytest.mark.parametrize("extra", ["plain", "softcap", "sinks"])
@pytest.mark.parametrize(("queries", "keys"), [(14, 70), (14, 1200), (70, 140)])
def test_rows_of_large_values(target, queries, keys, extra):
    qkv = random_qkv(target, torch.bfloat16, 1, queries, keys, 2, 1, 32)
    options = {"softcap": {"softcap": 1.5}, "sinks": {"s_aux": target.tensor([0.5, -1e30], torch.float32)}}
    check_like_eager(
        target, *qkv, attn_mask=rows_of_large_values(target, queries, keys), **options.get(extra, {})
    )


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_a_lone_row_of_finfo_min_anywhere_in_a_step(target, head_size):
    qkv = random_qkv(target, torch.bfloat16, 4, 70, 20, 1, 1, head_size)
    mask = torch.zeros(4, 1, 70, 20, device=target.device)
    mask[range(4), 0, [0, 25, 47, 63]] = LOWEST[torch.float32]
    check_like_eager(target, *qkv, attn_mask=mask)


def test_tiles_of_zeros_beside_a_large_positive_value(target):
    mask = torch.zeros(200, device=target.device)
    mask[150:190] = 1e9
    check_like_eager(target, *random_qkv(target, torch.bfloat16, 1, 70, 200, 2, 1, 32), attn_mask=mask)


@pytest.mark.parametrize("value", [-1e5, -1e6, -1e7, -1e8])
def test_probabilities_sum_to_one_where_a_bias_rounds_the_scores(target, value):
    """No two implementations round those alike, but dV always sums to what dO does."""
    q, k, v = random_qkv(target, torch.float16, 1, 20, 70, 1, 1, 32)
    grad = torch.eye(20, 32).view_as(q).to(q)  # A channel of dV holds one row's probabilities.
    mask = target.tensor([value] * 70, torch.float32)
    grad_v = run_backward(target.lanewise.flash_attn_func, q, k, v, grad, attn_mask=mask)[2]
    torch.testing.assert_close(grad_v.float().sum(1), grad.float().sum(1), rtol=2e-3, atol=0)


@pytest.mark.parametrize("softcap", [300.0, 1e6, 3e38])
def test_a_large_softcap_keeps_the_scores(target, softcap):
    qkv = random_qkv(target, torch.float16, 1, 40, 70, 2, 1, 64)
    check_like_eager(target, *qkv, softcap=softcap)


def test_a_huge_sink_takes_all_or_nothing(target):
    q, k, v = random_qkv(target, torch.bfloat16, 1, 20, 10, 16, 1, 32)  # The first rows see no key.
    sinks = target.tensor([sign * 1.1**n * 1e9 for sign in (1, -1) for n in range(8)], torch.float32)
    actual = run_backward(target.lanewise.flash_attn_func, q, k, v, q, causal=True, s_aux=sinks)
    assert not actual[3].any() and not actual[0][:, :, :8].any() and actual[0].isfinite().all()


def hiding(target, how, tokens):
    keep = random_keep(target, tokens, tokens)
    keep[:, 5::7] = keep[:, 64:130] = False
    return {
        "window": {"window_size": (20, 0)},
        "window_and_padding": {
            "window_size": (20, 0),
            "attn_mask": torch.arange(tokens).to(keep.device) < 141,
        },
        "bool": {"attn_mask": keep},
        "additive": {"attn_mask": additive(keep, torch.float32), "softcap": 3.0},
        "together": hiding_only_together(target, tokens),
    }[how]


@pytest.mark.parametrize("how", ["window", "window_and_padding", "bool", "additive", "together"])
def test_keys_that_no_query_sees_never_matter_and_get_no_gradient(target, how):
    q, k, v = random_qkv(target, torch.bfloat16, 1, 45 if "window" in how else 150, 150, 2, 1, 64)
    options, grad = hiding(target, how, 150), target.randn(*q.shape)
    keep = kept(q, k, **{name: value for name, value in options.items() if name != "softcap"})
    unseen = ~keep[0].any(0).any(0)
    k[:, unseen] = v[:, unseen] = 0
    expected = check_gradients(target, q, k, v, grad, **options)
    assert unseen.any() and not expected[1][:, unseen].any() and not expected[2][:, unseen].any()
    for poison in (math.nan, math.inf):
        k[:, unseen] = v[:, unseen] = poison
        assert_same(run_backward(target.lanewise.flash_attn_func, q, k, v, grad, **options), expected)


# Query offsets, key offsets, head size.
PACKINGS = {
    "documents": ([0, 1, 3, 68, 200], [0, 1, 3, 68, 200], 64),
    "uneven": ([0, 1, 71, 75], [0, 140, 170, 175], 128),
    "empty_sequences_64": ([0, 0, 9, 9, 12], [0, 7, 16, 20, 20], 64),
    "empty_sequences_256": ([0, 0, 9, 9, 12], [0, 7, 16, 20, 20], 256),
    "many_sequences": (list(range(0, 120, 3)), list(range(0, 200, 5)), 8),
}


@pytest.mark.parametrize(("query_offsets", "key_offsets", "head_size"), PACKINGS.values(), ids=PACKINGS)
def test_packed_sequences(target, query_offsets, key_offsets, head_size):
    qkv = packed_qkv(target, torch.bfloat16, query_offsets[-1], key_offsets[-1], head_size)
    check_varlen_gradients(target, *qkv, query_offsets, key_offsets, causal=True)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("hint", [1, 2**40])
def test_packed_sequences_with_every_option_and_wrong_hints(target, hint):
    qkv, offsets = packed_qkv(target, torch.float16, 140, 150, 24), ([0, 1, 3, 140], [0, 10, 12, 150])
    options = {"softmax_scale": 0.2, "window_size": (20, 4), "softcap": 4.0, "s_aux": target.randn(4)}
    check_varlen_gradients(target, *qkv, *offsets, hints=(hint, hint), **options)


@pytest.mark.parametrize("offsets", [([130, 131, 150], [140, 160, 190]), ([7], [3])], ids=["some", "all"])
def test_padding_around_packed_sequences_never_matters_and_gets_no_gradient(target, offsets):
    q, k, v = packed_qkv(target, torch.bfloat16, 290, 330)
    grad, sides = target.randn(*q.shape), (offsets[0], offsets[1], offsets[1], offsets[0])
    for tensor, side in zip((q, k, v, grad), sides, strict=True):
        tensor[: side[0]] = tensor[side[-1] :] = math.nan
    actual = check_varlen_gradients(target, q, k, v, *offsets, grad, s_aux=target.randn(4))
    for gradient, side in zip(actual[:3], sides, strict=False):
        assert not gradient[: side[0]].any() and not gradient[side[-1] :].any()


def test_a_neighbouring_sequence_never_matters(target):
    q, k, v = packed_qkv(target, torch.bfloat16, 60, 100)
    grad, packing = (
        target.randn(*q.shape),
        (target.tensor([0, 20, 41, 60]), target.tensor([0, 37, 80, 100]), 64, 64),
    )

    def outer_gradients():
        grad_q, *others = run_backward(target.lanewise.flash_attn_varlen_func, q, k, v, grad, *packing)
        return [grad_q[:20], grad_q[41:], *(x[:37] for x in others), *(x[80:] for x in others)]

    expected = outer_gradients()
    q[20:41] = grad[20:41] = k[37:80] = v[37:80] = math.nan
    assert_same(outer_gradients(), expected)


def test_bad_offsets_stay_in_bounds(target):
    q, k, v = map(layouts.embedded, packed_qkv(target, torch.bfloat16, 70, 100, 8))
    grad = layouts.embedded(target.randn(*q.shape))

    def run(*offsets):
        return run_backward(target.lanewise.flash_attn_varlen_func, q, k, v, grad, *offsets, 64, 64)

    wild = target.tensor([-5, 2, 2**40 + 1], torch.int64), target.tensor([-(2**40), 30, 2**32], torch.int64)
    assert_same(run(*wild), run(target.tensor([0, 2, 70]), target.tensor([0, 30, 100])))
    for _ in range(3):
        assert run(target.randint(-20, 90, 6), target.randint(-20, 120, 6))[1].shape == k.shape


@pytest.mark.parametrize("shape", [(0, 3, 5, 2, 1, 64), (2, 0, 5, 2, 1, 64), (2, 3, 0, 2, 1, 64)])
def test_empty_inputs_give_zero_gradients(target, shape):
    inputs = *random_qkv(target, torch.bfloat16, *shape), target.randn(2)
    q, k, v, sinks = inputs
    actual = run_backward(target.lanewise.flash_attn_func, q, k, v, torch.ones_like(q), s_aux=sinks)
    assert_same(list(actual), [torch.zeros_like(tensor) for tensor in inputs])


@pytest.mark.parametrize("layout", layouts.ALL)
def test_any_layout_gives_the_same_bits(target, layout):
    inputs = *random_qkv(target, torch.bfloat16, 2, 20, 70, 2, 1, 64), target.randn(2, 20, 2, 64)
    attend = target.lanewise.flash_attn_func
    assert_same(run_backward(attend, *map(layout, inputs)), run_backward(attend, *inputs, deterministic=True))


def test_usual_views_and_broadcast_gradients(target):
    q, k, v = target.randn(2, 70, 4, 64).split([2, 1, 1], dim=2)
    check_gradients(target, q, k, v, q.new_ones(()).expand_as(q), causal=True)
    check_gradients(target, q, k[:1].expand_as(k), v, target.randn(2, 2, 70, 64).transpose(1, 2), causal=True)


@pytest.mark.parametrize("dim", [0, 1, 2], ids=["batch", "token", "head"])
def test_offsets_past_32_bits(target, dim):
    inputs = *random_qkv(target, torch.bfloat16, 2, 20, 40, 2, 2, 8), target.randn(2, 20, 2, 8)
    expected = run_backward(target.lanewise.flash_attn_func, *inputs)
    for index, tensor in enumerate(inputs):
        spread = *inputs[:index], layouts.far_apart(tensor, dim), *inputs[index + 1 :]
        assert_same(run_backward(target.lanewise.flash_attn_func, *spread), expected)


def test_checkpointing_gives_the_same_gradients(native):
    inputs = *random_qkv(native, torch.bfloat16, 1, 20, 20, 2, 1, 64), native.randn(1, 20, 2, 64)
    attend = native.lanewise.flash_attn_func
    recomputed = run_backward(lambda *qkv: checkpoint(attend, *qkv, use_reentrant=False), *inputs)
    assert_same(recomputed, run_backward(attend, *inputs))


def test_a_mask_that_changed_since_the_forward_pass_is_noticed(native):
    q, k, v = random_qkv(native, torch.bfloat16, 1, 5, 5, 2, 1, 64)
    mask = native.randn(5, 5)
    out = native.lanewise.flash_attn_func(q.requires_grad_(), k, v, attn_mask=mask)
    mask.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_one_tensor_may_serve_as_several_arguments_when_compiled(cpu):
    x, offsets = cpu.randn(20, 2, 64).requires_grad_(), cpu.tensor([0, 7, 20])
    attend = cpu.lanewise.flash_attn_varlen_func

    def loss(x):
        return attend(x, x, x, offsets, offsets, 13, 13, causal=True).float().square().sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        *(torch.autograd.grad(f(x), x) for f in (compiled, loss)), rtol=0.02, atol=0.05
    )


FULL_SIZES = {
    "qwen3": ((1, 2048, 2048, 8, 2, 128), CAUSAL),
    "gpt_oss": ((2, 1024, 1024, 16, 2, 64), {"window_size": (127, 0)}),
    "wide_heads": ((2, 700, 1100, 4, 2, 256), {}),
    "batch_past_a_grid_dimension": ((66000, 2, 3, 2, 1, 8), {}),
    "heads_past_a_grid_dimension": ((1, 17, 3, 66000, 66000, 8), {}),
}


@pytest.mark.parametrize(("shape", "options"), FULL_SIZES.values(), ids=FULL_SIZES)
def test_full_size(gpu, dtype, shape, options):
    inputs = *random_qkv(gpu, dtype, *shape), gpu.randn(*shape[:2], shape[3], shape[5], dtype=dtype)
    options = {**options, "s_aux": gpu.randn(shape[3], dtype=torch.float32)}
    first = check_gradients(gpu, *inputs, **options)
    for _ in range(3):
        assert_same(run_backward(gpu.lanewise.flash_attn_func, *inputs, **options), first)


def test_full_size_documents(gpu, dtype):
    q, k, v = random_qkv(gpu, dtype, 1, 2048, 2048, 16, 2, 128)
    ids = gpu.randint(0, 5, 1, 2048).sort().values
    check_gradients(gpu, q, k, v, causal=True, doc_ids=ids)
    check_gradients(gpu, q, k, v, attn_mask=kept(q, k, causal=True, doc_ids=ids)[0, 0])
    offsets = [0, *ids[0].bincount().cumsum(0).tolist()]
    check_varlen_gradients(gpu, q[0], k[0], v[0], offsets, offsets, causal=True)


@pytest.mark.parametrize("causal", [False, True], ids=["both_ways", "causal"])
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_the_error_is_within_twice_that_of_torchs_flash_kernel(gpu, dtype, head_size, causal):
    inputs = (
        *random_qkv(gpu, dtype, 1, 1024, 1024, 4, 2, head_size),
        gpu.randn(1, 1024, 4, head_size, dtype=dtype),
    )

    def flash(*qkv):
        heads_first = (tensor.transpose(1, 2) for tensor in qkv)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True).transpose(
                1, 2
            )

    try:
        theirs = run_backward(flash, *inputs)
    except RuntimeError as error:
        if "No available kernel" not in str(error):
            raise
        pytest.skip("torch has no flash kernel for this card and head size")
    ours = run_backward(gpu.lanewise.flash_attn_func, *inputs, causal=causal)
    for mine, other, exact in zip(ours, theirs, batched_gradients(gpu, *inputs, causal=causal), strict=False):
        assert relative_error(mine, exact.value) <= 2 * relative_error(other, exact.value)


@pytest.mark.parametrize("packing", ["doc_ids", "cu_seqlens"])
def test_training_on_256k_packed_tokens_takes_linear_memory(gpu, packing):
    tokens, length = 1 << 18, 1 << 9
    q, k, v = random_qkv(gpu, torch.bfloat16, 1, tokens, tokens, 2, 1, 64)
    grad, results = gpu.randn(*q.shape), []
    positions = torch.arange(tokens + 1, device=gpu.device)
    ids, offsets = positions[None, :-1] // length, positions[::length].contiguous()

    def attend(q, k, v):
        if packing == "doc_ids":
            return gpu.lanewise.flash_attn_func(q, k, v, causal=True, doc_ids=ids)
        qkv = (tensor.squeeze(0) for tensor in (q, k, v))
        return gpu.lanewise.flash_attn_varlen_func(*qkv, offsets, offsets, length, length, causal=True)[None]

    peak = peak_bytes(lambda: results.extend(run_backward(attend, q, k, v, grad)))
    outputs = 2 * q.nbytes + k.nbytes + v.nbytes
    assert (
        peak - outputs < 2 * (k.nbytes + v.nbytes) * q.shape[2]
    )  # Room for f32 sums of each head's dK and dV.
    last = [tensor[:, -length:] for tensor in (q, k, v, grad)]
    for gradient, expected in zip(results, gradients(*last, q.dtype, causal=True), strict=False):
        assert_within(gradient[:, -length:], expected)


def size(draw, largest):
    """Small sizes are as likely as large ones."""
    return round(largest ** draw.random())


@pytest.mark.parametrize("seed", range(8))
def test_drawn_masks_keep_the_bound_on_each_gradients_norm(target, seed):
    draw = random.Random(seed)
    queries, dtype = size(draw, 150), draw.choice(list(target.dtypes.values()))
    keys, kv_heads = draw.choice([queries, 20 + size(draw, 200)]), size(draw, 2)
    heads = kv_heads * size(draw, 5)
    qkv = random_qkv(target, dtype, 2, queries, keys, heads, kv_heads, 8 * size(draw, 32))
    keep = random_keep(target, *(draw.choice([1, extent]) for extent in (2, heads, queries)), keys)
    options = {
        "causal": draw.random() < 0.5,
        "window_size": [draw.choice([-1, 4 + size(draw, 200)]) for _ in range(2)],
        "softcap": draw.choice([0.0, 0.0, 2.0]),
        "attn_mask": draw.choice([keep, additive(keep, dtype)]),
    }
    if keys == queries:
        options["doc_ids"] = target.randint(0, 3, 2, keys).sort().values
    check_attention(target, *qkv, **options)
    check_gradients(target, *qkv, **options)


@pytest.mark.parametrize("head_size", [264, 512])
def test_wide_heads_refuse_the_backward_pass(native, head_size):
    q, k, v = (each.requires_grad_() for each in random_qkv(native, torch.bfloat16, 1, 3, 3, 2, 1, head_size))
    offsets = native.tensor([0, 3])
    for out in (
        native.lanewise.flash_attn_func(q, k, v),
        native.lanewise.flash_attn_varlen_func(q[0], k[0], v[0], offsets, offsets, 3, 3),
    ):
        with pytest.raises(
            RuntimeError, match=f"head size of {head_size}, but the backward pass takes up to 256"
        ):
            out.sum().backward()
