"""Chooses the buffers and the step that advance a model's cache."""

from __future__ import annotations

from typing import Any

from .buffers import Buffers, Table
from .compressed import CompressedBuffers, CompressedStep
from .latent import LatentBuffers, LatentStep
from .step import Step
from .store import Graphs

_BY_MODEL_TYPE: dict[str, tuple[Any, type[Step]]] = {
    "deepseek_v3": (LatentBuffers, LatentStep),
    "glm4_moe_lite": (LatentBuffers, LatentStep),
    "deepseek_v4": (CompressedBuffers, CompressedStep),
}


def has_own_buffers(model: Any) -> bool:
    return model.config.model_type in _BY_MODEL_TYPE


def buffers_and_step(model: Any, cache: Any, table: Table, graphs: Graphs) -> tuple[Any, type[Step]]:
    if not has_own_buffers(model):
        return Buffers(cache), Step
    buffers, step = _BY_MODEL_TYPE[model.config.model_type]
    return buffers(model, cache, table, graphs), step
