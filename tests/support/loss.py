"""The vocabulary loss, against torch's cross-entropy in float64."""

import math

import torch
import torch.nn.functional as F

from .bounds import Estimate, assert_within, product, rounding_error


def loss_inputs(target, dtype, tokens, features, vocabulary, logit_std=1.0):
    hidden = target.randn(tokens, features, dtype=dtype)
    weight = target.randn(vocabulary, features, dtype=dtype, std=logit_std / math.sqrt(features))
    return hidden, weight, target.randint(0, vocabulary, tokens, dtype=torch.int64)


def loss_and_gradients(loss_of, hidden, weight, labels, upstream=1.0, **options):
    inputs = [tensor.detach().requires_grad_() for tensor in (hidden, weight)]
    loss = loss_of(*inputs, labels, **options)
    return loss.detach(), *torch.autograd.grad(loss * upstream, inputs)


def loss_of_logits(logits, labels, z_loss_weight=0.0, ignore_index=-100, num_items_in_batch=None):
    valid = labels != ignore_index
    total = F.cross_entropy(logits, labels.long(), ignore_index=ignore_index, reduction="sum")
    total = total + z_loss_weight * logits[valid].logsumexp(-1).square().sum()
    return total / (num_items_in_batch or valid.sum().clamp(min=1))


def check_loss(target, hidden, weight, labels, upstream=1.0, logit_scale=1.0, chunks=1, **options):
    """Each logit may be off by its rounding, and each element of its gradient is rounded too."""
    ours = loss_and_gradients(
        target.lanewise.vocab_ce_loss, hidden, weight, labels, upstream, logit_scale=logit_scale, **options
    )
    dtype, hidden, weight = hidden.dtype, hidden.double(), weight.double()
    logits = (logit_scale * hidden @ weight.T).requires_grad_()
    loss = loss_of_logits(logits, labels, **options)
    (grad,) = torch.autograd.grad(loss * upstream, logits)
    logits, grad = logits.detach(), grad * logit_scale

    logit_errors = rounding_error(logits.abs(), dtype) + 1e-5
    lse_errors = (logits.softmax(-1) * logit_errors).sum(-1, keepdim=True)
    errors = grad.abs() * (logit_errors + 2 * lse_errors + torch.finfo(dtype).eps)
    assert (ours[0].dtype, ours[1].dtype, ours[2].dtype) == (torch.float32, dtype, dtype)
    assert_within(ours[0], Estimate(loss.detach(), lse_errors.max() * max(1, loss.item())))
    for result, left, slack, right in ((ours[1], grad, errors, weight), (ours[2], grad.T, errors.T, hidden)):
        roundings = chunks * rounding_error(left.abs() @ right.abs(), dtype)
        exact = product(left, right, slack)
        assert_within(result, Estimate(exact.value, exact.slack + roundings))
    return ours
