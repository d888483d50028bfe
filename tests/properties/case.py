"""One drawn example. It stands in for a target, and gives each tensor that reaches an op a drawn layout."""

import functools
import os
from types import ModuleType

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

from tests.support import layouts

SETTINGS = settings(
    max_examples=int(os.environ.get("LANEWISE_EXAMPLES") or 12),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def for_any_case(check):
    """Makes `check(case)` a test on every target."""

    @SETTINGS
    @given(data=st.data())
    def test(target, data):
        check(Case(target, data))

    return test


class Case:
    def __init__(self, target, data):
        self.target, self._data = target, data  # Ops that `target` calls get their tensors as they are.
        self._written = []
        torch.manual_seed(self.pick(range(2**16)))
        self.dtype = self.pick(list(target.dtypes.values()))
        self.index_dtype = self.pick([torch.int32, torch.int64])

    def __getattr__(self, name):
        return getattr(self.target, name)

    def pick(self, choices):
        return self._data.draw(st.sampled_from(choices))

    def flag(self):
        return self.pick([False, True])

    def size(self, largest):
        """From 1 up. Small sizes are as likely as large ones."""
        return round(largest ** (self.pick(range(256)) / 255))

    def floats(self, *shape, **options):
        """For an argument that may have any float dtype."""
        return self.randn(*shape, dtype=self.pick([torch.float32, torch.bfloat16, torch.float16]), **options)

    def indices(self, count, *shape):
        """Into `count` things. Some may be just out of range, extreme, or valid only if cut to 32 bits."""
        limits = torch.iinfo(self.index_dtype)
        wild = [-1, count, limits.min, limits.max, 2**31 - 1, 2**32 if limits.bits == 64 else -2]
        chosen = torch.tensor(wild)[torch.randint(len(wild), shape)]
        is_wild = torch.rand(shape) < self.pick([0, 0.1, 0.5])
        return chosen.where(is_wild, torch.randint(count, shape)).to(self.device, self.index_dtype)

    def written(self, tensor):
        """Lays out a tensor that the op will write, once and for all."""
        self._written.append(self._laid_out(tensor))
        return self._written[-1]

    @property
    def lanewise(self):
        return _Ops(self.target.lanewise, self._laid_out)

    def _laid_out(self, tensor):
        if not tensor.dim() or any(tensor is each for each in self._written):
            return tensor
        # Most layouts are ones that the kernels read in place. The binding copies the others.
        kind = self.pick(["followed", "aligned", "aligned", "any"])
        if kind == "followed":
            return layouts.followed_by_poison(tensor)
        dims = list(range(tensor.dim()))
        unit, free = (16 // tensor.element_size(), dims[:-1]) if kind == "aligned" else (1, dims)
        order = [*self._data.draw(st.permutations(free)), *dims[len(free) :]]
        return layouts.strided(tensor, order, unit * self.pick(range(3)), unit * self.pick(range(3)))


class _Ops:
    def __init__(self, lanewise, change):
        self._lanewise, self._change = lanewise, change
        self._changed = functools.partial(pytree.tree_map_only, torch.Tensor, change)

    def __getattr__(self, name):
        op = getattr(self._lanewise, name)
        if isinstance(op, ModuleType):
            return _Ops(op, self._change)
        return lambda *args, **options: op(*self._changed(args), **self._changed(options))
