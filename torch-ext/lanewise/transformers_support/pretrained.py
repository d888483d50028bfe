"""Finds the transformers models inside a module, without importing transformers."""

from __future__ import annotations

from typing import Any

from torch import nn


def config_of(module: nn.Module) -> Any:
    config = vars(module).get("config")
    return config if hasattr(config, "model_type") else None


def is_pretrained(module: nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix") and config_of(module) is not None


def outermost_pretrained(module: nn.Module) -> list[Any]:
    """The transformers models that `module` is or wraps, as PEFT's wrappers do."""
    if is_pretrained(module):
        return [module]
    return [found for child in module.children() for found in outermost_pretrained(child)]
