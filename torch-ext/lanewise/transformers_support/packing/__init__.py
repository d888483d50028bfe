"""Packs a whole model's weights, and saves and loads a packed model."""

from ...modules.packed import creation_hooks
from .convert import dequantize_, quantize_
from .guards import install_guards

__all__ = ["dequantize_", "quantize_"]

creation_hooks.append(install_guards)
