"""The loss's loop over chunks of tokens: a GEMM for the logits, our kernel, and the gradients' GEMMs."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .dispatch import reports_out_of_memory

_MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS = 256, 2048
_MAX_CHUNKS = 32  # Each chunk adds one rounding to the weight's gradient.
_ROW_ALIGNMENT = 64


class Options(NamedTuple):
    """In the order of `sweep`'s arguments."""

    ignore_index: int = -100
    logit_scale: float = 1.0
    softcap: float = 0.0
    label_smoothing: float = 0.0
    z_loss_weight: float = 0.0
    with_statistics: bool = False  # Each token's entropy, and 1 where its label is the likeliest.
    skip_ignored: bool = False
    frozen_features: int = 0  # The weight's gradient leaves out this many of its first columns.


def _chunk_rows(tokens: int, features: int) -> int:
    """A chunk's logits take no more memory than the weight, within the limits above."""
    most = min(max(2 ** (features.bit_length() - 1), _MIN_CHUNK_ROWS), _MAX_CHUNK_ROWS)
    chunks = min(math.ceil(tokens / most), _MAX_CHUNKS)
    return min(tokens, math.ceil(tokens / chunks / _ROW_ALIGNMENT) * _ROW_ALIGNMENT)


def _new_outputs(
    hidden: Tensor, weight: Tensor, options: Options, for_hidden: bool, for_weight: bool, for_bias: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    vocabulary, features = weight.shape
    return (
        hidden.new_empty((3 if options.with_statistics else 1, hidden.shape[0]), dtype=torch.float32),
        hidden.new_empty(hidden.shape if for_hidden else (0,)),
        hidden.new_empty((vocabulary, features - options.frozen_features) if for_weight else (0,)),
        hidden.new_empty(vocabulary if for_bias else 0, dtype=torch.float32),
    )


# A custom op, so that torch.compile does not unroll the loop or copy its buffer.
@torch.library.custom_op(add_op_namespace_prefix("vocab_ce_sweep"), mutates_args=())
@reports_out_of_memory
def sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    gain: Tensor | None,
    channel_gains: Tensor | None,
    ignore_index: int,
    logit_scale: float,
    softcap: float,
    label_smoothing: float,
    z_loss_weight: float,
    with_statistics: bool,
    skip_ignored: bool,
    frozen_features: int,
    for_hidden: bool,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each token's loss and statistics [1 or 3, T], and the gradients that are asked for.

    Those are of the sum of each loss times `gain / logit_scale`, where `gain` is a scalar or [T]. The
    weight's is also times `channel_gains`, one for each of its columns.
    """
    terms = ignore_index, logit_scale, softcap, label_smoothing, z_loss_weight, with_statistics
    options = Options(*terms, skip_ignored, frozen_features)
    outputs = _new_outputs(hidden, weight, options, for_hidden, for_weight, for_bias)
    results, grad_hidden, grad_weight, grad_bias = outputs
    (tokens, features), vocabulary = hidden.shape, len(weight)
    is_ignored, kept = labels == ignore_index, None
    if skip_ignored or hidden.is_cpu:
        labelled = (~is_ignored).nonzero()[:, 0]  # The one sync.
        if len(labelled) < tokens:
            kept, tokens = labelled, len(labelled)
            results.zero_()
            grad_hidden.zero_()
    if for_bias:
        grad_bias.zero_()
    if tokens == 0:
        grad_weight.zero_()
        return outputs

    weight = weight if weight.stride(1) == 1 and weight.stride(0) >= features else weight.contiguous()
    f32_bias = None if bias is None else bias.float()
    rows = _chunk_rows(tokens, features)
    buffer = hidden.new_empty(rows, math.ceil(vocabulary / _ROW_ALIGNMENT) * _ROW_ALIGNMENT)
    if vocabulary % 8:  # The kernel reads eight logits at a time.
        buffer[:, vocabulary:].zero_()
    for first in range(0, tokens, rows):
        chunk = slice(first, first + rows) if kept is None else kept[first : first + rows]
        x = hidden[chunk].masked_fill(is_ignored[chunk, None], 0)  # Padding may hold NaN, and 0 * NaN is NaN.
        padded = buffer[: len(x)]
        logits = padded[:, :vocabulary]
        if bias is None:
            logits.addmm_(x, weight.T, beta=0, alpha=logit_scale)
        else:
            torch.addmm(bias, x, weight.T, beta=logit_scale, alpha=logit_scale, out=logits)
        gains = gain[chunk] if gain is not None and gain.dim() else gain
        results[:, chunk] = ops.cross_entropy_rows(padded, x, weight, f32_bias, labels[chunk], gains, *terms)
        grad_logits = logits
        if for_hidden and kept is None:
            torch.mm(grad_logits, weight, out=grad_hidden[chunk])
        elif for_hidden:
            grad_hidden[chunk] = torch.mm(grad_logits, weight, out=torch.empty_like(x))
        if for_weight:
            x = x[:, frozen_features:]
            x = x if channel_gains is None else x.mul_(channel_gains)
            grad_weight.addmm_(grad_logits.T, x, beta=int(first > 0))
        if for_bias:
            grad_bias += grad_logits.sum(0, dtype=torch.float32)
    return outputs


@sweep.register_fake
def _(hidden: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _new_outputs(hidden, weight, Options(*others[4:-3]), *others[-3:])
