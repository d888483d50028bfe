"""Conversions to and from the planar formats, against the packages that define those formats."""

import importlib
import math

import gguf
import numpy as np
import pytest
import torch

from tests.support import layouts, planar
from tests.support.bounds import F32_ULP, Estimate, assert_same, assert_within

FLOATS = [torch.bfloat16, torch.float16, torch.float32]


def ggml_type(name):
    return gguf.GGMLQuantizationType[name.upper()]


def gguf_values(raw, name):
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(gguf.dequantize(raw.cpu().numpy(), ggml_type(name))).to(raw.device)


def test_the_tests_know_every_format(native):
    assert set(native.lanewise.functional.formats.FORMATS) == {*planar.ALL, "mxfp4"}


@pytest.mark.parametrize("name", [*planar.GGUF, "mxfp4"])
def test_any_bytes_give_ggufs_values(target, name):
    """Infinite and NaN scales included."""
    size, width = gguf.GGML_QUANT_SIZES[ggml_type(name)]
    raw = target.randint(0, 255, 2, 9, (3 if size == 256 else 11) * width, dtype=torch.uint8)
    if name == "mxfp4":
        raw.unflatten(-1, (-1, width))[..., 0].clamp_(
            2, 250
        )  # gguf's table is halved, which moves its range.
    weight = target.lanewise.from_gguf(layouts.followed_by_poison(raw), ggml_type(name))
    expected = gguf_values(raw, name)
    assert (weight.format, weight.shape) == (name, expected.shape)
    for dtype in FLOATS:
        assert_same(target.lanewise.dequantize(weight, dtype), expected.to(dtype))
    if name != "mxfp4":
        assert_same(planar.values_of(weight).float(), expected)


@pytest.mark.parametrize("name", planar.ALL)
def test_the_stored_layout(target, name):
    weight = planar.random_weight(target, name, 3, 5, planar.whole_blocks(name, 2336))
    assert_same(target.lanewise.dequantize(weight), planar.values_of(weight).bfloat16())
    format = target.lanewise.functional.formats.FORMATS[name]
    assert format.row_bytes(weight.shape[-1]) == (weight.codes.shape[-1], weight.scales.shape[-1])


@pytest.mark.parametrize("name", [*planar.GGUF, "mxfp4"])
@pytest.mark.parametrize("k", [256, 576, 2880, 4096])
def test_a_weight_is_within_six_percent_of_its_file(native, name, k):
    size, width = gguf.GGML_QUANT_SIZES[ggml_type(name)]
    raw = torch.zeros(2, k // size * width, dtype=torch.uint8, device=native.device)
    assert raw.nbytes <= native.lanewise.from_gguf(raw, int(ggml_type(name))).nbytes <= 1.06 * raw.nbytes


def test_padding_is_zero(target):
    weight = target.lanewise.from_gguf(planar.random_gguf("q5_0", 4, 96).to(target.device), 6)
    assert weight.codes.shape == (4, 64) and weight.scales.shape == (4, 8)
    assert not weight.codes[:, 60:].any() and not weight.scales[:, 6:].any()


@pytest.mark.parametrize("name", planar.KINDS)
def test_rows_stand_alone(native, name):
    weight, rows = planar.random_weight(native, name, 9, 256), native.tensor([[7, 0], [7, 3]])
    gathered = weight.map(lambda part: part[rows])
    assert_same(native.lanewise.dequantize(gathered), native.lanewise.dequantize(weight)[rows])
    assert weight.to("meta").codes.is_meta


@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_q8_0_has_llama_cpps_bytes(target, source):
    sizes = 2.0 ** target.randint(-26, 12, 2, 20, 1).float()
    weight = (target.randn(2, 20, 96, dtype=torch.float32) * sizes).to(source)
    weight[0, 0], weight[0, 1, :32] = 0, torch.arange(96, 128) - 0.5 * (torch.arange(32) < 31)
    raw = torch.from_numpy(gguf.quantize(weight.float().cpu().numpy(), ggml_type("q8_0")))
    expected = target.lanewise.from_gguf(raw.to(target.device), 8)
    assert_same(target.lanewise.quantize(weight, "q8_0")[:2], expected[:2])


@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_nvfp4_rounds_each_matrix_to_nearest(target, source):
    sizes = (
        2.0 ** target.randint(-12, 1, 3, 20, 6, 1).float()
        * target.tensor([1, 300, 2**-7], source)[:, None, None, None]
    )
    weight = (target.randn(3, 20, 6, 16, dtype=torch.float32) * sizes).to(source)
    packed = target.lanewise.quantize(weight.flatten(-2), "nvfp4")
    factor = weight.float().abs().amax((1, 2, 3), keepdim=True).cpu() / (6 * 448)
    scales = (weight.float().abs().amax(-1, keepdim=True).cpu() / 6 / factor).to(torch.float8_e4m3fn)
    assert_same(packed.scales[..., 4:10].cpu(), scales.view(torch.uint8)[..., 0])

    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double() * scales.double() * factor.double()
    nearest = (weight.cpu().double().abs()[..., None] - grid[..., None, :]).abs().amin(-1)
    errors = (planar.values_of(packed).cpu().view(weight.shape) - weight.cpu().double()).abs()
    assert (errors <= nearest + 4 * F32_ULP * weight.cpu().double().abs()).all()


@pytest.mark.parametrize("name", ["nvfp4", "q8_0", "mxfp4"])
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_what_is_not_finite_becomes_nan(target, name, bad):
    weight = target.randn(3, 2, 64)
    weight[1, 0, 5], weight[2] = bad, 0
    values = target.lanewise.dequantize(target.lanewise.quantize(weight, name))
    assert values[0].isfinite().all() and values[1, 0, 5].isnan() and not values[2].any()


def test_nvfp4_has_compressed_tensors_values(target):
    helpers = pytest.importorskip("compressed_tensors.compressors.nvfp4.helpers")
    codes, scales = (
        target.randint(0, 256, 5, 48, dtype=torch.uint8),
        target.randint(0, 256, 5, 6, dtype=torch.uint8),
    )
    scales = scales.where(scales & 127 != 127, 1)
    scales[4, 2] = 127
    factor = target.tensor(0.0123, torch.float32)
    weight = target.lanewise.functional.checkpoint_formats.from_nvfp4(codes, scales, factor)
    values = helpers.unpack_fp4_from_uint8(codes, 5, 96, torch.float32).double()
    expected = values * scales.view(torch.float8_e4m3fn).double().repeat_interleave(16, -1) * factor.double()
    expected[4] = math.nan
    assert_within(
        target.lanewise.dequantize(weight, torch.float32), Estimate(expected, F32_ULP * expected.abs())
    )


@pytest.mark.parametrize("scale", FLOATS, ids=str)
@pytest.mark.parametrize(("k", "group"), [(96, 32), (640, 128), (576, 192), (2560, 512), (2880, 2880)])
@pytest.mark.parametrize("is_symmetric", [False, True])
def test_int4_groups_of_any_size(native, scale, k, group, is_symmetric):
    codes, scales = (
        native.randint(0, 16, 2, 3, k, dtype=torch.uint8),
        native.randn(2, 3, k // group, dtype=scale),
    )
    zeros = None if is_symmetric else native.randint(0, 16, *scales.shape, dtype=torch.uint8)
    weight = native.lanewise.functional.checkpoint_formats.from_int4(codes, scales, zeros)
    steps = codes.float() - (8 if is_symmetric else zeros.repeat_interleave(group, -1))
    assert_same(
        native.lanewise.dequantize(weight, torch.float32), steps * scales.repeat_interleave(group, -1)
    )


@pytest.mark.parametrize("shape", [(0, 256), (3, 0), (0, 2, 256)])
def test_empty_weights(target, shape):
    for weight in (
        target.lanewise.quantize(target.randn(*shape), "nvfp4"),
        target.lanewise.from_gguf(planar.random_gguf("q6_k", *shape).to(target.device), 14),
    ):
        assert target.lanewise.dequantize(weight).shape == weight.shape == shape


@pytest.mark.parametrize("name", [*planar.GGUF, "nvfp4"])
@pytest.mark.parametrize("width", [32, 128, 256])
def test_runs_of_columns_are_reordered_exactly(native, name, width):
    permute_columns = importlib.import_module(
        f"{native.lanewise.__name__}.functional.columns"
    ).permute_columns
    weight, order = planar.random_weight(native, name, 5, 768), torch.randperm(768 // width)
    permuted = permute_columns(weight, order, width)
    if width == 32 and planar.block_size(name) == 256:
        assert permuted is None
        return
    expected = planar.values_of(weight).unflatten(1, (-1, width))[:, order].flatten(1)
    assert_same(planar.values_of(permuted), expected)
    x = torch.eye(768, device=native.device, dtype=torch.bfloat16)[100::97]  # Few enough rows for the GEMV.
    assert_same(native.lanewise.linear(x, permuted), expected.T[100::97].bfloat16())
