"""The attention mask of a model on our attention. It becomes a tensor only if the model uses it as one."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

UNBOUNDED = -1


def last_queries(index: Any) -> int | None:
    """n, if the index is `[:, :, -n:, :]`, as in the layers of Gemma 4 that share keys. 0 means all."""
    if not isinstance(index, tuple) or len(index) != 4 or not all(isinstance(each, slice) for each in index):
        return None
    start, whole = index[2].start, slice(None)
    is_tail = isinstance(start, int) and start <= 0 and index == (whole, whole, slice(start, None), whole)
    return -start if is_tail else None


@dataclasses.dataclass(eq=False)
class Mask:
    """A window, a mask and documents, which must all allow a key. Other code sees eager attention's mask."""

    shape: tuple[int, int, int, int]
    dtype: torch.dtype
    device: torch.device
    window: tuple[int, int] = (UNBOUNDED, UNBOUNDED)
    attn_mask: Tensor | None = None
    doc_ids: Tensor | None = None
    filled: int | None = None  # The keys after this many are a static cache's empty slots.
    ndim = 4

    def built(self) -> Tensor:
        """All the parts in one tensor of `shape`: boolean, unless `attn_mask` is additive."""
        batch, _, queries, keys = self.shape
        filled, (left, right) = keys if self.filled is None else self.filled, self.window
        positions = torch.arange(filled, device=self.device)
        ahead = positions - torch.arange(filled - queries, filled, device=self.device)[:, None]
        seen = ((ahead >= -left) | (left == UNBOUNDED)) & ((ahead <= right) | (right == UNBOUNDED))
        if self.doc_ids is not None:
            documents = self.doc_ids.to(self.device)[:, None]
            seen = seen & (documents[..., None] == documents[..., None, :])
        if self.attn_mask is not None:
            given = self.attn_mask.to(self.device)
            if given.dtype != torch.bool:
                return torch.where(seen, given, torch.finfo(given.dtype).min)
            seen = seen & given
        seen = torch.nn.functional.pad(seen, (0, keys - filled))
        return seen.expand(batch, seen.shape[1] if seen.ndim == 4 else 1, queries, keys)

    def additive(self) -> Tensor:
        mask = self.built()
        if mask.dtype != torch.bool:
            return mask
        return torch.zeros_like(mask, dtype=self.dtype).masked_fill_(~mask, torch.finfo(self.dtype).min)

    def _as_tensor(self) -> Tensor:
        """Builds the mask and keeps it in place of the parts, so that writes to it take effect."""
        if self.attn_mask is None or not self.attn_mask.is_floating_point():
            self.attn_mask = self.additive()
            self.window, self.doc_ids, self.filled = (UNBOUNDED, UNBOUNDED), None, None
        return self.attn_mask

    def __getitem__(self, index: Any) -> Tensor | Mask:
        """A window counts back from the last query, so dropping earlier ones need not build the mask."""
        count, (batch, heads, queries, keys), given = last_queries(index), self.shape, self.attn_mask
        if count is not None and (given is None or given.dtype == torch.bool):
            if count == 0 or count >= queries:
                return self
            if self.doc_ids is None:
                given = None if given is None else given[index]
                return dataclasses.replace(self, shape=(batch, heads, count, keys), attn_mask=given)
        return self._as_tensor()[index]

    def contiguous(self) -> Mask:
        return self

    def to(self, *args: Any, **kwargs: Any) -> Tensor | Mask:
        """A change of device alone does not build the mask, since accelerate makes one for every layer."""
        moved = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if moved.dtype != self.dtype:
            return self._as_tensor().to(*args, **kwargs)
        return dataclasses.replace(self, device=moved.device)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Mask, Mask._as_tensor, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self._as_tensor(), name)


def _on_tensor(operator: str) -> Callable[..., Any]:
    return lambda mask, *others: getattr(mask._as_tensor(), operator)(*others)


# Python looks operators up on the class, and never asks __getattr__.
for _name in ("setitem", "neg", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Mask, f"__{_name}__", _on_tensor(f"__{_name}__"))
for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv"):
    setattr(Mask, f"__{_name}__", _on_tensor(f"__{_name}__"))
