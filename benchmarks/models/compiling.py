"""torch.compile, one decoder layer at a time. Layers share code, so it takes seconds and not minutes."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from .steps import cache_keyword


class _LayerCache:
    """One layer's cache. Every layer calls itself layer 0, since its number would be compiled in."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        return self.layer.update(keys, values)


def _run_layer(layer: Any, *arguments: Any, **options: Any) -> Any:
    return type(layer).forward(layer, *arguments, **options)


def compile_layers(model: Any, mode: str | None) -> None:
    compiled, keyword = (
        torch.compile(_run_layer, fullgraph=True, dynamic=False, mode=mode),
        cache_keyword(model),
    )

    def forward(layer: Any, index: int, *arguments: Any, **options: Any) -> Any:
        options[keyword] = _LayerCache(options[keyword].layers[index])
        return compiled(layer, *arguments, **options)

    for index, layer in enumerate(model.model.layers):
        layer.self_attn.layer_idx = 0
        layer.forward = partial(forward, layer, index)
    model.model.norm.forward = torch.compile(model.model.norm.forward, dynamic=False)
    model.model.rotary_emb.forward = torch.compile(model.model.rotary_emb.forward, dynamic=False)
