import math

import pytest
import torch

from tests.support import layouts
from tests.support.bounds import assert_same
from tests.support.matmul import check_q4_0
from tests.support.weights import random_q4_0

each_precision = pytest.mark.parametrize("int4", [False, True], ids=["w4a16", "w4a4"])
SHAPES = [
    (1, 1, 32),
    (1, 33, 2880),
    (2, 130, 96),
    (7, 16, 4128),
    (9, 33, 160),
    (17, 33, 1440),
    (33, 70, 32),
    (140, 136, 288),
]


@pytest.mark.few_processors
@each_precision
@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_matches_float64(target, dtype, m, n, k, int4):
    x, raw = (
        layouts.embedded(target.randn(m, k, dtype=dtype)),
        layouts.followed_by_poison(random_q4_0(target, n, k)),
    )
    check_q4_0(target, x, raw, target.randn(n, dtype=dtype) if n % 2 else None, int4)


@pytest.mark.kernels_ci
@each_precision
@pytest.mark.parametrize("leading", [(), (3, 7)], ids=str)
def test_leading_dimensions_and_an_f32_bias(target, dtype, leading, int4):
    check_q4_0(
        target,
        target.randn(*leading, 96, dtype=dtype),
        random_q4_0(target, 33, 96),
        target.randn(33, dtype=torch.float32),
        int4,
    )


@each_precision
@pytest.mark.parametrize("m", [4, 40])
def test_zeros_ties_and_nan_in_the_activations(target, m, int4):
    x = target.randn(m, 64)
    x[0, :32], x[1, :29], x[2, 40] = 0, torch.arange(-7, 7.5, 0.5), math.nan
    if int4:
        x[3, 0] = math.inf
    out = check_q4_0(target, x, random_q4_0(target, 20, 64), None, int4)
    assert out[:2].isfinite().all() and out[2].isnan().all()


@each_precision
@pytest.mark.parametrize("m", [1, 40])
def test_the_largest_and_smallest_steps(target, m, int4):
    raw = random_q4_0(target, 6, 32)
    raw[:, :2] = target.tensor([65504, -65504, 2.0**-24, -(2.0**-15), 0, math.nan], torch.float16)[
        :, None
    ].view(torch.uint8)
    for activations in (torch.bfloat16, torch.float16):
        # The GEMM kernel rounds weights to the activations' dtype, and f16 cannot hold the first two rows'.
        overflows = activations == torch.float16 and m > 8 and not int4
        check_q4_0(
            target, target.randn(m, 32, dtype=activations, std=2.0**-8), raw[2 * overflows :], None, int4
        )
        check_q4_0(target, target.randn(m, 32, dtype=activations, std=2.0**8), raw[2:], None, int4)


def test_float_activations_have_the_gradients_and_errors_of_linear(native):
    x, raw = native.randn(3, 64).requires_grad_(), random_q4_0(native, 5, 64)
    results = (
        native.lanewise.q4_0_matmul(x, raw),
        native.lanewise.linear(x, native.lanewise.from_gguf(raw, 2)),
    )
    assert_same(*((out, torch.autograd.grad(out.sum(), x)) for out in results))
    for bad in (raw[0], raw[:, :17], raw.half()):
        with pytest.raises(RuntimeError, match="q4_0_matmul: raw"):
            native.lanewise.q4_0_matmul(x, bad)


def test_four_bit_activations_cost_about_a_tenth(native):
    x, raw = native.randn(64, 1024), random_q4_0(native, 256, 1024)
    exact, lossy = (
        native.lanewise.q4_0_matmul(x, raw, int4_activations=flag).double() for flag in (False, True)
    )
    assert 0.09 < (lossy - exact).norm() / exact.norm() < 0.105


@each_precision
@pytest.mark.parametrize("m", [2, 40])
@pytest.mark.parametrize("layout", [*layouts.ALL, layouts.past_32_bits(0)])
def test_any_layout_gives_the_same_bits(target, m, layout, int4):
    inputs = target.randn(m, 96), random_q4_0(target, 33, 96), target.randn(33)
    expected = target.lanewise.q4_0_matmul(*inputs, int4_activations=int4)
    assert_same(target.lanewise.q4_0_matmul(*map(layout, inputs), int4_activations=int4), expected)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 5, 32), (3, 0, 32), (3, 5, 0)])
def test_empty_inputs(target, m, n, k):
    raw, bias = target.randint(0, 1, n, k // 32 * 18, dtype=torch.uint8), target.randn(n)
    assert_same(target.lanewise.q4_0_matmul(target.randn(m, k), raw, bias), bias.expand(m, n))


@each_precision
@pytest.mark.parametrize("m", [1, 512])
def test_full_size(gpu, m, int4):
    check_q4_0(gpu, gpu.randn(m, 2560), random_q4_0(gpu, 9728, 2560), None, int4)
