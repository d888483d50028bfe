"""Whether a model has changed since a graph was captured.

A large model has some 10,000 attributes, and each call of `generate` reads them all. So they are walked a
level at a time, in loops that run in C.
"""

from __future__ import annotations

import functools
import operator
import os
import weakref
from collections.abc import Iterator
from itertools import chain, compress
from types import MethodType
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from transformers import PreTrainedConfig

from ..internals import ROPE_DELTAS

GLOBAL_HOOKS = (torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks)

_CONSTANT, _CONTAINER, _OWNER, _TENSOR, _METHOD, _OTHER = _KINDS = range(6)
_SELECTORS = [bytes(code == kind for code in range(256)) for kind in _KINDS]  # For `bytes.translate`.
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)
# nn.Module's containers that a forward pass does not read. They are half of a model's attributes.
_READ = {"training", "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
_UNREAD = frozenset(vars(nn.Module())) - _READ | {ROPE_DELTAS}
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


class _Level(NamedTuple):
    attributes: list[dict[str, Any]]
    readers: list[Callable[[dict[str, Any]], Any]]  # One for each of those.
    dicts: list[Any]
    sequences: list[Any]

    def items(self) -> Iterator[Any]:
        read = (reader(each) for reader, each in zip(self.readers, self.attributes))
        return chain.from_iterable(chain(read, map(dict.values, self.dicts), self.sequences))


@functools.lru_cache(maxsize=1024)
def _reader_of(names: tuple[str, ...]) -> Callable[[dict[str, Any]], Any]:
    """`itemgetter` gives a tuple only for two names or more, and every module and config has those."""
    return operator.itemgetter(*(name for name in names if name not in _UNREAD))


class Watch:
    """Every attribute that a step could read: of modules, of their configs, and inside their containers."""

    def __init__(self, model: nn.Module) -> None:
        self._levels: list[tuple[_Level, list[Any]]] = []  # Each with the items that it had.
        self._containers: list[Any] = []
        self._sizes: list[int] = []
        self._tensors: list[Tensor] = []
        self._kinds, self._seen = _Kinds(), set[int]()
        # It holds no module or tensor, so it can outlive the call.
        self.fingerprint: list[Any] = [torch.is_inference_mode_enabled(), os.environ.get("LANEWISE_GPU_PATH")]
        level = _Level([], [], [], [(model, *GLOBAL_HOOKS)])
        while any(level):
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
        if list(map(len, self._containers)) != self._sizes:
            return False
        try:
            are_same = all(all(map(operator.is_, level.items(), before)) for level, before in self._levels)
        except KeyError:
            return False
        return are_same and list(map(Tensor.data_ptr, self._tensors)) == self._addresses

    def _add(self, level: _Level) -> _Level:
        """Notes what the level holds, and gives the next."""
        items = list(level.items())
        self._levels.append((level, items))
        kinds = bytes(map(self._kinds.__getitem__, map(type, items)))
        constants, containers, owners, tensors, methods, others = (
            list(compress(items, kinds.translate(_SELECTORS[kind]))) if kind in kinds else []
            for kind in _KINDS
        )
        others += [each.__func__ for each in methods]  # PEFT binds a method anew for each call.
        strided = [each for each in tensors if each.layout is torch.strided]
        if len(strided) < len(tensors):
            others += tensors
        self._tensors += strided
        self.fingerprint += kinds, constants, list(map(id, chain(owners, map(type, owners), others)))
        # These tell an object from a later one at the same address.
        self.fingerprint.append([weakref.ref(each) for each in others if type(each).__weakrefoffset__])

        attributes: list[Any] = list(map(vars, self._unseen(owners)))
        sizes = list(map(len, containers))
        self._containers += containers + attributes
        self._sizes += chain(sizes, map(len, attributes))
        filled = self._unseen(list(compress(containers, sizes)))
        return _Level(
            attributes,
            list(map(_reader_of, map(tuple, attributes))),
            [each for each in filled if isinstance(each, dict)],
            [each for each in filled if not isinstance(each, dict)],
        )

    def _unseen(self, objects: list[Any]) -> list[Any]:
        found = dict(zip(map(id, objects), objects))
        for key in self._seen.intersection(found):
            del found[key]
        self._seen.update(found)
        return list(found.values())
