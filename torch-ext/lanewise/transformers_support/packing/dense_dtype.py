"""Keeps each packed module's `dense_dtype` equal to its model's dtype."""

from __future__ import annotations

from torch import nn

from ...modules.packed import is_packed
from ..wrappers import own_path


def follow_dtype(model: nn.Module) -> None:
    """Follows a cast that bypassed `Module.to`, as PEFT's does by assigning to `param.data`."""
    packed = list(filter(is_packed, model.modules()))
    dtypes = [
        weight.dtype
        for name, weight in (model.named_parameters() if packed else ())
        if weight.is_floating_point() and own_path(model, name.rpartition(".")[0]) is not None
    ]
    for module in packed:
        if dtypes and module.dense_dtype not in dtypes:
            vars(module)["dense_dtype"] = dtypes[0]
