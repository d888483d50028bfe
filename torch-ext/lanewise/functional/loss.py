"""The cross-entropy of an output head, a chunk of tokens at a time."""

from __future__ import annotations

import math
from numbers import Integral, Real

import torch
from torch import Tensor

from .dispatch import autocast_dtype, cast, check_tensor, reports_out_of_memory, wants_gradient
from .loss_gradients import MAX_SIZE, OP, SummedLoss, TokenLosses, weighted_sum
from .loss_sweep import Options, sweep

_REDUCTIONS = ("mean", "sum", "none")


def vocab_ce_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    z_loss_weight: float = 0.0,
    ignore_index: int = -100,
    num_items_in_batch: int | Tensor | None = None,
    logit_scale: float = 1.0,
    bias: Tensor | None = None,
    softcap: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    skip_ignored: bool = False,
) -> Tensor:
    """The cross-entropy of `logit_scale * F.linear(hidden, weight, bias)`, without holding those logits.

    hidden [..., H], weight [V, H] and labels [...] give a float32 scalar, or [...] with `reduction="none"`.
    Labels are not shifted. A `softcap` c makes each logit x into `c * tanh(x / c)`. Each token adds
    `z_loss_weight * logsumexp(logits) ** 2`. `num_items_in_batch` replaces the count of labels that are not
    ignored as the mean's divisor. A label out of range raises on the CPU, and gives NaN on a GPU.
    `skip_ignored` spares a GPU the products of ignored tokens, for one sync. The CPU always skips them.
    """
    options = Options(ignore_index, logit_scale, softcap, label_smoothing, z_loss_weight, False, skip_ignored)
    return head_loss(hidden, weight, bias, labels, options, reduction, num_items_in_batch)[0]


vocab_ce = vocab_ce_loss


@reports_out_of_memory
def head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    options: Options,
    reduction: str = "mean",
    num_items_in_batch: int | Tensor | None = None,
    trained: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The loss, and then any statistics that `options` asks for, which need the reduction "none".

    `trained` equals the last columns of `weight`, and takes their gradient. The others then get none.
    """
    dtype = autocast_dtype(OP, "hidden", hidden)
    if dtype is not None:
        hidden, weight = cast(hidden, dtype), cast(weight, dtype)
        bias = None if bias is None else cast(bias, dtype)
    _check_tensors(hidden, weight, bias, labels)
    _check_reduction(reduction, num_items_in_batch)
    trained = weight if trained is None else trained
    options = _checked(options, frozen_features=weight.shape[1] - trained.shape[1])
    shape = labels.shape
    # As int64, so that no ignore_index wraps around.
    hidden, labels = hidden.reshape(labels.numel(), weight.shape[1]), labels.reshape(-1).long()
    share = hidden.new_ones((), dtype=torch.float32)
    if reduction == "mean":
        share = share / _divisor(labels, options.ignore_index, num_items_in_batch)

    if not wants_gradient(hidden, trained, bias):
        results = sweep(hidden, weight, bias, labels, None, None, *options, False, False, False)[0]
        losses, statistics = results[0], results[1:]
    elif reduction == "none":
        losses, statistics = TokenLosses.apply(hidden, trained, bias, weight.detach(), labels, options)
    else:
        return (SummedLoss.apply(hidden, trained, bias, weight.detach(), labels, share, options),)
    if reduction == "none":
        return tuple(each.reshape(shape) for each in (losses, *statistics))
    return (weighted_sum(losses, share),)


def _refuse(name: str, value: object, requirement: str) -> None:
    if isinstance(value, Tensor):
        value = f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)} on {value.device}"
    raise RuntimeError(f"{OP}: {name} is {value}, but must {requirement}")


def _check_tensors(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> None:
    optional = () if bias is None else (("bias", bias),)
    for name, tensor in (("hidden", hidden), ("weight", weight), ("labels", labels), *optional):
        check_tensor(OP, name, tensor)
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
    if bias is not None and (bias.dtype != hidden.dtype or bias.shape != weight.shape[:1]):
        _refuse("bias", bias, f"be {hidden.dtype}, as hidden is, with shape [V] = [{weight.shape[0]}]")
    if labels.dtype not in (torch.int32, torch.int64):
        _refuse("labels", labels, "be int32 or int64")
    if labels.shape != hidden.shape[:-1]:
        _refuse("labels", labels, f"have the leading shape of hidden, {list(hidden.shape[:-1])}")
    if weight.shape[0] > MAX_SIZE or weight.shape[1] > MAX_SIZE:
        _refuse("weight", weight, f"have at most {MAX_SIZE} rows and columns")
    if labels.numel() > MAX_SIZE:
        _refuse("labels", labels, f"have at most {MAX_SIZE} elements")


def _check_reduction(reduction: str, num_items_in_batch: int | Tensor | None) -> None:
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        _refuse("reduction", repr(reduction), 'be "mean", "sum" or "none"')
    if reduction != "mean" and num_items_in_batch is not None:
        _refuse("num_items_in_batch", num_items_in_batch, f'be None, since reduction is "{reduction}"')


def _checked(options: Options, frozen_features: int) -> Options:
    """The options in Python's own types, as the op takes them."""
    ignore_index, logit_scale, softcap, label_smoothing, z_loss_weight, with_statistics, skips, _ = options
    for name, value in (("z_loss_weight", z_loss_weight), ("logit_scale", logit_scale), ("softcap", softcap)):
        if not (isinstance(value, Real) and abs(value) <= torch.finfo(torch.float32).max):
            _refuse(name, value, "be a number that is finite in float32")
    if softcap < 0:
        _refuse("softcap", softcap, "be positive, or 0 for no cap")
    if not (isinstance(label_smoothing, Real) and 0 <= float(label_smoothing) <= 1):
        _refuse("label_smoothing", label_smoothing, "be a number from 0 to 1")
    if not isinstance(ignore_index, Integral):
        _refuse("ignore_index", ignore_index, "be an int")
    if not isinstance(skips, bool):
        _refuse("skip_ignored", skips, "be True or False")
    return Options(
        int(ignore_index),
        float(logit_scale),
        float(softcap),
        float(label_smoothing),
        float(z_loss_weight),
        with_statistics,
        skips,
        frozen_features,
    )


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
