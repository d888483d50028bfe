"""Reads and writes a recurrent layer of a cache, whose attributes differ between versions of transformers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def has_one_pair(cache: Any, index: int) -> bool:
    """Whether the cache's layer is transformers' own, for one convolution state and one recurrent state."""
    layers = getattr(cache, "layers", ())
    is_own = index < len(layers) and type(layers[index]).__name__ == "LinearAttentionLayer"
    return is_own and layers[index].number_of_states == 1


def read(layer: Any) -> tuple[Any, Any]:
    """Both states, or None twice at the start of a text."""
    return (layer.conv_states[0], layer.recurrent_states[0]) if layer.has_previous_state[0] else (None, None)


def write(layer: Any, conv_state: Tensor, state: Tensor, tokens: int) -> None:
    """For a layer that records no past. Its own methods take the convolution's inputs, and not its state."""
    if layer.conv_states[0] is None:
        # The layer would copy its count from the host, which waits for the device.
        set_count(layer, state.new_zeros((), dtype=torch.int64))
        layer.lazy_initialization(conv_states=conv_state, recurrent_states=state)
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.add_(tokens)
    layer.conv_states[0].copy_(conv_state)
    layer.recurrent_states[0].copy_(state)
    layer.has_previous_state[0] = True


def set_count(layer: Any, count: Tensor) -> None:
    """The 0-dim tensor in which the layer counts its tokens, in versions that have one."""
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear = count


def states_to_keep(layer: Any) -> int:
    """For how many of the last tokens a layer that records its past wants the recurrent state."""
    return getattr(layer, "recurrent_states_to_keep", 0)
