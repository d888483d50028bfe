"""What the decode step's ops do for Gemma 4 alone."""

import math

import pytest
import torch

from tests.support import decoder


@pytest.mark.parametrize("has_y", [False, True], ids=["one", "two"])
@pytest.mark.parametrize(("rows", "width"), [(1, 8), (3, 264), (8, 2816), (2, 8192)])
def test_post_norm(target, dtype, rows, width, has_y):
    scale = None if rows == 3 else dtype
    decoder.check_post_norm(target, decoder.post_norm_arguments(target, dtype, rows, width, scale, has_y))


def test_post_norm_keeps_its_rows_apart(target):
    arguments = decoder.post_norm_arguments(target, torch.float16, 3, 64, has_y=True)
    arguments["x"][0], arguments["y"][0] = 0, 60000
    clean = decoder.check_post_norm(target, arguments)
    arguments["y"][1, 5] = math.nan
    out = decoder.run(target, "post_norm", arguments)
    assert out[1].isnan().all() and out[::2].equal(clean[::2])


@pytest.mark.parametrize("weight_format", ["dense", "q8_0"])
def test_gelu(target, dtype, weight_format):
    arguments = decoder.gated_arguments(target, dtype, weight_format, 3, 288, 40)
    decoder.check_gated(target, arguments | {"activation": "gelu_tanh"})


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_router_with_scales_of_its_own(target, dtype, tokens):
    options = decoder.gemma_routing(target, dtype, 37, 288)
    arguments = decoder.experts_arguments(target, dtype, "dense", tokens, 3, 37, 288, 32, **options)
    decoder.check_experts(target, arguments)


@pytest.mark.parametrize("head_size", [48, 256, 512])
def test_normalized_values(target, dtype, head_size):
    options = {"norm": True, "angles": (2, head_size), "normalize_values": True}
    arguments = decoder.attention_arguments(target, dtype, 2, (2, 1), head_size, 20, (0, 9), **options)
    decoder.check_attention(target, arguments | {"v": 3 * arguments["v"]})
