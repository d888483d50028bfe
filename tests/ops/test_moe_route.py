import math

import pytest
import torch

from tests.support import layouts
from tests.support.bounds import assert_same
from tests.support.routing import best, check_route, route

# Experts, top_k, options. A true "bias" stands for a random one.
ROUTERS = {
    "qwen3": (128, 8, {}),
    "gpt_oss": (32, 4, {}),
    "plain_softmax": (60, 4, {"renormalize": False}),
    "deepseek_v3": (
        256,
        8,
        {"scoring": "sigmoid", "bias": True, "num_groups": 8, "top_groups": 4, "scale": 2.5},
    ),
    "deepseek_v4": (256, 6, {"scoring": "sqrt_softplus", "bias": True, "scale": 1.5}),
    "zaya": (17, 1, {"bias": True, "renormalize": False}),
    "raw_sigmoid": (33, 33, {"scoring": "sigmoid", "renormalize": False, "scale": -2.0}),
    "raw_sqrt_softplus": (20, 7, {"scoring": "sqrt_softplus", "renormalize": False}),
    "one_expert": (1, 1, {}),
    "groups_of_two": (96, 5, {"scoring": "sigmoid", "bias": True, "num_groups": 48, "top_groups": 3}),
    "wide_groups": (300, 100, {"bias": True, "num_groups": 3, "top_groups": 1}),
    "600_experts": (600, 10, {"scoring": "sigmoid"}),
    "most_experts": (4096, 40, {}),
}
each_scoring = pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])


@pytest.mark.parametrize("logits_type", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("experts", "top_k", "options"), ROUTERS.values(), ids=ROUTERS)
def test_matches_float64(target, experts, top_k, options, logits_type):
    if options.get("bias"):
        options = {**options, "bias": target.randn(experts, dtype=logits_type, std=0.1)}
    check_route(
        target, layouts.embedded(target.randn(11, experts, dtype=logits_type, std=2.0)), top_k, **options
    )


@pytest.mark.kernels_ci
@each_scoring
@pytest.mark.parametrize("tokens", [1, 67])
def test_selection_and_given_ids(target, scoring, tokens):
    logits = target.randn(tokens, 40, dtype=torch.float32)
    check_route(target, logits, 3, scoring=scoring)
    ids = target.randint(-2, 42, tokens, 4, dtype=torch.int64)
    ids[0] = target.tensor([7, 7, 2**32 + 1, 39], torch.int64)
    ids[1::9] = -1
    for renormalize in (True, False):
        check_route(target, logits, 4, scoring=scoring, ids=ids, renormalize=renormalize, scale=1.5)


def test_groups_without_a_bias(target):
    check_route(
        target, target.randn(9, 64, dtype=torch.float32), 6, scoring="sigmoid", num_groups=4, top_groups=2
    )


@each_scoring
def test_ties_go_to_the_lowest_index(target, scoring):
    logits = target.randint(-1, 2, 6, 70).float()
    logits[0], logits[1], logits[1, ::2] = 1.0, 0.0, -0.0
    bias = torch.zeros_like(logits[0])
    for options in ({}, {"bias": bias}):
        assert_same(
            target.lanewise.moe_route(logits, 40, scoring=scoring, **options)[0], best(logits, 40).int()
        )
    ids, _ = target.lanewise.moe_route(logits[:2], 12, scoring=scoring, bias=bias, num_groups=7, top_groups=2)
    assert ids.tolist() == [list(range(12))] * 2


@each_scoring
def test_saturated_scores_keep_the_order_of_their_logits(target, scoring):
    logits = target.tensor([[-300.0, 30.0, 500.0, -200.0, 40.0]], torch.float32)
    ids, weights = target.lanewise.moe_route(logits, 5, scoring=scoring)
    assert ids.tolist() == [[2, 4, 1, 3, 0]]
    torch.testing.assert_close(weights, route(logits, 5, scoring)[1].float())


@each_scoring
@pytest.mark.parametrize("steering", ["none", "bias", "groups"])
def test_nan_and_infinite_logits_give_distinct_ids_in_range(target, scoring, steering):
    clean = target.randn(7, 32, dtype=torch.float32)
    logits = clean.clone()
    logits[0], logits[1], logits[2, 0], logits[3, 5], logits[4, :30] = (
        math.nan,
        -math.inf,
        math.nan,
        math.inf,
        math.nan,
    )
    options = {"scoring": scoring} if steering == "none" else {"scoring": scoring, "bias": target.randn(32)}
    if steering == "groups":
        options.update(num_groups=4, top_groups=2)
    ids, weights = target.lanewise.moe_route(logits, 4, **options)
    assert all(len(set(row)) == 4 and set(row) <= set(range(32)) for row in ids.tolist())
    assert_same((ids[5:], weights[5:]), target.lanewise.moe_route(clean[5:], 4, **options))
    if steering == "none":
        assert_same(ids, best(logits, 4).int())


@pytest.mark.parametrize("layout", [*layouts.ALL, layouts.past_32_bits(0)])
def test_any_layout_gives_the_same_bits(target, layout):
    logits, bias, ids = target.randn(5, 33), target.randn(33), target.randint(0, 33, 5, 3)
    moe_route = target.lanewise.moe_route
    assert_same(moe_route(layout(logits), 3, bias=layout(bias)), moe_route(logits, 3, bias=bias))
    assert_same(moe_route(logits, 3, ids=layout(ids)), moe_route(logits, 3, ids=ids))


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (3, 0)])
def test_empty_inputs(target, tokens, top_k):
    check_route(target, target.randn(tokens, 8), top_k)


def test_full_size(gpu):
    check_route(gpu, gpu.randn(300_000, 128), 8)
