import math

import pytest
import torch

from tests.support import layouts
from tests.support.bounds import assert_same
from tests.support.weights import E2M1, random_mxfp4, values_of

each_float = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
COUNTING_BYTES = [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2


def quantized(weight):
    """The standard's rule, by search: the nearest code, and the even one of two."""
    values = weight.double().unflatten(-1, (-1, 32))
    largest = values.abs().amax(-1, keepdim=True)
    exponents = torch.where(largest == 0, -127, (largest.frexp().exponent - 3).clamp(min=-127))
    even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    distances = (values.abs() / 2.0 ** exponents.double())[..., None] - torch.tensor(E2M1)[even_first]
    codes = (even_first[distances.abs().argmin(-1)] + 8 * values.signbit()) * largest.isfinite()
    scales = torch.where(largest.isfinite(), exponents + 127, 255)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).byte(), scales[..., 0].byte()


def check_quantize(target, weight):
    assert_same(tuple(target.lanewise.mxfp4_quantize(weight.to(target.device))), quantized(weight))


@pytest.mark.kernels_ci
@each_float
@pytest.mark.parametrize("shape", [(1, 32), (33, 96), (3, 5, 2880)], ids=str)
def test_quantize_follows_the_standard(target, dtype, shape):
    check_quantize(target, (torch.randn(shape) * 4.0 ** torch.randint(-3, 4, (*shape[:-1], 1))).to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_quantize_every_16_bit_value(target, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    check_quantize(target, values.view(-1, 32))
    check_quantize(target, values.view(-1, 32, 32).mT.reshape(-1, 32))


def test_quantize_ties_and_their_neighbours_at_every_exponent(target):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 7.0])
    block = torch.cat([ties, -ties, ties.nextafter(ties * 0), ties.nextafter(ties * 2)])
    check_quantize(target, (block.double() * 2.0 ** torch.arange(-150, 126).double()[:, None]).float())
    rounded = values_of(target.lanewise.mxfp4_quantize(block[None].to(target.device)))
    assert rounded[0, :8].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


@each_float
def test_quantize_zeros_nan_and_infinity(target, dtype):
    weight = target.randn(4, 64, dtype=dtype)
    weight[0, :32], weight[1, 31], weight[2, 0], weight[3, 9] = 0, math.nan, math.inf, -math.inf
    packed = target.lanewise.mxfp4_quantize(weight)
    assert packed.scales[:, 0].tolist() == [0, 255, 255, 255]
    assert_same(tuple(packed), quantized(weight.cpu()))


@pytest.mark.kernels_ci
@each_float
def test_dequantize_every_code_under_every_scale(target, dtype):
    weight = (
        target.tensor([[COUNTING_BYTES]] * 256, torch.uint8),
        target.tensor(range(256), torch.uint8)[:, None],
    )
    values, expected = target.lanewise.mxfp4_dequantize(weight, dtype), values_of(weight).to(dtype)
    assert_same(values, expected)
    assert_same(values[:255].signbit(), expected[:255].signbit())


@each_float
def test_dequantized_values_quantize_to_themselves(target, dtype):
    weight = random_mxfp4(target, 3, 37, 160)
    values = target.lanewise.mxfp4_dequantize(weight, dtype)
    assert_same(values, values_of(weight).to(dtype))
    assert_same(target.lanewise.mxfp4_dequantize(target.lanewise.mxfp4_quantize(values), dtype), values)


@pytest.mark.kernels_ci
def test_gguf_pairs_element_j_with_j_plus_16(target):
    weight = target.lanewise.mxfp4_from_gguf(target.tensor([[128, *COUNTING_BYTES]], torch.uint8))
    assert (
        values_of(weight)[0].tolist() == [0, 2, 4, 8, 0, -2, -4, -8] * 2 + [1, 3, 6, 12, -1, -3, -6, -12] * 2
    )


@pytest.mark.parametrize("shape", [(1, 17), (33, 90 * 17), (2, 5, 3 * 17)], ids=str)
def test_gguf_round_trip_keeps_every_byte(target, shape):
    raw = target.randint(0, 256, *shape, dtype=torch.uint8)
    weight = target.lanewise.mxfp4_from_gguf(raw)
    assert weight.blocks.shape == (*shape[:-1], shape[-1] // 17, 16)
    assert_same(target.lanewise.mxfp4_to_gguf(weight), raw)


@pytest.mark.parametrize("layout", layouts.ALL)
def test_any_layout_gives_the_same_bits(target, layout):
    lanewise, dense = target.lanewise, target.randn(2, 5, 96)
    packed = lanewise.mxfp4_quantize(dense)
    raw = lanewise.mxfp4_to_gguf(packed)
    for convert, source in (
        (lanewise.mxfp4_quantize, dense),
        (lanewise.mxfp4_dequantize, packed),
        (lanewise.mxfp4_to_gguf, packed),
        (lanewise.mxfp4_from_gguf, raw),
    ):
        assert_same(convert(layouts.relaid(layout, source)), convert(source))


@pytest.mark.parametrize(
    ("block_type", "scale_type"),
    [
        (torch.int8, torch.uint8),
        (torch.int8, torch.float8_e8m0fnu),
        (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu),
    ],
    ids=str,
)
def test_other_checkpoints_spell_the_same_bytes(native, block_type, scale_type):
    lanewise, weight = native.lanewise, random_mxfp4(native, 3, 8, 64)
    blocks, scales = weight[0].flatten(-2).view(block_type), weight[1].view(scale_type)
    x, ids = native.randn(2, 64), native.tensor([[0], [2]])
    assert_same(lanewise.mxfp4_dequantize([blocks, scales]), lanewise.mxfp4_dequantize(weight))
    assert_same(lanewise.expert_matmul(x, ids, (blocks, scales)), lanewise.expert_matmul(x, ids, weight))
    assert_same(
        lanewise.mxfp4_matmul(x, (blocks[1], scales[1])),
        lanewise.mxfp4_matmul(x, (weight[0][1], weight[1][1])),
    )


@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0, 2, 64)], ids=str)
def test_empty_inputs(target, shape):
    lanewise = target.lanewise
    packed = lanewise.mxfp4_from_gguf(lanewise.mxfp4_to_gguf(lanewise.mxfp4_quantize(target.randn(*shape))))
    assert lanewise.mxfp4_dequantize(packed).shape == shape


def test_more_than_2_to_the_31_elements(gpu):
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB of free GPU memory")
    lanewise, tile = gpu.lanewise, gpu.lanewise.mxfp4_dequantize(random_mxfp4(gpu, 257, 4096))
    packed = lanewise.mxfp4_quantize(tile.repeat(2048, 1, 1))
    values = lanewise.mxfp4_dequantize(lanewise.mxfp4_from_gguf(lanewise.mxfp4_to_gguf(packed)))
    assert all(torch.equal(values[index], tile) for index in (0, 1024, 2047))
