"""The vocabulary loss, against torch's cross-entropy in float64."""

import math

import torch
import torch.nn.functional as F

from .bounds import Estimate, assert_within, product, rounding_error


def loss_inputs(target, dtype, tokens, features, vocabulary, logit_std=1.0):
    hidden = target.randn(tokens, features, dtype=dtype)
    weight = target.randn(vocabulary, features, dtype=dtype, std=logit_std / math.sqrt(features))
    return hidden, weight, target.randint(0, vocabulary, tokens, dtype=torch.int64)


def loss_and_gradients(loss_of, hidden, weight, labels, upstream=1.0, bias=None, **options):
    inputs = [tensor.detach().requires_grad_() for tensor in (hidden, weight, bias) if tensor is not None]
    loss = loss_of(*inputs[:2], labels, **options, **({} if bias is None else {"bias": inputs[2]}))
    return loss.detach(), *torch.autograd.grad((loss * upstream).sum(), inputs)


def loss_of_logits(
    logits, labels, z_loss_weight=0.0, ignore_index=-100, num_items_in_batch=None, reduction="mean", **options
):
    valid = labels != ignore_index
    losses = F.cross_entropy(logits, labels.long(), ignore_index=ignore_index, reduction="none", **options)
    losses = losses + z_loss_weight * valid * logits.logsumexp(-1).square()
    if reduction == "none":
        return losses
    return losses.sum() / (1 if reduction == "sum" else num_items_in_batch or valid.sum().clamp(min=1))


def capped(logits, softcap):
    return softcap * (logits / softcap).tanh() if softcap else logits


def check_loss(
    target,
    hidden,
    weight,
    labels,
    upstream=1.0,
    logit_scale=1.0,
    chunks=1,
    bias=None,
    softcap=0.0,
    skip_ignored=False,
    **options,
):
    """Each logit may be off by its rounding, and each element of its gradient is rounded too."""
    head = {"logit_scale": logit_scale, "bias": bias, "softcap": softcap, "skip_ignored": skip_ignored}
    ours = loss_and_gradients(
        target.lanewise.vocab_ce_loss, hidden, weight, labels, upstream, **head, **options
    )
    dtype, hidden, weight = hidden.dtype, hidden.double(), weight.double()
    raw = (logit_scale * F.linear(hidden, weight, None if bias is None else bias.double())).requires_grad_()
    logits = capped(raw, softcap)
    loss = loss_of_logits(logits, labels, **options)
    grad, uncapped_grad = torch.autograd.grad((loss * upstream).sum(), (raw, logits), retain_graph=True)
    raw, grad = raw.detach(), grad * logit_scale

    # Smoothing subtracts from each probability, but leaves its error as it was.
    size = grad.abs()
    if options.get("label_smoothing"):
        sharp = loss_of_logits(logits, labels, **options | {"label_smoothing": 0.0})
        size = size + torch.autograd.grad((sharp * upstream).sum(), logits)[0].abs() * abs(logit_scale)
    logit_errors = rounding_error(raw.abs(), dtype) + 1e-5
    lse_errors = (logits.detach().softmax(-1) * logit_errors).sum(-1, keepdim=True)
    errors = size * (logit_errors + 2 * lse_errors + torch.finfo(dtype).eps)
    if softcap:  # Its slope moves by at most 1 / softcap of a logit's error, and is a difference in f32.
        errors = errors + (uncapped_grad * logit_scale).abs() * (logit_errors / softcap + 1e-6)
    assert ours[0].dtype == torch.float32 and all(gradient.dtype == dtype for gradient in ours[1:])
    assert ours[0].shape == loss.shape
    assert_within(ours[0], Estimate(loss.detach(), lse_errors.max() * loss.detach().clamp(min=1)))
    products = [
        (grad, errors, weight),
        (grad.T, errors.T, hidden),
        (grad.T, errors.T, hidden.new_ones(len(grad), 1)),
    ]
    for result, (left, slack, right) in zip(ours[1:], products, strict=False):
        roundings = chunks * rounding_error(left.abs() @ right.abs(), dtype)
        exact = product(left, right, slack)
        assert_within(result.view_as(exact.value), Estimate(exact.value, exact.slack + roundings))
    return ours
