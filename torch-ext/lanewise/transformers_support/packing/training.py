"""Packed weights are frozen, which trainers and PEFT cannot tell. These keep them from acting otherwise."""

from __future__ import annotations

import warnings
from typing import Any, Callable

from torch import nn

from ...modules.packed import is_packed


def warn_if_trained_whole(model: nn.Module, mode: bool = True) -> None:
    """Adapters freeze the dense weights, and so does a user who has chosen what to train."""
    floats = (weight for weight in model.parameters() if weight.is_floating_point())
    if mode and all(weight.requires_grad for weight in floats) and any(map(is_packed, model.modules())):
        warnings.warn(
            "Lanewise: packed weights are frozen, so this model trains only its dense ones, such as norms; "
            "add an adapter, or call dequantize_(model) first",
            stacklevel=2,  # One place for a model and its parts, so that it is shown once.
        )


def embedding_to_save(original: Callable[..., Any], model: nn.Module, layer: Any, is_targeted: bool) -> Any:
    """PEFT stores the base of an adapted embedding or head. Packed bytes would fit no other format."""
    if is_targeted and is_packed(getattr(layer, "base_layer", layer)):
        return None
    return original(model, layer, is_targeted)
