"""The cross-entropy of an output head, a chunk of tokens at a time."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from ._dispatch import autocast_dtype, cast, check_first_order, check_tensor, fake, wants_gradient
from ._ops import add_op_namespace_prefix, ops

_OP = "vocab_ce_loss"
_MAX_SIZE = 2**30  # The kernel checks it too, but only after a chunk of logits has been made.
# f16 cannot hold a mean's gradient before the loss scale is known, so it is made at this gain instead.
# That leaves room for both a probability of 1e-6 and a gradient of 255.
_F16_GAIN = 256.0
_MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS = 256, 2048
_MAX_CHUNKS = 32  # Each rounds the weight's gradient once.
_ROW_ALIGNMENT = 64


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
    not ignored as the divisor. A label that is out of range makes the loss and the gradients NaN.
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
    return _sweep(hidden, weight, labels, share, *options, False, False)[0]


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
    """No labels at all give a loss of 0, whoever counted them."""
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


# An op, so that torch.compile keeps the loop and its one buffer as they are.
@torch.library.custom_op(add_op_namespace_prefix("vocab_ce_sweep"), mutates_args=())
def _sweep(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    share: Tensor,
    ignore_index: int,
    logit_scale: float,
    z_loss_weight: float,
    for_hidden: bool,
    for_weight: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, in which each token has the weight `share`, and the gradients that are asked for.

    In f16, those are still to be multiplied by `_f16_factors`.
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
    if hidden.dtype == torch.float16:
        gain, weight_gain = torch.full_like(share, _F16_GAIN), 1 / tokens
    else:
        gain, weight_gain = share * logit_scale, 1.0
    options = ignore_index, logit_scale, z_loss_weight, gain if for_hidden or for_weight else None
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
            grad_weight.addmm_(grad_logits.T, x, beta=int(first > 0), alpha=weight_gain)
    return (torch.cat(losses).sum(dtype=torch.float64) * share).float(), grad_hidden, grad_weight


@_sweep.register_fake
def _(hidden: Tensor, weight: Tensor, labels: Tensor, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    total = hidden.new_empty((), dtype=torch.float32)
    return total, _new_gradient(hidden, options[-2]), _new_gradient(weight, options[-1])


def _f16_factors(share: Tensor, logit_scale: float, tokens: int) -> tuple[Tensor, Tensor]:
    factor = share * (logit_scale / _F16_GAIN)
    return factor, factor * tokens


class _Loss(torch.autograd.Function):
    """The forward pass makes the gradients too, while each chunk's logits are there. That saves a GEMM."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, share: Tensor, options: Any
    ) -> Tensor:
        ctx.options = (*options, *ctx.needs_input_grad[:2])
        loss, *gradients = _sweep(hidden, weight, labels, share, *ctx.options)
        ctx.gradients = gradients
        ctx.save_for_backward(hidden, weight, labels, share)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_first_order(_OP)
        hidden, weight, labels, share = ctx.saved_tensors
        _, logit_scale, _, *wanted = ctx.options
        if torch.compiler.is_compiling():
            gradients = [gradient.clone() for gradient in ctx.gradients]
        else:
            # They are scaled in place and given away, so a second pass over a retained graph makes new ones.
            gradients = ctx.gradients or _sweep(hidden, weight, labels, share, *ctx.options)[1:]
            ctx.gradients = None
        is_f16 = hidden.dtype == torch.float16
        factors = _f16_factors(grad * share, logit_scale, hidden.shape[0]) if is_f16 else (grad, grad)
        results: list[Tensor | None] = [None] * 5
        for index in range(2):
            if wanted[index]:
                ops.rescale_(gradients[index], factors[index])
                results[index] = gradients[index]
        return tuple(results)


@fake("rescale_")
def _(values: Tensor, factor: Tensor) -> None:
    return None
