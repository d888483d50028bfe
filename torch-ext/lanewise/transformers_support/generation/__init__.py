"""Runs the decode steps of `generate` as graphs. Unlike its parent, it imports transformers as it loads."""

from __future__ import annotations

from typing import Any

from transformers import GenerationMixin

from .. import patching
from .drafts import assisted_decoding, compiled_call, valid_auto_compile_criteria
from .loop import sample
from .session import STEPS, Steps, why_not_replayed

__all__ = ["register", "serve", "why_not_replayed"]


def register() -> None:
    """`generate` looks its loops up on the class. The wrappers leave a model that is not switched alone."""
    patching.wrap_function(GenerationMixin, "_sample", sample)
    patching.wrap_function(GenerationMixin, "_assisted_decoding", assisted_decoding)
    patching.wrap_function(GenerationMixin, "_valid_auto_compile_criteria", valid_auto_compile_criteria)
    patching.wrap_function(GenerationMixin, "get_compiled_call", compiled_call)


def serve(model: Any) -> None:
    if isinstance(model, GenerationMixin):
        register()
        vars(model)[STEPS] = Steps()
