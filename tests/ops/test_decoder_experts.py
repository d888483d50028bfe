"""A decode step's fused norm, router, experts and residual against float64."""

import math

import pytest
import torch

from tests.support import decoder, layouts
from tests.support.bounds import assert_same
from tests.support.decoder import check_experts, experts_arguments
from tests.support.moe import GPT_OSS
from tests.support.weights import FORMATS

each_renormalize = pytest.mark.parametrize("renormalize", [False, True])


@pytest.mark.parametrize("weight_format", FORMATS)
@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.kernels_ci
def test_each_format_with_every_option(target, dtype, weight_format, tokens):
    options = {"bias": dtype, "offset": 1.0, "scale": 0.22, **GPT_OSS}
    check_experts(target, experts_arguments(target, dtype, weight_format, tokens, 2, 6, 96, 32, **options))


# A block finds four experts' logits, and a warp sorts 32 rows. Rows of one slot are sorted from 5 tokens on.
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"),
    [
        (1, 1, 1),
        (8, 1, 1),
        (4, 1, 3),
        (5, 1, 4),
        (2, 5, 5),
        (3, 11, 33),
        (7, 3, 130),
        (1, 16, 511),
        (8, 16, 512),
    ],
)
def test_counts_of_tokens_slots_and_experts(target, tokens, top_k, experts):
    arguments = experts_arguments(target, torch.float16, "dense", tokens, top_k, experts, 32, 8)
    check_experts(target, arguments | {"renormalize": tokens % 2 == 0})


# The shared logit ends a block of the router, or has one to itself. Rows are summed eight slots at a time.
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "formats"),
    [(1, 2, 3, ("mxfp4", "dense")), (3, 10, 12, ("dense", "q8_0")), (8, 1, 5, ("transposed", "mxfp4"))],
    ids=str,
)
def test_a_shared_expert(target, dtype, tokens, top_k, experts, formats):
    options = {"bias": torch.float32, "offset": 1.0, "scale": 0.5}
    arguments = experts_arguments(target, dtype, formats[0], tokens, top_k, experts, 96, 32, **options)
    check_experts(target, decoder.with_shared_expert(target, arguments, formats[1], 64))


@pytest.mark.few_processors
@pytest.mark.parametrize("weight_format", ["dense", "transposed"])
def test_every_token_takes_every_expert(target, weight_format):
    check_experts(target, experts_arguments(target, torch.float16, weight_format, 8, 16, 16, 32, 8))


@pytest.mark.parametrize("hidden", [8, 1032, 4104, 16384])
def test_widths(target, hidden):
    """A thread takes 8 channels at a time, and a block has 128 to 512 threads."""
    check_experts(
        target, experts_arguments(target, torch.float16, "dense", 2, 1, 2, hidden, 8, renormalize=False)
    )


@each_renormalize
@pytest.mark.parametrize(
    "logits",
    [
        [0.0] * 10,
        [-1, -3, 2, -1, -5, -1, -4, -2, -1, -1],
        [-1, -0.0, -1, -1, -0.0, 0.0, -1, 0.0, 0.0, -1],
        [1 + i * 2.0**-15 for i in range(10)],
        [-math.inf, -math.inf, -6e4, -math.inf, 6e4, 6e4, -math.inf, 6e4, 6e4, 0],
    ],
    ids=["all", "negative", "signed zeros", "once rounded", "huge"],
)
def test_ties_go_to_the_lowest_expert(target, logits, renormalize):
    arguments = experts_arguments(target, torch.float16, "dense", 2, 3, 10, 32, 8, renormalize=renormalize)
    arguments["router"].zero_()
    check_experts(target, arguments | {"router_bias": target.tensor(logits, torch.float32)})


def test_f16_rows_with_huge_and_tiny_channels(target):
    arguments = experts_arguments(target, torch.float16, "dense", 3, 2, 5, 64, 8, epsilon=1e-12)
    x = arguments["x"]
    x[0] *= 60000 / x[0].abs().max().item()
    x[1] *= 1e-5
    check_experts(target, arguments)


@each_renormalize
def test_zeros_and_nan_stay_in_their_rows(target, dtype, renormalize):
    arguments = experts_arguments(target, dtype, "dense", 5, 2, 6, 64, 8, renormalize=renormalize)
    x = arguments["x"]
    x[0], x[2, 63], x[3, 0] = 0, math.nan, math.inf
    check_experts(target, arguments)


def test_unchosen_experts_are_not_read(target):
    arguments = experts_arguments(target, torch.float16, "dense", 3, 2, 6, 32, 8, bias=torch.float32)
    arguments["router"].zero_()
    arguments["router_bias"][[1, 4]] = 9
    for name in ("gate_up", "down", "gate_up_bias", "down_bias"):
        arguments[name][[0, 2, 3, 5]] = math.nan
    assert check_experts(target, arguments).isfinite().all()


def test_any_layout_of_a_router_that_is_not_transposed(target):
    arguments = experts_arguments(target, torch.bfloat16, "mxfp4", 2, 2, 5, 32, 32, bias=torch.float32)
    expected = decoder.run(target, "routed_experts", arguments)
    for layout in layouts.ALL:
        relaid = {key: layouts.relaid(layout, value) for key, value in arguments.items()}
        assert_same(decoder.run(target, "routed_experts", relaid), expected)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("tokens", [1, 8])
def test_a_real_layer_many_times_on_one_counter(gpu, dtype, tokens, is_shared):
    arguments = experts_arguments(gpu, dtype, "mxfp4", tokens, 8, 128, 2048, 768)
    arguments = decoder.with_shared_expert(gpu, arguments, "mxfp4", 512) if is_shared else arguments
    outputs = [decoder.run(gpu, "routed_experts", arguments) for _ in range(200)]
    assert_same(torch.stack(outputs), check_experts(gpu, arguments).expand(200, -1, -1))
