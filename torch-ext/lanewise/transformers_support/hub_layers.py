"""Sets aside the Hub layers that transformers fetches by default for a GPU, where ours take their place."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Callable

from torch import nn

from ..modules.gating import HUB_REPOSITORY
from . import patching

# Fusion and replay need these layers' own code. The rest, such as Mamba's scans and the delta rule's
# backward pass, are functions that we have no kernel for, so they stay.
_IN_THE_WAY = (
    *("RMSNorm", "RMSNormGated", "rotary_pos_emb", "Qwen3_5GatedDeltaNet"),
    *("SiLU", "GeLU", "GeluTanh", "FastGELU", "NewGELU", "QuickGELU"),
)


def register() -> None:
    from transformers import modeling_utils

    patching.wrap_function(modeling_utils, "kernelize", _kernelize)


def _kernelize(original: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """`train` and `eval` call this, and it overwrites or clears the forward of each layer that it knows."""
    original(model, *args, **kwargs)
    patching.modules_were_swapped(model)


def set_aside(model: nn.Module, modules: Iterable[nn.Module]) -> None:
    if _has_default_layers(model) and (layers := list(filter(_is_in_the_way, modules))):
        from kernels import get_loaded_kernels

        packages = {each.module.__name__ for each in get_loaded_kernels()}
        for layer in layers:
            patching.drop_forward_from(packages, layer)


def put_back(model: Any, modules: Iterable[nn.Module]) -> None:
    if _has_default_layers(model) and any(map(_is_in_the_way, modules)):
        model.set_use_kernels(True)


def _has_default_layers(model: nn.Module) -> bool:
    """With a `kernel_config`, they are the user's choice."""
    return getattr(model, "use_kernels", False) and getattr(model, "kernel_config", None) is None


def _is_in_the_way(module: nn.Module) -> bool:
    return HUB_REPOSITORY in vars(module) and getattr(module, "kernel_layer_name", None) in _IN_THE_WAY
