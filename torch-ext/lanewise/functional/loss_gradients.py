"""Autograd for the loss, and the scale factors that keep its gradients in f16's range."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops import ops
from .dispatch import check_first_order, fake, reports_out_of_memory
from .loss_sweep import Options, sweep

OP = "vocab_ce_loss"
MAX_SIZE = 2**30  # The kernel checks it too, but only after a chunk of logits has been made.
_F16_BOUND = 2.0**15  # Half of f16's range, which leaves room for rounding.
# In f16, each channel of the hidden states is scaled so that its magnitudes sum to at most this. That leaves
# a factor of 1024 for the logits' gradient. With this split, neither a probability of 1e-7 nor a channel that
# is spread over half a million tokens becomes subnormal.
_F16_CHANNEL_SUM = 32.0


def weighted_sum(losses: Tensor, share: Tensor) -> Tensor:
    return (losses.sum(dtype=torch.float64) * share).float()


def _largest_row_norm(matrix: Tensor) -> Tensor:
    """Clamped to f16's largest value, so it still bounds every element. 0 if there are no rows."""
    norms = F.pad(torch.linalg.vector_norm(matrix, dim=1), (0, 1))
    return norms.max().float().clamp(max=torch.finfo(torch.float16).max)


def _gains(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, share: Tensor, options: Options
) -> tuple[Tensor, Tensor | None]:
    """The scale factors for `sweep`. In f16, they are the largest with which no product can overflow.

    Unscaled, a mean's gradient would underflow, and the loss scale is not known until the backward pass.
    """
    if hidden.dtype != torch.float16:
        return share * options.logit_scale, None
    x = hidden.masked_fill((labels == options.ignore_index)[:, None], 0).abs_()
    weight_norm = _largest_row_norm(weight)
    logit = abs(options.logit_scale) * _largest_row_norm(x) * weight_norm
    if bias is not None:  # Only the largest can move the log-sum-exp far.
        logit = logit + F.pad(options.logit_scale * bias.float(), (0, 1), value=-math.inf).max().abs()
    # A logit's gradient is at most `slope`, and those of one token sum to at most twice that.
    logit = logit.clamp(max=torch.finfo(torch.float16).max)
    slope = 1 + 2 * abs(options.z_loss_weight) * (logit + math.log(MAX_SIZE))
    gain = _F16_BOUND / (slope * (2 * weight_norm).clamp(min=_F16_CHANNEL_SUM))
    # Powers of two, which round nothing. With one for each channel, an outlier costs the others no precision.
    sums = x[:, options.frozen_features :].sum(0, dtype=torch.float32)
    return gain, (_F16_CHANNEL_SUM / sums.clamp(min=torch.finfo(torch.float16).tiny)).log2().floor().exp2()


def _rescaled(
    gradients: Sequence[Tensor], wanted: Sequence[bool], factor: Tensor, channel_gains: Tensor | None
) -> tuple[Tensor | None, ...]:
    """`sweep`'s gradients times `factor`, in place."""
    (grad_hidden, grad_weight, grad_bias), (for_hidden, for_weight, for_bias) = gradients, wanted
    if for_hidden:
        ops.rescale_(grad_hidden, factor)
    if for_weight:
        ops.rescale_(grad_weight, factor if channel_gains is None else factor / channel_gains)
    return (
        grad_hidden if for_hidden else None,
        grad_weight if for_weight else None,
        grad_bias * factor if for_bias else None,
    )


class SummedLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, while each chunk's logits exist. That saves a GEMM.

    `trained` stands for the columns of `weight` that take a gradient. Each token has the weight `share`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        trained: Tensor,
        bias: Tensor | None,
        weight: Tensor,
        labels: Tensor,
        share: Tensor,
        options: Options,
    ) -> Tensor:
        ctx.options, ctx.wanted = options, ctx.needs_input_grad[:3]
        inputs = hidden, weight, bias, labels
        gains = _gains(*inputs, share, options)
        results, *gradients = sweep(*inputs, *gains, *options, *ctx.wanted)
        ctx.gradients = gradients
        ctx.save_for_backward(share, *inputs, *gains)
        return weighted_sum(results[0], share)

    @staticmethod
    @reports_out_of_memory
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_first_order(OP)
        share, *inputs = ctx.saved_tensors
        gain, channel_gains = inputs[-2:]
        if torch.compiler.is_compiling():
            gradients = [gradient.clone() for gradient in ctx.gradients]
        else:
            # They are scaled in place and given away, so a second pass over a retained graph makes new ones.
            gradients = ctx.gradients or sweep(*inputs, *ctx.options, *ctx.wanted)[1:]
            ctx.gradients = None
        factor = grad if channel_gains is None else grad * share * ctx.options.logit_scale / gain
        return *_rescaled(gradients, ctx.wanted, factor, channel_gains), None, None, None, None


class TokenLosses(torch.autograd.Function):
    """Gives each token's loss and its statistics.

    The head's gradients mix tokens whose factors only the backward pass knows, so it computes the logits
    again. A frozen head needs no such pass: a token's gradient is made at once, and scaled later.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        trained: Tensor,
        bias: Tensor | None,
        weight: Tensor,
        labels: Tensor,
        options: Options,
    ) -> tuple[Tensor, Tensor]:
        ctx.options, ctx.wanted = options._replace(with_statistics=False), ctx.needs_input_grad[:3]
        ctx.is_frozen = not any(ctx.wanted[1:])
        inputs = hidden, weight, bias, labels
        gain, channel_gains = _gains(*inputs, hidden.new_ones((), dtype=torch.float32), options)
        results, grad_hidden, _, _ = sweep(
            *inputs, gain if ctx.is_frozen else None, None, *options, ctx.is_frozen, False, False
        )
        ctx.save_for_backward(labels, gain, channel_gains, *([grad_hidden] if ctx.is_frozen else inputs[:3]))
        statistics = results[1:].clone()
        ctx.mark_non_differentiable(statistics)
        return results[0].clone(), statistics

    @staticmethod
    @reports_out_of_memory
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        check_first_order(OP)
        labels, gain, channel_gains, *saved = ctx.saved_tensors
        grad = grad.masked_fill(labels == ctx.options.ignore_index, 0)
        factor = grad.new_ones(()) if channel_gains is None else ctx.options.logit_scale / gain
        if ctx.is_frozen:
            return (saved[0] * (grad * factor)[:, None]).to(saved[0].dtype), None, None, None, None, None
        if channel_gains is not None:  # The gains allow for factors up to 1.
            largest = F.pad(grad.abs(), (0, 1), value=torch.finfo(torch.float32).tiny).max()
            grad, factor = grad / largest, factor * largest
        gradients = sweep(*saved, labels, gain * grad, channel_gains, *ctx.options, *ctx.wanted)[1:]
        return *_rescaled(gradients, ctx.wanted, factor, channel_gains), None, None, None


@fake("rescale_")
def _(values: Tensor, factors: Tensor) -> None:
    return None
