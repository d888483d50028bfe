"""The cross-entropy of an output head, a chunk of tokens at a time."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .dispatch import (
    autocast_dtype,
    cast,
    check_first_order,
    check_tensor,
    fake,
    reports_out_of_memory,
    wants_gradient,
)

_OP = "vocab_ce_loss"
_MAX_SIZE = 2**30  # The kernel checks it too, but only after a chunk of logits has been made.
_F16_BOUND = 2.0**15  # Half of f16's range, which leaves room for rounding.
# In f16, each channel of the hidden states is scaled so that its magnitudes sum to at most this. That leaves
# a factor of 1024 for the logits' gradient. With this split, neither a probability of 1e-7 nor a channel that
# is spread over half a million tokens becomes subnormal.
_F16_CHANNEL_SUM = 32.0
_MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS = 256, 2048
_MAX_CHUNKS = 32  # Each chunk adds one rounding to the weight's gradient.
_ROW_ALIGNMENT = 64


@reports_out_of_memory
def vocab_ce_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    z_loss_weight: float = 0.0,
    ignore_index: int = -100,
    num_items_in_batch: int | Tensor | None = None,
    logit_scale: float = 1.0,
) -> Tensor:
    """The mean cross-entropy of `logit_scale * F.linear(hidden, weight)`, without holding those logits.

    hidden [..., H], weight [V, H] and labels [...] give a float32 scalar. Labels are not shifted. Each token
    adds `z_loss_weight * logsumexp(logits) ** 2`. `num_items_in_batch` replaces the count of labels that are
    not ignored as the divisor. A label out of range raises on the CPU, and gives NaN on a GPU.
    """
    dtype = autocast_dtype(_OP, "hidden", hidden)
    if dtype is not None:
        hidden, weight = cast(hidden, dtype), cast(weight, dtype)
    _check_tensors(hidden, weight, labels)
    _check_options(z_loss_weight, ignore_index, logit_scale)
    # As int64, so that no ignore_index wraps around.
    hidden, labels = hidden.reshape(labels.numel(), weight.shape[1]), labels.reshape(-1).long()
    share = hidden.new_ones((), dtype=torch.float32) / _divisor(labels, ignore_index, num_items_in_batch)
    options = (int(ignore_index), float(logit_scale), float(z_loss_weight))
    if wants_gradient(hidden, weight):
        return _Loss.apply(hidden, weight, labels, share, options)
    return _sweep(hidden, weight, labels, share, None, None, *options, False, False)[0]


vocab_ce = vocab_ce_loss


def _refuse(name: str, value: object, requirement: str) -> None:
    if isinstance(value, Tensor):
        value = f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)} on {value.device}"
    raise RuntimeError(f"{_OP}: {name} is {value}, but must {requirement}")


def _check_tensors(hidden: Tensor, weight: Tensor, labels: Tensor) -> None:
    for name, tensor in (("hidden", hidden), ("weight", weight), ("labels", labels)):
        check_tensor(_OP, name, tensor)
        if tensor.layout != torch.strided:
            _refuse(name, "sparse", "be a strided tensor")
        if tensor.device != hidden.device:
            _refuse(name, f"on {tensor.device}", f"be with hidden on {hidden.device}")
    if hidden.dtype not in (torch.bfloat16, torch.float16) and (
        hidden.is_cuda or hidden.dtype != torch.float32
    ):
        _refuse("hidden", hidden, "be bfloat16 or float16, or float32 on the CPU")
    if hidden.dim() == 0:
        _refuse("hidden", hidden, "have shape [..., H]")
    if weight.dtype != hidden.dtype:
        _refuse("weight", weight, f"be {hidden.dtype}, as hidden is")
    if weight.dim() != 2 or weight.shape[1] != hidden.shape[-1]:
        _refuse("weight", weight, f"have shape [V, H] = [*, {hidden.shape[-1]}]")
    if labels.dtype not in (torch.int32, torch.int64):
        _refuse("labels", labels, "be int32 or int64")
    if labels.shape != hidden.shape[:-1]:
        _refuse("labels", labels, f"have the leading shape of hidden, {list(hidden.shape[:-1])}")
    if weight.shape[0] > _MAX_SIZE or weight.shape[1] > _MAX_SIZE:
        _refuse("weight", weight, f"have at most {_MAX_SIZE} rows and columns")
    if labels.numel() > _MAX_SIZE:
        _refuse("labels", labels, f"have at most {_MAX_SIZE} elements")


def _check_options(z_loss_weight: float, ignore_index: int, logit_scale: float) -> None:
    for name, value in (("z_loss_weight", z_loss_weight), ("logit_scale", logit_scale)):
        if not (isinstance(value, Real) and abs(value) <= torch.finfo(torch.float32).max):
            _refuse(name, value, "be a number that is finite in float32")
    if not isinstance(ignore_index, Integral):
        _refuse("ignore_index", ignore_index, "be an int")


def _divisor(labels: Tensor, ignore_index: int, given: int | Tensor | None) -> Tensor | float:
    """A count of 0 becomes 1, so that a batch with no labels has a loss of 0 and not NaN."""
    if given is None:
        return (labels != ignore_index).sum().clamp(min=1)
    if isinstance(given, Tensor) and given.numel() == 1 and not (given.is_complex() or given.requires_grad):
        count = given.reshape(()).float()
        count = torch.where(count == 0, 1, count)
        return count if count.is_cpu else count.to(labels.device)  # A GPU op takes a CPU scalar with no sync.
    if not (isinstance(given, Real) and 0 <= float(given) < math.inf):
        _refuse(
            "num_items_in_batch", given, "be a count: a number, or a tensor of one element and no gradient"
        )
    return float(given) or 1.0


def _chunk_rows(tokens: int, features: int) -> int:
    """A chunk's logits take no more memory than the weight, within the limits above."""
    most = min(max(2 ** (features.bit_length() - 1), _MIN_CHUNK_ROWS), _MAX_CHUNK_ROWS)
    chunks = min(math.ceil(tokens / most), _MAX_CHUNKS)
    return min(tokens, math.ceil(tokens / chunks / _ROW_ALIGNMENT) * _ROW_ALIGNMENT)


def _new_gradient(tensor: Tensor, is_wanted: bool) -> Tensor:
    return tensor.new_empty(tensor.shape if is_wanted else (0,))


# A custom op, so that torch.compile does not unroll the loop or copy its buffer.
@torch.library.custom_op(add_op_namespace_prefix("vocab_ce_sweep"), mutates_args=())
@reports_out_of_memory
def _sweep(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    share: Tensor,
    gain: Tensor | None,
    channel_gains: Tensor | None,
    ignore_index: int,
    logit_scale: float,
    z_loss_weight: float,
    for_hidden: bool,
    for_weight: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, in which each token has the weight `share`, and the gradients that are asked for.

    Those are of the summed loss, times `gain / logit_scale`. The weight's is also times `channel_gains` [H].
    """
    (tokens, features), vocabulary = hidden.shape, len(weight)
    grad_hidden, grad_weight = _new_gradient(hidden, for_hidden), _new_gradient(weight, for_weight)
    if tokens == 0:
        return hidden.new_zeros((), dtype=torch.float32), grad_hidden, grad_weight.zero_()

    weight = weight if weight.stride(1) == 1 and weight.stride(0) >= features else weight.contiguous()
    rows = _chunk_rows(tokens, features)
    buffer = hidden.new_empty(rows, math.ceil(vocabulary / _ROW_ALIGNMENT) * _ROW_ALIGNMENT)
    if vocabulary % 8:  # The kernel reads eight logits at a time.
        buffer[:, vocabulary:].zero_()
    is_ignored = (labels == ignore_index)[:, None]
    options = ignore_index, logit_scale, z_loss_weight, gain
    losses = []
    for first in range(0, tokens, rows):
        chunk = slice(first, first + rows)
        x = hidden[chunk].masked_fill(is_ignored[chunk], 0)  # Padding may hold NaN, and 0 * NaN is NaN.
        padded = buffer[: len(x)]
        logits = padded[:, :vocabulary].addmm_(x, weight.T, beta=0, alpha=logit_scale)
        losses.append(ops.cross_entropy_rows(padded, x, weight, labels[chunk], *options))
        grad_logits = logits
        if for_hidden:
            torch.mm(grad_logits, weight, out=grad_hidden[chunk])
        if for_weight:
            x = x if channel_gains is None else x.mul_(channel_gains)
            grad_weight.addmm_(grad_logits.T, x, beta=int(first > 0))
    return (torch.cat(losses).sum(dtype=torch.float64) * share).float(), grad_hidden, grad_weight


@_sweep.register_fake
def _(hidden: Tensor, weight: Tensor, labels: Tensor, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    total = hidden.new_empty((), dtype=torch.float32)
    return total, _new_gradient(hidden, options[-2]), _new_gradient(weight, options[-1])


def _largest_row_norm(matrix: Tensor) -> Tensor:
    """Clamped to f16's largest value, so it still bounds every element. 0 if there are no rows."""
    norms = F.pad(torch.linalg.vector_norm(matrix, dim=1), (0, 1))
    return norms.max().float().clamp(max=torch.finfo(torch.float16).max)


def _f16_gains(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    ignore_index: int,
    logit_scale: float,
    z_loss_weight: float,
) -> tuple[Tensor, Tensor]:
    """The largest scale factors for `_sweep`'s gradients with which no f16 product can overflow.

    Unscaled, a mean's gradient would underflow, and the loss scale is not known until the backward pass.
    """
    x = hidden.masked_fill((labels == ignore_index)[:, None], 0).abs_()
    weight_norm = _largest_row_norm(weight)
    # A logit's gradient is at most `slope`, and those of one token sum to at most twice that.
    logit = (abs(logit_scale) * _largest_row_norm(x) * weight_norm).clamp(max=torch.finfo(torch.float16).max)
    slope = 1 + 2 * abs(z_loss_weight) * (logit + math.log(_MAX_SIZE))
    gain = _F16_BOUND / (slope * (2 * weight_norm).clamp(min=_F16_CHANNEL_SUM))
    # Powers of two, which round nothing. With one for each channel, an outlier costs the others no precision.
    sums = x.sum(0, dtype=torch.float32).clamp(min=torch.finfo(torch.float16).tiny)
    return gain, (_F16_CHANNEL_SUM / sums).log2().floor().exp2()


class _Loss(torch.autograd.Function):
    """Computes the gradients in the forward pass, while each chunk's logits exist. That saves a GEMM."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, share: Tensor, options: Any
    ) -> Tensor:
        ctx.options = (*options, *ctx.needs_input_grad[:2])
        is_f16 = hidden.dtype == torch.float16
        gains = _f16_gains(hidden, weight, labels, *options) if is_f16 else (share * options[1], None)
        loss, *gradients = _sweep(hidden, weight, labels, share, *gains, *ctx.options)
        ctx.gradients = gradients
        ctx.save_for_backward(hidden, weight, labels, share, *gains)
        return loss

    @staticmethod
    @reports_out_of_memory
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_first_order(_OP)
        inputs = ctx.saved_tensors
        share, gain, channel_gains = inputs[3:]
        _, logit_scale, _, for_hidden, for_weight = ctx.options
        if torch.compiler.is_compiling():
            grad_hidden, grad_weight = [gradient.clone() for gradient in ctx.gradients]
        else:
            # They are scaled in place and given away, so a second pass over a retained graph makes new ones.
            grad_hidden, grad_weight = ctx.gradients or _sweep(*inputs, *ctx.options)[1:]
            ctx.gradients = None
        factor = grad if channel_gains is None else grad * share * logit_scale / gain
        if for_hidden:
            ops.rescale_(grad_hidden, factor)
        if for_weight:
            ops.rescale_(grad_weight, factor if channel_gains is None else factor / channel_gains)
        return grad_hidden if for_hidden else None, grad_weight if for_weight else None, None, None, None


@fake("rescale_")
def _(values: Tensor, factors: Tensor) -> None:
    return None
