"""Hyper-connections, as in DeepSeek V4: a residual x [..., n, H] of n streams that each sublayer remixes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._ops import ops
from .dispatch import autocast_dtype, cast, check_numbers, fake, forward_only

_mix = ops.hyper_connection_mix.default
_collapse = ops.hyper_connection_collapse.default
_expand = ops.hyper_connection_expand.default


def hyper_connection_mix(
    x: Tensor,
    fn: Tensor,
    base: Tensor,
    scale: Tensor,
    *,
    iterations: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Each token's float32 mixing weights: pre [..., n], post [..., n] and comb [..., n, n].

    `fn` is [n * (n + 2), n * H], `base` has a value for each of its rows, and `scale` is [3]. With the final
    head's `fn` [n, n * H] and `scale` [1], post and comb are None.
    """
    check_numbers("hyper_connection_mix", eps=eps, norm_eps=norm_eps)
    dtype = autocast_dtype("hyper_connection_mix", "x", x)
    if dtype is not None:
        x = cast(x, dtype)
    tensors = {"x": x, "fn": fn, "base": base, "scale": scale}
    pre, post, comb = forward_only("hyper_connection_mix", _mix, tensors, iterations, eps, norm_eps)
    return (pre, post, comb) if post.shape[-1] else (pre, None, None)


def hyper_connection_collapse(x: Tensor, pre: Tensor, *, gated: bool = False, scale: float = 1.0) -> Tensor:
    """A sublayer's input [..., H]: scale * sum over i of pre[i] * x[i].

    With `gated`, `pre` has the shape and dtype of x, and its sigmoid weighs each channel.
    """
    check_numbers("hyper_connection_collapse", scale=scale)
    dtype = autocast_dtype("hyper_connection_collapse", "x", x)
    if dtype is not None:
        x, pre = cast(x, dtype), cast(pre, dtype) if gated else pre
    return forward_only("hyper_connection_collapse", _collapse, {"x": x, "pre": pre}, gated, scale)


def hyper_connection_expand(y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None = None) -> Tensor:
    """The next residual, given a sublayer's output y [..., H].

    Stream j is post[j] * y + sum over i of comb[i, j] * x[i]. Without `comb`, it is post[j] * y + x[j].
    """
    dtype = autocast_dtype("hyper_connection_expand", "y", y)
    if dtype is not None:
        y, x = cast(y, dtype), cast(x, dtype)
    return forward_only("hyper_connection_expand", _expand, {"y": y, "x": x, "post": post, "comb": comb})


@fake("hyper_connection_mix")
def _(x: Tensor, fn: Tensor, *_: Any) -> tuple[Tensor, ...]:
    *tokens, streams, _hidden = x.shape
    mixed = 0 if fn.shape[0] == streams else streams
    tails = ([streams], [mixed], [mixed, mixed])
    return tuple(x.new_empty([*tokens, *tail], dtype=torch.float32) for tail in tails)


@fake("hyper_connection_collapse")
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-2], x.shape[-1]))


@fake("hyper_connection_expand")
def _(y: Tensor, x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)
