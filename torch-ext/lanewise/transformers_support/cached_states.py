"""Reads and writes a recurrent layer of a cache, whose attributes differ between versions of transformers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..functional.dispatch import wants_gradient

_COUNT = "cumulative_length_linear"  # A 0-dim tensor of the tokens so far. Early versions have none.


def is_plain(cache: Any, index: int) -> bool:
    """Whether the cache's layer is transformers' own, with one pair of states that need no gradient."""
    layers = getattr(cache, "layers", ())
    is_own = index < len(layers) and type(layers[index]).__name__ == "LinearAttentionLayer"
    return is_own and layers[index].number_of_states == 1 and not wants_gradient(*read(layers[index]))


def read(layer: Any) -> tuple[Any, Any]:
    """Both states, or None twice at the start of a text."""
    return (layer.conv_states[0], layer.recurrent_states[0]) if layer.has_previous_state[0] else (None, None)


def write(cache: Any, index: int, conv_state: Tensor, state: Tensor, tokens: int) -> None:
    """For a layer that records no past. Its own methods take the convolution's inputs, and not its state."""
    layer = cache.layers[index]
    if layer.conv_states[0] is None and type(cache).__name__ == "DynamicCache":
        _adopt(layer, conv_state, state, tokens)
        return
    if layer.conv_states[0] is None:  # This also tells a compiler that the states will not move.
        layer.lazy_initialization(conv_states=conv_state, recurrent_states=state)
    if hasattr(layer, _COUNT):
        getattr(layer, _COUNT).add_(tokens)
    layer.conv_states[0].copy_(conv_state)
    layer.recurrent_states[0].copy_(state)
    layer.has_previous_state[0] = True


def _adopt(layer: Any, conv_state: Tensor, state: Tensor, tokens: int) -> None:
    """`lazy_initialization` and the copies would take six launches, and wait for the device."""
    layer.conv_states[0], layer.recurrent_states[0] = conv_state, state
    layer.dtype, layer.device, layer.conv_kernel_size[0] = (
        conv_state.dtype,
        state.device,
        conv_state.shape[-1],
    )
    layer.is_conv_states_initialized[0] = layer.is_recurrent_states_initialized[0] = True
    layer.has_previous_state[0] = True
    set_count(layer, state.new_full((), tokens, dtype=torch.int64))


def set_count(layer: Any, count: Tensor) -> None:
    if hasattr(layer, _COUNT):
        setattr(layer, _COUNT, count)


def states_to_keep(layer: Any) -> int:
    """For how many of the last tokens a layer that records its past wants the recurrent state."""
    return getattr(layer, "recurrent_states_to_keep", 0)
