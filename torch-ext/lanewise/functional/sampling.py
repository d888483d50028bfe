"""The next token from each row of logits. Generation uses these, and they are not public."""

from __future__ import annotations

import torch
from torch import Tensor

from .._ops import ops
from .dispatch import check_numbers, check_tensor, fake, reports_out_of_memory

_greedy = ops.greedy.default
_sample = ops.sample.default


def greedy(logits: Tensor) -> Tensor:
    """`logits.argmax(-1)` for logits [B, V]: the first NaN, or else the first of the highest."""
    check_tensor("greedy", "logits", logits)
    return _greedy(logits)


def sample(
    logits: Tensor,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    noise: Tensor | None = None,
) -> Tensor:
    """Draws int64 tokens [B] from logits [B, V], as transformers' warpers and `torch.multinomial` do in f32.

    The options apply in their order here. Top-k keeps every token that ties with the k-th. Of tokens that tie
    at top-p's edge, it keeps as many as its mass needs, from the highest index. Transformers keeps the same
    ones on a GPU, where its sort is stable, and as many on the CPU.

    `noise` is float32 [B, V], from Exp(1). By default it is drawn as `torch.multinomial` draws it, so a seed
    gives the same tokens apart from near ties. A row with NaN, +inf or nothing but -inf gives -1.
    """
    check_tensor("sample", "logits", logits)
    check_numbers("sample", temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    return _sample(logits, _noise_for(logits) if noise is None else noise, temperature, top_k, top_p, min_p)


@reports_out_of_memory
def _noise_for(logits: Tensor) -> Tensor:
    return torch.empty(logits.shape, dtype=torch.float32, device=logits.device).exponential_()


@fake("greedy")
@fake("sample")
def _(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape[:1], dtype=torch.int64)
