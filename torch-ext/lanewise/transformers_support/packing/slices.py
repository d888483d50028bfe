"""A checkpoint's tensors before they are read: safetensors' slices, and our own that are made on demand."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any, Callable

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

from ..downloads import why_unreadable


def check_shard(path: str) -> None:
    """safetensors' own errors do not say which file they mean."""
    try:
        with safe_open(path, "pt"):
            return
    except SafetensorError as error:
        cause = why_unreadable(Path(path)) or f"it is truncated or damaged ({error}); download it again"
        raise RuntimeError(f"from_pretrained: cannot read {path}: {cause}") from error


def shape_of(stored: Any) -> tuple[int, ...]:
    return tuple(stored.shape if isinstance(stored, Tensor) else stored.get_shape())


def dtype_of(stored: Any) -> torch.dtype:
    return stored.dtype if isinstance(stored, Tensor) else str_to_torch_dtype[stored.get_dtype()]


class Batch:
    """Tensors that are made together, when the first is asked for. Each is let go once it is taken."""

    def __init__(self, make: Callable[[], dict[str, Tensor]]) -> None:
        self._make, self._lock = make, threading.Lock()
        self._ready: dict[str, Tensor] = {}

    def take(self, key: str) -> Tensor:
        with self._lock:  # transformers reads on several threads.
            if key not in self._ready:
                self._ready = self._make()
            return self._ready.pop(key)


class Deferred:
    """Stands in for a slice, so that transformers places, shards and offloads the tensor as any other."""

    def __init__(self, make: Callable[[], Tensor], like: Tensor) -> None:
        self._make, self._like = make, like

    def get_shape(self) -> list[int]:
        return list(self._like.shape)

    def get_dtype(self) -> str:
        return next(name for name, dtype in str_to_torch_dtype.items() if dtype == self._like.dtype)

    def __getitem__(self, index: Any) -> Tensor:
        # A rank's shard is copied, or it would keep the whole tensor alive.
        return self._make() if index is Ellipsis else self._make()[index].clone()
