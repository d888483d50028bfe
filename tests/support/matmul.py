"""The matmuls, against float64."""

import math

import torch

from .bounds import Estimate, assert_within, plus, product, rdna3_error, rounding_error, spread, sum_error
from .moe import expert_matmul, summed_over_slots
from .weights import q4_0_values, values_of


def mxfp4_product(target, x, matrix):
    value, slack = product(x.double(), matrix)
    if not target.is_rdna3:
        return Estimate(value, slack)
    # Its matrix units flush subnormal weights, and align a subnormal f16 as if it were the smallest normal.
    aligned = x.double().abs().clamp(min=torch.finfo(x.dtype).tiny) * (x != 0)
    flushed = matrix.abs() * (matrix.abs() < 2.0**-126)
    slack = product(aligned, matrix).slack + aligned @ flushed
    return Estimate(value, slack + rdna3_error(value, len(matrix)))


def check_mxfp4(target, x, weight, bias=None):
    out = target.lanewise.mxfp4_matmul(x, weight, bias)
    assert out.dtype == x.dtype
    assert_within(out, plus(mxfp4_product(target, x, values_of(weight).T), bias))
    return out


def mxfp4_gradient(target, grad, weight):
    x = grad.new_zeros(*grad.shape[:-1], 32 * weight[1].shape[-1], requires_grad=True)
    return torch.autograd.grad(target.lanewise.mxfp4_matmul(x, weight), x, grad)[0]


def check_mxfp4_gradient(target, grad, weight):
    assert_within(mxfp4_gradient(target, grad, weight), mxfp4_product(target, grad, values_of(weight)))


def _rounding_slack(x, sizes, dtype):
    """Each weight may be rounded to `dtype`. An offset is applied apart, and cancels in f32."""
    errors = rounding_error(sizes, dtype) + sum_error(1) * sizes.amax(0)
    return spread(errors.T, x.double().reshape(-1, len(sizes)).T).T.view(*x.shape[:-1], -1)


def rounded_product(x, matrix):
    """x @ matrix, where each weight may be rounded to x's dtype."""
    value, slack = product(x.double(), matrix)
    return Estimate(value, slack + _rounding_slack(x, matrix.abs(), x.dtype))


def check_linear(target, x, weight, bias=None, is_exact=True):
    """Checks the output and the gradient of x. `is_exact` says that x's dtype holds each weight."""
    matrix, x = values_of(weight), x.detach().requires_grad_()
    sizes = matrix.abs()
    if weight.format in (
        "q4_1",
        "q5_1",
        "q4_k",
        "q5_k",
    ):  # Or the rounding is of its distance from the middle code.
        units = matrix.unflatten(-1, (-1, 32))
        sizes = sizes.maximum((units.amax(-1) - units.amin(-1)).repeat_interleave(32, -1) * 2 / 3)

    def estimate(rows, matrix, sizes):
        value, slack = mxfp4_product(target, rows, matrix)
        return Estimate(value, slack if is_exact else slack + _rounding_slack(rows, sizes, x.dtype))

    out = target.lanewise.linear(x, weight, bias)
    grad = target.randn(*out.shape, dtype=x.dtype)
    assert out.dtype == x.dtype
    assert_within(out, plus(estimate(x.detach(), matrix.T, sizes.T), bias))
    assert_within(torch.autograd.grad(out, x, grad)[0], estimate(grad, matrix, sizes))


def as_int4(x):
    """The values that four-bit activations stand for. The divisions are f32, as the kernels' are."""
    blocks = x.float().unflatten(-1, (-1, 32))
    largest = blocks.abs().amax(-1, keepdim=True)
    step = torch.where(largest.isfinite(), largest / torch.full_like(largest, 7), math.nan)
    codes = torch.where(step == 0, 0, blocks / step).round().clamp(-7, 7)
    return (codes.double() * step.double()).flatten(-2)


def check_q4_0(target, x, raw, bias, int4):
    out = target.lanewise.q4_0_matmul(x, raw, bias, int4_activations=int4)
    assert out.dtype == x.dtype
    matrix = q4_0_values(raw).T
    assert_within(out, plus(product(as_int4(x), matrix) if int4 else rounded_product(x, matrix), bias))
    return out


def check_expert_matmul(target, x, ids, weight, n):
    """Checks the output and the gradient of x, which is [T, K], [T, 1, K] or [T, top_k, K]."""
    k = x.shape[-1]
    x, grad = x.detach().requires_grad_(), target.randn(*ids.shape, n, dtype=x.dtype)
    out = target.lanewise.expert_matmul(x, ids, weight)
    by_slot = (x if x.dim() == 3 else x[:, None]).detach()
    assert out.dtype == x.dtype
    assert_within(out, expert_matmul(by_slot.expand(*ids.shape, k), ids, weight, n))
    expected = expert_matmul(grad, ids, weight, k, transpose=True)
    if by_slot.shape[1] == 1:
        expected = summed_over_slots(expected, keepdim=x.dim() == 3)
    assert_within(torch.autograd.grad(out, x, grad)[0], expected)
