"""Edges of the CPU's GEMV for packed weights, where AVX2 writes one row of inputs as integer digits."""

import math

import pytest
import torch

from tests.support import planar, targets
from tests.support.bounds import assert_same, assert_within, product
from tests.support.weights import random_mxfp4, values_of


@pytest.fixture(params=targets.cpus(), ids=lambda target: target.name)
def isa(request):
    torch.default_generator.manual_seed(0)
    with request.param.active(poison=True):
        yield request.param


def random_weight(isa, name, n, k):
    if name == "mxfp4":
        return random_mxfp4(isa, n, k)
    return planar.random_weight(isa, name, n, planar.whole_blocks(name, k))


def check(isa, x, weight):
    assert_within(isa.lanewise.linear(x, weight), product(x.double(), values_of(weight).T))


@pytest.mark.parametrize("name", ["mxfp4", *planar.VARIED])
@pytest.mark.parametrize(("m", "k"), [(1, 256), (1, 288), (1, 5152), (1, 9248), (2, 8224)])
def test_rows_of_several_passes(isa, name, m, k):
    weight = random_weight(isa, name, 5, k)
    check(isa, isa.randn(m, values_of(weight).shape[1], dtype=torch.bfloat16), weight)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "q3_k", "q4_0", "q5_0", "q6_k", "q8_0"])
@pytest.mark.parametrize(
    ("dtype", "least", "most"), [(torch.bfloat16, -99, 63), (torch.float16, -13, 14)], ids=["bf16", "f16"]
)
def test_large_inputs_cost_their_small_neighbours_no_bit(isa, name, dtype, least, most):
    """The large ones meet weights of zero, so the small ones make the whole result."""
    weight = random_weight(isa, name, 1, 5120)
    values = values_of(weight)
    exponents = torch.where(values == 0, torch.randint(least, most + 1, values.shape), least)
    check(isa, ((1 + 0.98 * torch.rand(values.shape)) * 2.0**exponents).to(dtype), weight)


@pytest.mark.parametrize("name", ["nvfp4", "q3_k", "q4_0", "q5_0", "q6_k"])
@pytest.mark.parametrize("byte", [0x00, 0x77, 0xFF])
def test_equal_codes_times_each_mantissa_do_not_overflow(isa, name, byte):
    weight = random_weight(isa, name, 2, 256)
    weight.codes.fill_(byte)
    x = (torch.arange(-255, -127) / 128).bfloat16()[:, None].repeat(1, 256)
    out = torch.stack([isa.lanewise.linear(row, weight) for row in x])
    assert_within(out, product(x.double(), values_of(weight).T))


@pytest.mark.parametrize("name", planar.KINDS)
@pytest.mark.parametrize("m", [1, 3])
@pytest.mark.parametrize("std", [2.0**-112, 2.0**110])
def test_inputs_near_the_ends_of_f32(isa, name, m, std):
    check(isa, isa.randn(m, 256, dtype=torch.bfloat16, std=std), random_weight(isa, name, 9, 256))


@pytest.mark.parametrize("name", ["mxfp4", *planar.KINDS])
def test_an_infinite_input_keeps_its_sign(isa, name):
    x, weight = isa.randn(1, 256, dtype=torch.bfloat16), random_weight(isa, name, 40, 256)
    x[0, 77] = math.inf
    assert_same(isa.lanewise.linear(x, weight)[0], (values_of(weight)[:, 77] * math.inf).bfloat16())
