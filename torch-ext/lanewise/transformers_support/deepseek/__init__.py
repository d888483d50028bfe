"""DeepSeek V4's layers on our ops. They are known by class, and a call that the ops cannot run is theirs."""

from __future__ import annotations

from typing import Any, Callable

from torch import nn

from ..wrappers import known_class
from . import attention, indexer, streams, tokenwise

__all__ = ["KINDS", "choose", "why_attention_stays"]

KINDS = ("attention", "indexer", "hyper-connection")  # Besides those that any model has.
_ATTENTION = "DeepseekV4Attention"
# For each class: its kind, our forward, and what says why a module of it cannot have that.
_LAYERS: dict[str, tuple[str, Callable[..., Any], Any]] = {
    _ATTENTION: ("attention", attention.run_attention, attention.why_unfit),
    "DeepseekV4Indexer": ("indexer", indexer.run_indexer, indexer.why_unfit),
    "DeepseekV4HyperConnection": ("hyper-connection", streams.run_connection, streams.why_unfit),
    "DeepseekV4HyperHead": ("hyper-connection", streams.run_head, streams.why_unfit),
    "DeepseekV4DecoderLayer": ("hyper-connection", streams.run_layer, streams.why_layer_is_unfit),
    "DeepseekV4GroupedLinear": ("projection", tokenwise.run_grouped_linear, None),
    "DeepseekV4RMSNorm": ("norm", tokenwise.run_norm, None),
    "DeepseekV4UnweightedRMSNorm": ("norm", tokenwise.run_norm, None),
}


def choose(module: nn.Module) -> tuple[str, Callable[..., Any], str | None] | None:
    """The module's kind, our forward, and why it cannot have that. None if it is not DeepSeek V4's."""
    name = known_class(module, _LAYERS)
    if name is None:
        return None
    kind, forward, why_unfit = _LAYERS[name]
    return kind, forward, why_unfit(module) if why_unfit else None


def why_attention_stays(module: nn.Module) -> str | None:
    return attention.why_unfit(module) if known_class(module, (_ATTENTION,)) else None
