"""Keeps transformers' tables of tied weights true for packed modules. Imports no transformers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from ...modules.packed import is_packed
from ..pretrained import is_pretrained
from ..wrappers import own_name


def formats_in(model: nn.Module) -> dict[str, Sequence[str]]:
    """The formats of each packed module, by its name in a checkpoint."""
    modules: Any = model.named_modules(remove_duplicate=False)
    return {own_name(model, name): list(module.formats) for name, module in modules if is_packed(module)}


def record_ties(pretrained: nn.Module) -> None:
    """Packed weights are tied in their scales too. Two that differ in format are no longer tied."""
    for model in filter(is_pretrained, pretrained.modules()):
        formats = formats_in(model)
        for table in ("_tied_weights_keys", "all_tied_weights_keys"):
            ties = getattr(model, table, None)
            if isinstance(ties, dict) and (updated := _updated(ties, formats)) != ties:
                setattr(model, table, updated)


def _updated(ties: dict[str, str], formats: dict[str, Sequence[str]]) -> dict[str, str]:
    updated = {}
    for target, source in ties.items():
        one, other = (formats.get(key.removesuffix(".weight")) for key in (target, source))
        if one == other and not target.endswith(".weight_scales"):
            updated[target] = source
            if one:
                updated[f"{target}_scales"] = f"{source}_scales"
    return updated
