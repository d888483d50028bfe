"""Whether a model has changed since a graph was captured.

A large model has some 20,000 attributes, and each call of `generate` reads them all. So they are walked a
level at a time, in loops that run in C.
"""

from __future__ import annotations

import operator
import os
import weakref
from itertools import chain, compress
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from transformers import PreTrainedConfig

GLOBAL_HOOKS = (torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks)

_CONSTANT, _CONTAINER, _OWNER, _TENSOR, _METHOD, _OTHER = _KINDS = range(6)
_SELECTORS = [bytes(code == kind for code in range(256)) for kind in _KINDS]  # For `bytes.translate`.
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)
_LAYOUT: tuple[Any, ...] = (Tensor.size, Tensor.stride)


class _Kinds(dict):
    def __missing__(self, cls: type) -> int:
        if issubclass(cls, (dict, list, tuple, set, frozenset)):
            kind = _CONTAINER
        elif issubclass(cls, (nn.Module, PreTrainedConfig)):
            kind = _OWNER
        elif cls in (Tensor, nn.Parameter):
            kind = _TENSOR
        else:
            kind = _CONSTANT if cls in _CONSTANTS else _METHOD if cls is MethodType else _OTHER
        return self.setdefault(cls, kind)


class Watch:
    """Every attribute that a step could read: of modules, of their configs, and inside their containers."""

    def __init__(self, model: nn.Module) -> None:
        self._levels: list[tuple[list[Any], list[Any], list[Any]]] = []  # Dicts, sequences and their items.
        self._containers: list[Any] = []
        self._sizes: list[int] = []
        self._tensors: list[Tensor] = []
        self._kinds, self._seen = _Kinds(), set[int]()
        # It holds no module or tensor, so it can outlive the call.
        self.fingerprint: list[Any] = [torch.is_inference_mode_enabled(), os.environ.get("LANEWISE_GPU_PATH")]
        level = [(model, *GLOBAL_HOOKS)]
        while level:
            level = self._add(level)
        tensors = self._tensors
        self._addresses = list(map(Tensor.data_ptr, tensors))
        forwards = [getattr(cls, "forward", cls) for cls, kind in self._kinds.items() if kind == _OWNER]
        self.fingerprint += forwards, self._sizes, self._addresses, [each.dtype for each in tensors]
        self.fingerprint += [list(chain.from_iterable(map(read, tensors))) for read in _LAYOUT]
        # If another thread replaces a weight during the call, the graph must not read freed memory.
        self._storages = list(map(Tensor.untyped_storage, tensors))

    def is_untouched(self) -> bool:
        """Much cheaper than a new fingerprint, so it can run at each step."""
        for dicts, sequences, before in self._levels:
            items = _items(dicts, sequences)
            if len(items) != len(before) or not all(map(operator.is_, items, before)):
                return False
        sizes, addresses = list(map(len, self._containers)), list(map(Tensor.data_ptr, self._tensors))
        return sizes == self._sizes and addresses == self._addresses

    def _add(self, level: list[Any]) -> list[Any]:
        """Notes what these containers hold, and gives the containers of the next level."""
        dicts = [each for each in level if isinstance(each, dict)]
        sequences = [each for each in level if not isinstance(each, dict)]
        items = _items(dicts, sequences)
        self._levels.append((dicts, sequences, items))
        kinds = bytes(map(self._kinds.__getitem__, map(type, items)))
        constants, containers, owners, tensors, methods, others = (
            list(compress(items, kinds.translate(_SELECTORS[kind]))) if kind in kinds else []
            for kind in _KINDS
        )
        others += [each.__func__ for each in methods]  # PEFT binds a method anew for each call.
        strided = [each for each in tensors if each.layout is torch.strided]
        if len(strided) < len(tensors):
            others += tensors
        sizes = list(map(len, containers))
        self._tensors += strided
        self._containers += containers
        self._sizes += sizes
        self.fingerprint += kinds, constants, list(map(id, chain(owners, map(type, owners), others)))
        # These tell an object from a later one at the same address.
        self.fingerprint.append([weakref.ref(each) for each in others if type(each).__weakrefoffset__])

        inside = {id(each): each for each in chain(compress(containers, sizes), map(vars, owners))}
        unseen = [each for key, each in inside.items() if key not in self._seen]
        self._seen.update(inside)
        return unseen


def _items(dicts: list[Any], sequences: list[Any]) -> list[Any]:
    return list(chain.from_iterable(chain(map(dict.values, dicts), sequences)))
