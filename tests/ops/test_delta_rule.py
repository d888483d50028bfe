"""`gated_delta_rule`, against float64 and transformers' own torch code."""

import math

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from tests.support.bounds import Estimate, assert_same, assert_within
from tests.support.delta_rule import check_rule, recurrence, rule_arguments, rule_reference

each_form = pytest.mark.parametrize("tokens", [7, 75], ids=["recurrent", "chunked"])


@pytest.mark.parametrize("tokens", [1, 2, 8, 9, 32, 33, 130])
def test_lengths_around_a_step_and_a_chunk(target, dtype, tokens):
    check_rule(target, rule_arguments(target, dtype, 2, tokens))


@pytest.mark.parametrize("sizes", [(8, 8), (128, 128), (96, 200), (136, 72), (256, 8), (40, 512)], ids=str)
@pytest.mark.parametrize("tokens", [3, 35])
def test_head_sizes(target, dtype, sizes, tokens):
    check_rule(target, rule_arguments(target, dtype, 1, tokens, (1, 1), sizes))


@each_form
@pytest.mark.parametrize(
    "options",
    [
        {"heads": (2, 6)},
        {"use_qk_l2norm_in_kernel": False, "scale": -1.5},
        {"initial_state": None},
        {"output_final_state": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options(target, dtype, tokens, options):
    check_rule(target, rule_arguments(target, dtype, 1, tokens, **options))


@pytest.mark.parametrize(
    "offsets",
    [[0, 1, 2, 2, 9, 10], [0, 31, 32, 32, 97, 98, 140], [3, 4, 6], [35, 80, 101], [-5, 40, 2**31 - 1]],
    ids=["short", "long", "stray tokens, short", "stray tokens, long", "clamped"],
)
def test_packed_sequences(target, dtype, offsets):
    tokens = 10 if offsets[-1] <= 10 else 140
    check_rule(target, rule_arguments(target, dtype, 1, tokens, cu_seqlens=target.tensor(offsets)))


@each_form
def test_decreasing_offsets_stay_in_bounds(target, dtype, tokens):
    """The interpreter and the sanitizers check each access."""
    offsets = target.tensor([tokens, 1, tokens - 1, -7, 2**31 - 1, 2])
    arguments = rule_arguments(target, dtype, 1, tokens, cu_seqlens=offsets)
    state = target.lanewise.gated_delta_rule(**arguments)[1]
    assert_same(state[::2], arguments["initial_state"][::2])  # Those sequences are empty.


@each_form
def test_a_nan_stays_in_its_sequence(target, tokens):
    edge = tokens // 2
    arguments = rule_arguments(target, torch.bfloat16, 1, tokens, cu_seqlens=target.tensor([0, edge, tokens]))
    out, state = target.lanewise.gated_delta_rule(**arguments)
    for name in ("q", "k", "v", "g", "beta"):
        arguments[name][:, edge:] = math.nan
    spoiled_out, spoiled_state = target.lanewise.gated_delta_rule(**arguments)
    assert_same((spoiled_out[:, :edge], spoiled_state[0]), (out[:, :edge], state[0]))
    assert spoiled_out[:, edge:].isnan().all()


@each_form
@pytest.mark.parametrize("strong", [-20.0, -1e4, -1e30, -math.inf])
def test_weak_decays_beside_strong_ones(target, dtype, tokens, strong):
    arguments = rule_arguments(target, dtype, 1, tokens)
    arguments["g"][:, 2::11, 0] = arguments["g"][..., 1] = strong
    check_rule(target, arguments)


@each_form
@pytest.mark.parametrize("beta", [0.0, 1.0, 1.5])
def test_nearly_equal_keys(target, dtype, tokens, beta):
    """A chunk's triangle is then full of ones, and a series for its inverse would cancel ruinously."""
    arguments = rule_arguments(target, dtype, 1, tokens, decay=0.0)
    arguments["k"] = arguments["k"][:, :1] + 0.1 * arguments["k"]
    arguments["beta"].fill_(beta)
    check_rule(target, arguments)


@each_form
@pytest.mark.parametrize(("key_size", "value_size"), [(0.0, 1e3), (1e-3, 1e3), (1e4, 1e-2)])
def test_the_norm_makes_any_size_of_key_safe(target, dtype, tokens, key_size, value_size):
    arguments = rule_arguments(target, dtype, 1, tokens, initial_state=None)
    arguments["v"] *= value_size
    for name in "qk":
        arguments[name][:, 1::2] *= key_size
    check_rule(target, arguments)


def _in_segments(q, k, v, g, beta, state, length=250):
    """`recurrence` in few steps. A segment maps its first state S to A S + B, and so [0, I] to [B, A]."""
    q, k, v, g, beta = (x[0].unflatten(0, (-1, length)) for x in (q, k, v, g, beta))
    key_size, value_size = state.shape[2:]
    identity = torch.cat([torch.zeros_like(state[0, 0]), torch.eye(key_size)], 1).expand(len(q), 1, -1, -1)
    firsts = [state[0]]
    for each in recurrence(q, k, torch.cat([v, torch.zeros_like(k)], 3), g, beta, identity)[2][:-1]:
        firsts.append(each[..., value_size:] @ firsts[-1] + each[..., :value_size])
    out, sizes, states = recurrence(q, k, v, g, beta, torch.stack(firsts))
    return out.flatten(0, 1)[None], sizes.flatten(0, 1)[None], states[-1:]


def test_a_hundred_thousand_tokens_do_not_drift(target, dtype):
    """Decay and beta are so weak that the state remembers some 20,000 tokens."""
    arguments = rule_arguments(target, dtype, 1, 10_000 if target.card else 100_000, (1, 1), (16, 8), 3e-5)
    arguments["beta"] = arguments["beta"].float() * 1e-3
    check_rule(target, arguments, run=_in_segments)


@pytest.mark.parametrize(("batch", "tokens"), [(0, 5), (2, 0)])
def test_no_tokens_leave_the_state(target, batch, tokens):
    arguments = rule_arguments(target, torch.bfloat16, batch, tokens)
    assert_same(target.lanewise.gated_delta_rule(**arguments), (arguments["v"], arguments["initial_state"]))


def test_no_sequences_give_zeros(target):
    out, state = check_rule(
        target, rule_arguments(target, torch.bfloat16, 1, 9, cu_seqlens=target.tensor([4]))
    )
    assert not out.any() and len(state) == 0


@each_form
@pytest.mark.parametrize("theirs", ["torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"])
def test_transformers_agrees(native, dtype, tokens, theirs):
    arguments = rule_arguments(native, dtype, 2, tokens, (2, 2), (128, 128))
    results = native.lanewise.gated_delta_rule(**arguments)
    estimates = rule_reference(**arguments, rounds_to=dtype)
    expected = getattr(qwen, theirs)(*(arguments.pop(name).float() for name in "qkv"), **arguments)
    for result, value, estimate in zip(results, expected, estimates, strict=True):
        assert_within(result, Estimate(value.cpu().double(), estimate.slack))


def test_qwen_sizes(gpu, dtype):
    check_rule(gpu, rule_arguments(gpu, dtype, 1, 200, (16, 32), (128, 128)))
    check_rule(gpu, rule_arguments(gpu, dtype, 8, 1, (16, 32), (128, 128)))
