"""Layers of a `DynamicCache` that hold their keys and values as e4m3."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

_LARGEST = 448.0
_HEADROOM = 16  # A later key or value may be this many times the first ones' largest, and not saturate.
# A text's first tokens can have tiny values, so it takes this many to trust a descale below 1.
_TELLING_TOKENS, _LEAST_DESCALE = 32, 2.0**-4


class Fp8Layer(DynamicLayer):
    """A decode step of ours reads the codes in place. Any other call gets a decoded copy of this layer."""

    descales: Tensor  # f32 [2, kv_heads], for keys and for values. Powers of two, so they round nothing.

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.get_seq_length():
            self.descales = _descales_for(key_states, value_states)
        descales = self.descales.to(key_states.dtype)[..., None, None]
        codes = super().update(*map(_encoded, (key_states, value_states), descales), *args, **kwargs)
        return tuple(each.to(descale.dtype).mul_(descale) for each, descale in zip(codes, descales))


class Fp8SlidingWindowLayer(Fp8Layer, DynamicSlidingWindowLayer):
    pass


FP8_CLASSES: dict[type, type] = {DynamicLayer: Fp8Layer, DynamicSlidingWindowLayer: Fp8SlidingWindowLayer}


def round_in_place(layer: Any) -> None:
    """Gives a layer its FP8 class, and rounds what it already holds."""
    if layer.get_seq_length():
        states = layer.keys, layer.values
        descales = _descales_for(*states)
        layer.keys, layer.values = map(_encoded, states, descales.to(layer.keys.dtype)[..., None, None])
        layer.descales = descales.to(layer.device)  # The states may be offloaded.
    else:
        layer.is_initialized = False
    layer.__class__ = FP8_CLASSES[type(layer)]


def _descales_for(keys: Tensor, values: Tensor) -> Tensor:
    largest = torch.stack(
        [each.detach().nan_to_num(0, 0, 0).abs_().amax((0, 2, 3)) for each in (keys, values)]
    )
    least = _LEAST_DESCALE if keys.shape[2] >= _TELLING_TOKENS else 1.0
    return (largest.float() * (_HEADROOM / _LARGEST)).clamp_(min=least).log2_().ceil_().exp2_()


def _encoded(states: Tensor, descale: Tensor) -> Tensor:
    return (states / descale).clamp_(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)
