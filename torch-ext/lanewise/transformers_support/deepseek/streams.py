"""The hyper-connections, which mix the residual's streams around each sublayer."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...functional.dispatch import wants_gradient
from ...functional.hyper_connection import (
    hyper_connection_collapse,
    hyper_connection_expand,
    hyper_connection_mix,
)
from ...functional.tokenwise import suit_kernels
from .calls import suits
from .tokenwise import epsilon_of

_MOST_STREAMS = 16


def why_unfit(connection: Any) -> str | None:
    streams, fn = connection.hc_mult, connection.fn if hasattr(connection, "fn") else connection.hc_fn
    if streams > _MOST_STREAMS or fn.shape[1] // streams % 8:
        return f"it has over {_MOST_STREAMS} streams, or 8 does not divide their width"
    return None


def why_layer_is_unfit(layer: Any) -> str | None:
    return why_unfit(layer.attn_hc)


def run_connection(connection: Any, hidden_streams: Tensor) -> Any:
    if not suits(connection, hidden_streams):
        return type(connection).forward(connection, hidden_streams)
    pre, post, comb = hyper_connection_mix(
        hidden_streams,
        connection.fn,
        connection.base,
        connection.scale,
        iterations=max(connection.hc_sinkhorn_iters, 1),
        eps=connection.hc_eps,
        norm_eps=epsilon_of(connection.input_norm),
    )
    return post, comb, hyper_connection_collapse(hidden_streams, pre)


def run_head(head: Any, x: Tensor) -> Tensor:
    if not suits(head, x):
        return type(head).forward(head, x)
    parameters = head.hc_fn, head.hc_base, head.hc_scale
    pre = hyper_connection_mix(x, *parameters, eps=head.eps, norm_eps=epsilon_of(head.input_norm))[0]
    return hyper_connection_collapse(x, pre)


def run_layer(layer: Any, hidden_states: Tensor, input_ids: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    if args or not suits(layer, hidden_states):
        return type(layer).forward(layer, hidden_states, input_ids, *args, **kwargs)
    post, comb, x = layer.attn_hc(hidden_states)
    y, _ = layer.self_attn(hidden_states=layer.input_layernorm(x), **kwargs)
    hidden_states = _expand(y, hidden_states, post, comb)
    post, comb, x = layer.ffn_hc(hidden_states)
    y = layer.mlp(layer.post_attention_layernorm(x), input_ids=input_ids)
    return _expand(y, hidden_states, post, comb)


def _expand(y: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    if suit_kernels(y, x) and not wants_gradient(post, comb):
        return hyper_connection_expand(y, x, post, comb)
    # A hook has brought in a tensor of its own, such as a steering vector that trains.
    return post.to(x.dtype)[..., None] * y[..., None, :] + comb.to(x.dtype).mT @ x
