"""The prefill of `generate`, whose time is mostly the host's up to a few thousand tokens."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .. import internals

_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


def prefill(model: Any, cache: Any, input_ids: Tensor, config: Any, kwargs: dict[str, Any]) -> Any:
    """transformers' own, except that an empty layer of the cache keeps the first states that it is given."""
    plain = (each for each in cache.layers if type(each) in _PLAIN_LAYERS and "update" not in vars(each))
    empty = [each for each in plain if not each.is_initialized and not getattr(each, "record_past", False)]
    for layer in empty:
        layer.update = partial(_first_update, layer)
    try:
        return internals.prefill(model, input_ids, config, kwargs)
    finally:
        for layer in empty:
            vars(layer).pop("update", None)


def _first_update(layer: Any, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The layer's own makes two empty tensors and copies into two more. A sliding one also syncs."""
    del layer.update
    if layer.is_initialized or not (_fills_its_storage(keys) and _fills_its_storage(values)):
        return layer.update(keys, values, *args, **kwargs)
    layer.dtype, layer.device, layer.is_initialized = keys.dtype, keys.device, True
    layer.keys, layer.values = keys, values
    if layer.is_sliding:
        layer.cumulative_length = keys.shape[-2]
        layer.keys, layer.values = (each[:, :, 1 - layer.sliding_window :] for each in (keys, values))
    return keys, values


def _fills_its_storage(states: Tensor) -> bool:
    """A slice of a fused projection would keep the queries alive too."""
    return type(states) is Tensor and states.untyped_storage().nbytes() == states.nbytes
