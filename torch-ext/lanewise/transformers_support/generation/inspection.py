"""What in a model stands in the way of a graph, and whether the model has changed since one was captured."""

from __future__ import annotations

import itertools
import os
from collections import OrderedDict
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from transformers import PreTrainedConfig

from .. import internals, patching
from ..names import is_ours

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# nn.Module's containers that a forward pass does not read.
_UNREAD = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules", *_HOOKS}
_CONSTANTS = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_CONTAINERS = frozenset({dict, OrderedDict, list, tuple, set})
_PLAIN_TENSORS = frozenset({Tensor, nn.Parameter})
_OUR_HOOKS = ("transformers.", patching.__name__)  # transformers' own are idle unless outputs are recorded.


def obstacle(model: Any) -> str | None:
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if not is_ours(internals.implementation_of(model.config.get_text_config(decoder=True), "attn")):
        return "its attention is not Lanewise's"
    if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        return "a forward hook is registered for all modules"
    for name, module in model.named_modules():
        if what := _obstacle_in(module):
            return f"{name or 'the model'} {what}"
    return (
        "its weights are on several devices"
        if len({each.device for each in model.parameters()}) > 1
        else None
    )


def _obstacle_in(module: nn.Module) -> str | None:
    hook = vars(module).get("_hf_hook")
    if any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook])):
        return "is offloaded"
    if hook is not None and type(hook).__name__ != "AlignDevicesHook":
        return f"has accelerate's {type(hook).__name__}"
    for hooks in _HOOKS:
        if any(
            not str(getattr(each, "__module__", "")).startswith(_OUR_HOOKS)
            for each in vars(module)[hooks].values()
        ):
            return "has a forward hook, which a replay would not call"
    if any(each is not None and type(each) not in _PLAIN_TENSORS for each in module._parameters.values()):
        return "has a weight that is sharded, or packed by another library"
    if patching.has_foreign_forward(module) or vars(module).get("_compiled_call_impl"):
        return "has a forward that other code has replaced or compiled"
    return None


class Watch:
    """Every attribute that a step could read: of modules, of their configs, and inside their containers."""

    def __init__(self, model: nn.Module) -> None:
        self._views: list[Any] = []
        self._tensors: list[Tensor] = []
        self._seen: set[int] = set()
        # It holds no module or tensor, so it can outlive the call.
        self.fingerprint: list[Any] = [torch.is_inference_mode_enabled(), os.environ.get("LANEWISE_GPU_PATH")]
        self._add((model,))
        self._first = self._identities()

    def is_unchanged(self) -> bool:
        """Much cheaper than a new Watch, so it can run at each step."""
        return self._identities() == self._first

    def _identities(self) -> tuple[list[int], list[int]]:
        values = itertools.chain.from_iterable(self._views)
        return list(map(id, values)), list(map(Tensor.data_ptr, self._tensors))

    def _add(self, values: Any) -> None:
        note, views = self.fingerprint.append, self._views
        for value in values:
            kind = type(value)
            if kind in _CONSTANTS:
                note(value)
            elif kind in _CONTAINERS:
                inside = value.values() if isinstance(value, dict) else value
                views.append(inside)
                note(len(value))
                if value and id(value) not in self._seen:
                    self._seen.add(id(value))
                    self._add(inside)
            elif kind in _PLAIN_TENSORS:
                self._tensors.append(value)
                note((value.data_ptr(), value.dtype, value.shape, value.stride()))
            elif isinstance(value, (nn.Module, PreTrainedConfig)) and id(value) not in self._seen:
                self._seen.add(id(value))
                note((id(value), getattr(kind, "forward", kind)))
                views.append(vars(value).values())
                self._add([each for name, each in vars(value).items() if name not in _UNREAD])
            else:  # PEFT binds a method anew for each call.
                note(id(value.__func__ if kind is MethodType else value))
