"""The norm, rotary and projection ops against float64."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import layouts
from tests.support.bounds import FUNCTION_ERROR, Estimate, assert_same, assert_within, sum_error
from tests.support.weights import random_weight


def check_norm(target, x, weight, epsilon=1e-5, offset=0.0):
    # On the CPU, because torch's CUDA kernel turns a whole row with an infinity into NaN.
    exact = F.rms_norm(x.cpu().double(), weight.shape, weight.cpu().double() + offset, epsilon).to(x.device)
    slack = (sum_error(len(weight)) + FUNCTION_ERROR) * exact.abs()
    assert_within(
        target.lanewise.functional.tokenwise.rms_norm(x, weight, epsilon, offset), Estimate(exact, slack)
    )


@pytest.mark.parametrize("shape", [(8,), (2, 9, 128), (3, 256), (2, 264), (2, 2880), (1, 4096), (2, 8200)])
@pytest.mark.kernels_ci
def test_norm(target, dtype, shape):
    x, weight = target.randn(*shape, dtype=dtype, std=30), target.randn(shape[-1], dtype=dtype)
    check_norm(target, x, weight)
    check_norm(target, x / 1e4, weight, offset=1.0)
    check_norm(target, x, target.randn(shape[-1], dtype=torch.float32))
    rms_norm = target.lanewise.functional.tokenwise.rms_norm
    assert_same(rms_norm(x, None, 1e-5, 0.0), rms_norm(x, torch.ones_like(weight), 1e-5, 0.0))


def test_norm_keeps_rows_apart(target):
    x = target.randn(5, 64, dtype=torch.float16)
    x[0], x[1], x[2, 3], x[3, 60] = 0, 60000, torch.nan, torch.inf
    check_norm(target, x, target.randn(64, dtype=torch.float16))


def rotary_inputs(target, dtype, batch, heads, kv_heads, tokens, size, angle_batch, angles):
    q, k = (target.randn(batch, tokens, n, size, dtype=dtype).transpose(1, 2) for n in (heads, kv_heads))
    return q, k, *target.randn(2, angle_batch, tokens, angles, dtype=dtype)


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 64, 8, 1, 64, 1, 32),
        (2, 32, 4, 3, 128, 2, 128),
        (3, 5, 1, 7, 48, 1, 48),
        (2, 3, 3, 2, 16, 2, 8),
        (2, 0, 2, 2, 80, 2, 40),
    ],
)
@pytest.mark.kernels_ci
def test_rotary(target, dtype, sizes):
    q, k, cos, sin = inputs = rotary_inputs(target, dtype, *sizes)
    cos, sin = (angles.double().repeat(1, 1, q.shape[3] // cos.shape[2])[:, None] for angles in (cos, sin))
    for heads, rotated in zip((q, k), target.lanewise.functional.tokenwise.rotary(*inputs), strict=True):
        a, b = heads.double().chunk(2, -1)
        kept, turned = heads.double() * cos, torch.cat([-b, a], -1) * sin
        assert_within(rotated, Estimate(kept + turned, sum_error(2) * (kept.abs() + turned.abs())))


@pytest.mark.parametrize("shape", [(1, 1, 8), (2, 4, 2880), (3, 4104)], ids=str)
@pytest.mark.parametrize("weight_format", ["dense", "transposed"])
def test_projection(target, dtype, shape, weight_format):
    x, bias = target.randn(*shape, dtype=dtype), target.randn(40, dtype=dtype)
    weight = random_weight(target, weight_format, dtype, 40, shape[-1])
    exact, sizes = (
        F.linear(*(change(t.double()) for t in (x, weight, bias))) for change in (torch.clone, abs)
    )
    out = target.lanewise.functional.tokenwise.dense_matmul(x, weight, bias)
    assert_within(out, Estimate(exact, sum_error(shape[-1] + 1) * sizes))


def calls(target, tokens=3):
    ops = target.lanewise.functional.tokenwise
    return [
        (ops.rms_norm, (target.randn(2, tokens, 264), target.randn(264)), (1e-6, 0.0)),
        (ops.rotary, rotary_inputs(target, torch.bfloat16, 2, 4, 2, tokens, 32, 2, 32), ()),
        (ops.dense_matmul, (target.randn(2, tokens, 264), target.randn(7, 264), target.randn(7)), ()),
    ]


@pytest.mark.parametrize("layout", layouts.ALL)
def test_any_layout(target, layout):
    for op, tensors, options in calls(target):
        assert_same(op(*map(layout, tensors), *options), op(*tensors, *options))


@pytest.mark.parametrize("tokens", [0, 3])
def test_shape_functions_agree_with_the_ops(native, tokens):
    for op, tensors, options in calls(native, tokens):
        torch.library.opcheck(op, (*tensors, *options), test_utils=("test_schema", "test_faketensor"))


def test_bad_arguments_are_named(native):
    (norm, (x, weight), options), (rotary, (q, k, cos, sin), _), (project, _, _) = calls(native)
    for op, arguments, message in [
        (norm, (x[..., :12], weight[:12], *options), "rms_norm: x .* multiple of 8"),
        (norm, (x, weight[:8], *options), "rms_norm: weight .* must have shape"),
        (norm, (x, weight.half(), *options), "rms_norm: weight .* must be bfloat16"),
        (rotary, (q[..., :8], k, cos, sin), "rotary: q .* 16 divides"),
        (rotary, (q, k[:1], cos, sin), "rotary: k .* must have shape"),
        (rotary, (q, k, cos[:, :2], sin), "rotary: cos .* must have shape"),
        (rotary, (q, k, cos, sin[:1]), "rotary: sin .* must have shape"),
        (rotary, (q, k, cos, sin.half()), "rotary: sin .* must be bfloat16"),
        (project, (x, x[0, :, :8], None), "dense_matmul: x .* must have a last dimension of 8"),
        (project, (x, x[0], weight), "dense_matmul: bias .* must have shape"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            op(*arguments)
