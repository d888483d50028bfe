"""A decode step's fused projections against float64."""

import math

import pytest
import torch

from tests.support import decoder, layouts
from tests.support.bounds import assert_same
from tests.support.decoder import (
    check_gated,
    check_qkv,
    check_residual,
    gated_arguments,
    qkv_arguments,
    residual_arguments,
)

each_format = pytest.mark.parametrize("weight_format", ["dense", "mxfp4"])
# (rows, K). A warp takes 256 of K, and a block up to 4096 in a pass. RDNA3 splits 3328 into two passes too.
EDGES = [
    (1, 32),
    (2, 224),
    (3, 256),
    (4, 288),
    (5, 2880),
    (6, 3328),
    (7, 4096),
    (8, 4128),
    (2, 8224),
    (8, 16384),
]


def check_all(target, dtype, weight_format, rows, k, n, bias=None, offset=0.0):
    check_qkv(target, qkv_arguments(target, dtype, weight_format, rows, k, (n, 3, 16), bias, offset))
    check_gated(target, gated_arguments(target, dtype, weight_format, rows, k, n, offset))
    check_residual(
        target, residual_arguments(target, dtype, weight_format, rows, k, n, bias, 1 - 1.25 * offset)
    )


@each_format
@pytest.mark.kernels_ci
def test_biases_offset_and_scale(target, dtype, weight_format):
    check_all(target, dtype, weight_format, 3, 544, 37, bias=dtype, offset=1.0)


@pytest.mark.parametrize(
    "formats",
    [("dense", "dense"), ("q6_k", "q4_k", "q8_0", "q4_k"), ("q8_0", "mxfp4", "dense", "dense")],
    ids=str,
)
def test_a_delta_net_s_inputs(target, dtype, formats):
    sizes = (70, 33, 4, 4)[: len(formats)]
    decoder.check_qkvz(target, decoder.qkvz_arguments(target, dtype, formats, 2, 512, sizes, 1.0))


@pytest.mark.parametrize(
    ("weight_format", "rows", "k", "head_size"),
    [("dense", 3, 264, 24), ("q4_k", 1, 512, 256), ("mxfp4", 8, 4128, 32)],
)
def test_a_gate_on_the_inputs(target, dtype, weight_format, rows, k, head_size):
    check_residual(target, residual_arguments(target, dtype, weight_format, rows, k, 17, head_size=head_size))


@each_format
def test_rows_and_edges_of_k(target, dtype, weight_format):
    for rows, k in EDGES:
        check_all(target, dtype, weight_format, rows, k, 17 if k < 4096 else 5)


def test_dense_rows_that_end_within_a_block_of_32(target, dtype):
    for k in (8, 248, 264, 4104):
        check_all(target, dtype, "dense", 2, k, 9, bias=torch.float32)


@each_format
def test_edges_of_n(target, weight_format):
    for n in (1, 7, 8, 15, 16, 33):
        check_all(target, torch.float16, weight_format, 2, 64, n, bias=torch.bfloat16)


@each_format
@pytest.mark.few_processors
@pytest.mark.parametrize(("rows", "k", "n"), [(1, 32, 2601), (8, 64, 1601), (8, 4128, 151)])
def test_a_block_takes_several_segments(target, weight_format, rows, k, n):
    check_all(target, torch.float16, weight_format, rows, k, n, bias=torch.float32)


@pytest.mark.few_processors
@pytest.mark.parametrize("sizes", [(1, 1, 700), (1, 700, 1), (333, 333, 333)], ids=str)
def test_each_matrix_gets_its_share_of_the_blocks(target, sizes):
    check_qkv(target, qkv_arguments(target, torch.float16, "mxfp4", 2, 96, sizes, bias=torch.float16))


def with_norm(target, dtype, weight_format, rows, k):
    yield check_qkv, qkv_arguments(target, dtype, weight_format, rows, k, (17, 2, 2))
    yield check_gated, gated_arguments(target, dtype, weight_format, rows, k, 17)


@each_format
def test_f16_rows_with_huge_and_tiny_channels(target, weight_format):
    """x times the norm's weight would overflow, or vanish, before the norm's scale applied."""
    for check, arguments in with_norm(target, torch.float16, weight_format, 6, 1056):
        x = arguments["x"]
        x[0, 700], x[1], x[2, :256], x[3, 1024:], x[4, 256:512] = 65504, -60000, 60000, 60000, 0
        x[2, 256:] *= 1e-4
        x[5] *= 1e-6
        arguments["norm"][700] = 4
        check(target, arguments | {"epsilon": 1e-12})


def test_epsilon_counts_once_for_the_whole_row(target, dtype):
    for check, arguments in with_norm(target, dtype, "dense", 2, 800):
        arguments["x"][0, :512] = 0
        check(target, arguments | {"epsilon": 4.0})
        check(target, arguments | {"epsilon": 0.0})


@each_format
def test_zeros_nan_and_infinity_stay_in_their_rows(target, dtype, weight_format):
    residual = check_residual, residual_arguments(target, dtype, weight_format, 6, 544, 17)
    for check, arguments in [*with_norm(target, dtype, weight_format, 6, 544), residual]:
        x = arguments["x"]
        x[0], x[2, 543], x[4, 0] = 0, math.nan, math.inf if "norm" in arguments else math.nan
        check(target, arguments)


def calls(target, weight_format):
    options = target, torch.bfloat16, weight_format, 6, 288
    return {
        "project_qkv": qkv_arguments(*options, (19, 19, 19), torch.float32),
        "project_gated": gated_arguments(*options, 19),
        "project_residual": residual_arguments(*options, 19, torch.float32),
    }


@each_format
def test_any_layout_of_weights_that_are_not_transposed(target, weight_format):
    for name, arguments in calls(target, weight_format).items():
        expected = decoder.run(target, name, arguments)
        for layout in layouts.ALL:  # With an odd N, the binding copies a transposed weight.
            relaid = {key: layouts.relaid(layout, value) for key, value in arguments.items()}
            assert_same(decoder.run(target, name, relaid), expected)


def test_leading_dimensions_are_kept(native):
    for name, arguments in calls(native, "dense").items():
        split = {key: arguments[key].unflatten(0, (2, 3)) for key in arguments.keys() & {"x", "residual"}}
        flat, nested = (decoder.run(native, name, each) for each in (arguments, arguments | split))
        if name == "project_qkv":
            flat, nested = torch.cat(flat, -1), torch.cat(nested, -1)
        assert_same(nested, flat.unflatten(0, (2, 3)))


@each_format
def test_gate_and_up_may_be_one_tensor_in_either_order(target, weight_format):
    arguments = gated_arguments(target, torch.float16, weight_format, 2, 64, 22)
    for gate, up in [(slice(11), slice(11, 22)), (slice(1, 22, 2), slice(0, 22, 2))]:
        halves = {
            name + part: arguments["gate" + part][rows]
            for name, rows in (("gate", gate), ("up", up))
            for part in ("", "_scales")
            if arguments["gate" + part] is not None
        }
        check_gated(target, arguments | halves)


@each_format
@pytest.mark.parametrize("name", ["project_qkv", "project_gated"])
def test_matrices_that_share_a_stride_past_32_bits(target, weight_format, name):
    arguments = calls(target, weight_format)[name]
    matrices = {
        key: value for key, value in arguments.items() if key != "x" and getattr(value, "ndim", 0) > 1
    }
    spread = arguments | {key: layouts.far_apart(value, 0) for key, value in matrices.items()}
    assert_same(decoder.run(target, name, spread), decoder.run(target, name, arguments))


@each_format
@pytest.mark.parametrize("rows", [1, 8])
def test_a_real_layer(gpu, dtype, weight_format, rows):
    check_qkv(gpu, qkv_arguments(gpu, dtype, weight_format, rows, 2880, (4096, 512, 512), dtype))
    check_gated(gpu, gated_arguments(gpu, dtype, weight_format, rows, 4096, 14336))
    check_residual(gpu, residual_arguments(gpu, dtype, weight_format, rows, 14336, 4096))
