import math

import pytest
import torch

from tests.support import layouts
from tests.support.bounds import Estimate, assert_same, assert_within, product, sum_error
from tests.support.matmul import check_mxfp4, check_mxfp4_gradient, mxfp4_gradient
from tests.support.weights import random_mxfp4, values_of

# M, N, K. Up to 8 rows stream the weight, in tiles of 16 weight rows and runs of 256 to 4096 along K. More
# rows use tiles of 32, 64 or 128 of them by 128 or 256 weight rows, and split K when the tiles are few.
SHAPES = [
    (1, 1, 32),
    (1, 33, 96),
    (1, 16, 256),
    (1, 40, 2880),
    (1, 17, 4096),
    (1, 33, 4128),
    (1, 700, 512),
    (2, 33, 1440),
    (3, 20, 8480),
    (4, 48, 1024),
    (1, 25, 8224),
    (5, 97, 160),
    (7, 33, 32),
    (8, 130, 288),
    (9, 33, 96),
    (16, 128, 4128),
    (17, 33, 1440),
    (32, 257, 160),
    (33, 33, 32),
    (33, 136, 2880),
    (49, 385, 96),
    (64, 300, 224),
    (65, 129, 96),
    (100, 40, 2080),
    (128, 256, 128),
    (129, 520, 160),
    (257, 25, 544),
    (300, 264, 352),
]
each_regime = pytest.mark.parametrize("m", [1, 5, 20, 140])


def fenced_mxfp4(target, n, k):
    return layouts.relaid(layouts.followed_by_poison, random_mxfp4(target, n, k))


@pytest.mark.few_processors
@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_matches_float64(target, dtype, m, n, k):
    x = layouts.embedded(target.randn(m, k, dtype=dtype))
    check_mxfp4(target, x, fenced_mxfp4(target, n, k), target.randn(n, dtype=dtype) if n % 2 else None)


@pytest.mark.few_processors
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 1, 32), (1, 33, 96), (8, 2880, 64), (9, 130, 288), (33, 1441, 160), (64, 8, 544), (129, 200, 288)],
)
def test_gradient_matches_float64(target, dtype, m, n, k):
    check_mxfp4_gradient(
        target, layouts.embedded(target.randn(m, n, dtype=dtype)), fenced_mxfp4(target, n, k)
    )


@pytest.mark.kernels_ci
@pytest.mark.parametrize("m", [1, 3, 19])
def test_odd_sizes(target, dtype, m):
    weight = fenced_mxfp4(target, 33, 160)
    check_mxfp4_gradient(
        target, check_mxfp4(target, target.randn(m, 160, dtype=dtype), weight, target.randn(33)), weight
    )


@pytest.mark.parametrize("leading", [(), (2, 3), (3, 2, 4)], ids=str)
@pytest.mark.parametrize("bias_type", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_leading_dimensions_and_bias(target, leading, bias_type):
    x, weight = target.randn(*leading, 96), random_mxfp4(target, 33, 96)
    bias, grad = target.randn(33, dtype=bias_type), target.randn(*leading, 33)
    check_mxfp4(target, x, weight, bias)
    inputs = x.requires_grad_(), bias.requires_grad_()
    grad_x, grad_bias = torch.autograd.grad(target.lanewise.mxfp4_matmul(x, weight, bias), inputs, grad)
    assert (grad_x.dtype, grad_bias.dtype) == (x.dtype, bias_type)
    assert_within(grad_x, product(grad.double(), values_of(weight)))
    rows = grad.double().reshape(-1, 33)
    assert_within(grad_bias, Estimate(rows.sum(0), sum_error(len(rows)) * rows.abs().sum(0)))


def every_scale(target):
    """Row e has scale byte e in its middle block, and zeros elsewhere. No weight overflows f32."""
    blocks, scales = random_mxfp4(target, 256, 96)
    blocks[:, 0::2] = 0
    blocks[253:] &= 0xBB
    scales[:, 1] = torch.arange(256)
    return blocks, scales


@each_regime
def test_every_scale_byte(target, dtype, m):
    blocks, scales = every_scale(target)
    small, large = (2.0**-9, 2.0**12) if dtype == torch.float16 else (2.0**-20, 2.0**60)
    out = check_mxfp4(target, target.randn(m, 96, dtype=dtype, std=small), (blocks, scales))
    assert out[:, 255].isnan().all()
    check_mxfp4(target, target.randn(m, 96, dtype=dtype, std=large), (blocks[:128], scales[:128]))


@each_regime
def test_tiny_activations_under_huge_scales(target, m):
    blocks, scales = random_mxfp4(target, 20, 160)
    check_mxfp4(target, target.randn(m, 160, std=2.0**-110), (blocks, scales + 110))


@pytest.mark.parametrize("m", [1, 40, 140])
def test_a_few_large_scales_leave_the_other_outputs_alone(target, m):
    """Warps decode scales above 128 another way. Here each stage has them in different warps."""
    blocks, scales = random_mxfp4(target, 256, 1024)
    for stage in range(8):
        scales[32 * stage + 5 :: 96, 4 * stage + 1] = 131
    check_mxfp4(target, target.randn(m, 1024), (blocks, scales))


@pytest.mark.parametrize("m", [1, 40])
def test_gradient_under_every_scale_byte(target, dtype, m):
    blocks, scales = random_mxfp4(target, 8, 256 * 32)
    blocks[:, 253:] &= 0xBB
    scales[:] = torch.arange(256)
    small, large = (2.0**-9, 2.0**12) if dtype == torch.float16 else (2.0**-20, 2.0**60)
    check_mxfp4_gradient(target, target.randn(m, 8, dtype=dtype, std=small), (blocks, scales))
    check_mxfp4_gradient(
        target, target.randn(m, 8, dtype=dtype, std=large), (blocks[:, :128], scales[:, :128])
    )


# Powers of two for scales outside f16's range, and for the activations that bring each product back into it.
MIXED_EXPONENTS = torch.tensor([[18, -12], [-26, 13], [0, 0], [-17, 13], [16, -13]])


@each_regime
def test_scales_beyond_f16_mixed_within_a_row(target, m):
    blocks, scales = random_mxfp4(target, 40, 320)
    scale_exponents, x_exponents = MIXED_EXPONENTS.repeat(2, 1).T.to(target.device)
    scales[:] = 127 + scale_exponents
    x = (target.randn(m, 10, 32, dtype=torch.float32) * 2.0 ** x_exponents[:, None]).half()
    check_mxfp4(target, x.flatten(1), (blocks, scales))
    # With the large products gone, only the small scales are left to give the result.
    x[:, scale_exponents >= 0] = 0
    scales[:, 0] = 230
    check_mxfp4(target, x.flatten(1), (blocks, scales))


@pytest.mark.parametrize("m", [1, 40])
def test_gradient_under_scales_beyond_f16_mixed_within_a_column(target, m):
    blocks, scales = random_mxfp4(target, 40, 64)
    scale_exponents, grad_exponents = MIXED_EXPONENTS.repeat(8, 1).T.to(target.device)
    scales[:] = 127 + scale_exponents[:, None]
    grad = (target.randn(m, 40, dtype=torch.float32) * 2.0**grad_exponents).half()
    check_mxfp4_gradient(target, grad, (blocks, scales))
    check_mxfp4_gradient(target, grad * (scale_exponents < 0), (blocks, scales))


@each_regime
def test_nan_reaches_only_its_own_row_or_column(target, dtype, m):
    x, (blocks, scales) = target.randn(m + 1, 160, dtype=dtype), random_mxfp4(target, 40, 160)
    x[0, 159], scales[17, 0], blocks[17, 0] = math.nan, 255, 0
    out = check_mxfp4(target, x, (blocks, scales))
    assert out.isnan().sum() == 40 + m


@each_regime
@pytest.mark.parametrize("layout", layouts.ALL)
def test_any_layout_gives_the_same_bits(target, m, layout):
    x, (blocks, scales), bias = target.randn(m, 96), random_mxfp4(target, 33, 96), target.randn(33)
    expected = target.lanewise.mxfp4_matmul(x, (blocks, scales), bias)
    for shaped in (blocks, blocks.flatten(1)):
        weight = layout(shaped), layout(scales)
        assert_same(target.lanewise.mxfp4_matmul(layout(x), weight, layout(bias)), expected)
    assert_same(
        mxfp4_gradient(target, layout(expected), weight), mxfp4_gradient(target, expected, (blocks, scales))
    )


@each_regime
def test_broadcast_rows(target, m):
    blocks, scales = random_mxfp4(target, 40, 96)
    check_mxfp4(target, target.randn(1, 96).expand(m, 96), (blocks, scales[:1].expand_as(scales)))
    check_mxfp4(target, target.randn(3, m, 96).transpose(0, 1), (blocks[:1].expand_as(blocks), scales))
    check_mxfp4_gradient(target, target.randn(1, 1).expand(m, 40), (blocks, scales))


@pytest.mark.parametrize("m", [3, 70])
def test_offsets_past_32_bits(target, m):
    x, (blocks, scales) = target.randn(m, 64), random_mxfp4(target, 20, 64)
    expected = target.lanewise.mxfp4_matmul(x, (blocks, scales))
    assert_same(target.lanewise.mxfp4_matmul(layouts.far_apart(x, 0), (blocks, scales)), expected)
    assert_same(target.lanewise.mxfp4_matmul(x, (layouts.far_apart(blocks, 0), scales)), expected)
    assert_same(target.lanewise.mxfp4_matmul(x, (blocks, layouts.far_apart(scales, 0))), expected)


@pytest.mark.kernels_ci
@pytest.mark.parametrize(("m", "n", "k"), [(0, 5, 32), (3, 0, 32), (3, 5, 0)])
def test_empty_inputs(target, m, n, k):
    x, weight = target.randn(m, k), random_mxfp4(target, n, k)
    check_mxfp4(target, x, weight)
    check_mxfp4(target, x, weight, target.randn(n, dtype=torch.float32))
    check_mxfp4_gradient(target, target.randn(m, n), weight)


@pytest.mark.parametrize("m", [1, 8, 16, 45, 64, 100, 512, 4096])
@pytest.mark.parametrize(
    ("n", "k", "dtype"),
    [(14336, 4096, torch.bfloat16), (2880, 2880, torch.bfloat16), (2560, 9728, torch.float16)],
    ids=str,
)
def test_full_size(gpu, dtype, m, n, k):
    x, weight, bias = gpu.randn(m, k, dtype=dtype), random_mxfp4(gpu, n, k), gpu.randn(n)
    out = check_mxfp4(gpu, x, weight, bias)
    for _ in range(3):
        assert torch.equal(gpu.lanewise.mxfp4_matmul(x, weight, bias), out)
    check_mxfp4_gradient(gpu, out, weight)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1_100_000, 32), (8_500_000, 8, 32), (2, 16, 1 << 20)])
def test_sizes_past_a_grid_dimension(gpu, m, n, k):
    check_mxfp4(gpu, gpu.randn(m, k), random_mxfp4(gpu, n, k))
