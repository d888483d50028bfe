"""The bounds are worth something only if they catch small faults. These plant some in exact results."""

import math
from dataclasses import replace

import pytest
import torch

from tests.support.attention import attention, random_qkv
from tests.support.bounds import Estimate, assert_within, product
from tests.support.moe import Layer


def assert_caught(faulty, estimate):
    assert_within(estimate.value.bfloat16(), estimate)
    with pytest.raises(AssertionError, match="out of bounds"):
        assert_within(faulty.bfloat16(), estimate)


def test_matmul_faults(cpu):
    x, weight = cpu.randn(1, 4096).double(), cpu.randn(4096, 33).double()
    estimate = product(x, weight)
    assert_caught(x[:, 1:] @ weight[1:], estimate)
    halves_rounded = (x[:, :2048] @ weight[:2048]).bfloat16() + (x[:, 2048:] @ weight[2048:]).bfloat16()
    assert_caught(halves_rounded, estimate)
    truncated = (estimate.value.float().view(torch.int32) & -65536).view(torch.float32)
    assert_caught(truncated, estimate)


def test_one_key_missed_among_a_thousand(cpu):
    q, k, v = random_qkv(cpu, torch.bfloat16, 1, 1, 1000, 4, 1, 64)
    estimate = attention(q, k, v, torch.bfloat16)[0]
    assert_caught(attention(q, k[:, 1:], v[:, 1:], torch.bfloat16)[0].value, estimate)


def test_experts_with_a_slightly_wrong_activation(cpu):
    layer = Layer.random(cpu, torch.bfloat16, "mxfp4", 4, 2, 3, 288, 160, activation="gpt_oss", limit=7.0)
    wrong, grad = replace(layer, options={**layer.options, "limit": 6.9}), cpu.randn(4, 288)
    assert_caught(wrong.estimate(torch.bfloat16).value, layer.estimate(torch.bfloat16))
    gradients = (each.estimate_gradients(grad, torch.bfloat16)[0] for each in (wrong, layer))
    assert_caught(next(gradients).value, next(gradients))


@pytest.mark.parametrize(
    ("got", "expected"),
    [(math.nan, 1.0), (1.0, math.nan), (math.inf, 1.0), (3e38, 1e40), (-math.inf, math.inf), (0.0, 1e-30)],
)
def test_special_values(got, expected):
    assert_caught(torch.tensor([got]), Estimate(torch.tensor([expected], dtype=torch.float64)))
