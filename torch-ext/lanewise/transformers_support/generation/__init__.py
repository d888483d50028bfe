"""Runs the decode steps of `generate` as graphs. Unlike its parent, it imports transformers as it loads."""

from __future__ import annotations

from typing import Any

from transformers import GenerationMixin, PreTrainedModel

from .. import internals, patching
from .drafts import assisted_decoding, compiled_call, valid_auto_compile_criteria
from .loop import sample
from .obstacles import obstacle_in_model
from .store import STORE, Store

__all__ = ["register", "serve", "why_not_replayed"]


def register() -> None:
    """`generate` looks its loops up on the class. The wrappers leave a model that is not switched alone."""
    patching.wrap_function(GenerationMixin, internals.SAMPLING_LOOP, sample)
    patching.wrap_function(GenerationMixin, internals.ASSISTED_LOOP, assisted_decoding)
    patching.wrap_function(GenerationMixin, internals.WANTS_COMPILING, valid_auto_compile_criteria)
    patching.wrap_function(PreTrainedModel, "get_compiled_call", compiled_call)


def serve(model: Any) -> None:
    if isinstance(model, GenerationMixin):
        register()
        vars(model)[STORE] = Store()


def why_not_replayed(model: Any) -> str | None:
    store = vars(model).get(STORE)
    if store is None:
        return "it is not switched; call register_transformers(model=model)"
    lacks_graphs = None if model.device.type == "cuda" else "the CPU has no graphs"
    return obstacle_in_model(model) or store.why_not or lacks_graphs
