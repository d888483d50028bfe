"""Attention's gradients in float64, for q, k, v and the sinks."""

import torch

from .attention import Softmax, head_groups, longest, sequences
from .bounds import (
    FUNCTION_ERROR,
    Estimate,
    assert_within,
    product,
    rounded,
    rounding_error,
    spread,
    sum_error,
)

RELATIVE_L2_BOUND = 0.015


def gradients(q, k, v, grad, probability_dtype, **options):
    """Estimates in the layouts of q, k and v, and [Hq] for the sinks."""
    softmax = Softmax(q, k, v, probability_dtype, **options)
    (p, p_errors), (slope, slope_errors), lse_slack = softmax.p, softmax.slope, softmax.lse.slack
    grad = grad.double().transpose(1, 2)
    p_errors = p_errors + softmax.keep * rounding_error(p, probability_dtype)

    # The backward pass reads the output as it was stored.
    out, out_errors = rounded(softmax.out, q.dtype)
    delta = (grad * out).sum(-1, keepdim=True)
    delta_slack = spread(grad.abs() * out_errors, grad.new_ones(grad.shape[-1], 1))
    delta_slack = delta_slack + sum_error(grad.shape[-1]) * (grad * out).abs().sum(-1, keepdim=True)

    grad_p, grad_p_slack = (part * softmax.dropout for part in product(grad, softmax.v.mT))
    grad_s = p * (grad_p - delta) * slope
    errors = (p_errors * slope + p * slope_errors) * (grad_p - delta).abs() + p * grad_p_slack
    # The scale may be applied before this rounding or after it.
    scale, gain = softmax.scale, abs(softmax.scale)
    rounding = rounding_error(grad_s.abs() + errors, probability_dtype)
    errors = gain * errors + softmax.keep * torch.maximum(
        gain * rounding, rounding_error(gain * grad_s.abs(), probability_dtype)
    )

    # Errors of delta and lse are shared by a row, so they add up in grad_q and average out in the others.
    grad_q, slack = product(scale * grad_s, softmax.k, errors)
    slack = slack + gain * delta_slack * ((p * slope) @ softmax.k).abs() + lse_slack * grad_q.abs()
    shared = gain * (p * delta_slack + grad_s.abs() * lse_slack)
    grad_k = product(scale * grad_s.mT, softmax.q, (errors + shared).mT)
    grad_v = product((p * softmax.dropout).mT, grad, ((p_errors + p * lse_slack) * softmax.dropout).mT)

    terms = -softmax.p_sink * delta
    relative = lse_slack + FUNCTION_ERROR + sum_error(q.shape[0] * q.shape[1])
    sink_errors = softmax.p_sink * delta_slack + terms.abs() * relative
    return [
        Estimate(grad_q.transpose(1, 2), slack.transpose(1, 2)),
        *(
            Estimate(*(part.unflatten(1, (k.shape[2], -1)).sum(2).transpose(1, 2) for part in estimate))
            for estimate in (grad_k, grad_v)
        ),
        Estimate(terms.sum((0, 2, 3)), sink_errors.sum((0, 2, 3))),
    ]


def _joined(estimates, join):
    return Estimate(*map(join, zip(*estimates, strict=True)))


def batched_gradients(target, q, k, v, grad, **options):
    between = target.between_products(q.dtype)
    groups = [
        gradients(q[:, :, heads], k[:, :, kv], v[:, :, kv], grad[:, :, heads], between, **own)
        for heads, kv, own in head_groups(q, k, options)
    ]
    return [
        _joined(estimates, lambda parts, dim=dim: torch.cat(parts, dim))
        for estimates, dim in zip(zip(*groups, strict=True), (2, 2, 2, 0), strict=True)
    ]


def packed_gradients(target, q, k, v, grad, query_offsets, key_offsets, **options):
    totals = [
        Estimate(*torch.zeros(2, *shape, dtype=torch.float64, device=q.device))
        for shape in (q.shape, k.shape, v.shape, q.shape[1:2])
    ]
    for rows, keys in sequences(len(q), len(k), query_offsets, key_offsets):
        inputs = q[None, rows], k[None, keys], v[None, keys], grad[None, rows]
        if inputs[0].numel() and inputs[1].numel():
            estimates = batched_gradients(target, *inputs, **options)
            for total, estimate, place in zip(totals, estimates, (rows, keys, keys, ...), strict=True):
                for whole, part in zip(total, estimate, strict=True):
                    whole[place] += part.view_as(whole[place])
    return totals


def run_backward(function, q, k, v, grad, *arguments, **options):
    """The gradients of q, k and v, and of the sinks if there are any."""
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    if "s_aux" in options:
        options["s_aux"] = options["s_aux"].detach().requires_grad_()
        leaves.append(options["s_aux"])
    return torch.autograd.grad(function(*leaves[:3], *arguments, **options), leaves, grad)


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def assert_gradients(actual, expected):
    for name, gradient, estimate in zip(("q", "k", "v", "s_aux"), actual, expected, strict=False):
        assert_within(gradient, estimate)
        if estimate.value.norm() > 1e-9:  # A row with one key has no gradient but for v.
            assert relative_error(gradient, estimate.value) < RELATIVE_L2_BOUND, name


def check_gradients(target, q, k, v, grad=None, **options):
    grad = target.randn(*q.shape, dtype=q.dtype) if grad is None else grad
    actual = run_backward(target.lanewise.flash_attn_func, q, k, v, grad, **options)
    assert_gradients(actual, batched_gradients(target, q, k, v, grad, **options))
    return actual


def check_varlen_gradients(target, q, k, v, query_offsets, key_offsets, grad=None, hints=None, **options):
    grad = target.randn(*q.shape, dtype=q.dtype) if grad is None else grad
    hints = hints or (longest(query_offsets), longest(key_offsets))
    packing = target.tensor(query_offsets), target.tensor(key_offsets), *hints
    actual = run_backward(target.lanewise.flash_attn_varlen_func, q, k, v, grad, *packing, **options)
    assert_gradients(actual, packed_gradients(target, q, k, v, grad, query_offsets, key_offsets, **options))
    return actual
