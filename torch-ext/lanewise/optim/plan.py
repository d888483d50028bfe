"""The work of a step, checked and laid out once, and used again for as long as nothing changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from operator import attrgetter, eq, is_
from typing import Any

import torch
from torch import Tensor

from . import checks, shards
from .copies import HostCopy, host_copy
from .norm import Norm
from .staging import Pipeline
from .update import Batch, Run, Settings

_SEED_STRIDE = 0x9E3779B97F4A7C15  # Odd and patternless, so that no two parameters round alike.
_grad, _shape, _dtype, _layout = map(attrgetter, ("grad", "shape", "dtype", "layout"))


def _steps_in_place(weights: Tensor) -> bool:
    """Whether the CPU kernel can update them in place."""
    return weights.is_cpu and weights.is_contiguous() and not weights.is_neg()


def _stepping(groups: Sequence[Mapping[str, Any]]) -> list[tuple[int, int, Tensor]]:
    """The position, group and tensor of each parameter that has a gradient, once each."""
    listed = ((number, param) for number, group in enumerate(groups) for param in group["params"])
    firsts: dict[int, tuple[int, int, Tensor]] = {}
    for position, (number, param) in enumerate(listed):
        if param.grad is not None:
            firsts.setdefault(id(param), (position, number, param))
    return list(firsts.values())


class Plan:
    """It holds no gradient and no view of a parameter, so it keeps no GPU memory alive."""

    def __init__(self, optimizer: Any, copies: Mapping[Tensor, HostCopy]) -> None:
        """Checks and allocates. The optimizer does not change until `step`."""
        self._mesh = optimizer._mesh
        stepping = _stepping(optimizer.param_groups)
        checks.check_step({position: param for position, _, param in stepping}, optimizer.state, self._mesh)
        self.params = [param for *_, param in stepping]
        self.copies = dict(copies)  # This keeps the copies of parameters that have no gradient now.
        self.norm = Norm(self.params)
        self._has_dtensors = any(map(shards.is_distributed, self.params))
        self._entries = [self._entry(optimizer, group, param) for _, group, param in stepping]
        self.shardings = shards.shardings_of(self.params, self._mesh)
        self._steps = [entry["step"] for entry in self._entries]
        self._steps_taken = 0
        self._fingerprint: list[list[Any]] = []
        self._state = [x for key in checks.STATE_TENSORS for x in self._column(key) if x is not None]
        self._memory = [shards.local_part(x).detach() for x in self._state]  # The tables only point to it.

        weights = self._own_weights()
        in_place: list[Run] = []
        staged: dict[torch.device, list[Run]] = defaultdict(list)
        for number, ((position, group, param), own) in enumerate(zip(stepping, weights)):
            seed = (optimizer.param_groups[group]["seed"] + position * _SEED_STRIDE) % 2**63
            run = self._run(number, own, group, seed)
            if _steps_in_place(own):
                self.copies.pop(param, None)
                if own.numel():
                    in_place.append(run)
            elif own.numel():
                copy = self.copies[param] = host_copy(own, run.master, self.copies.get(param))
                staged[own.device].append(run._replace(weights=copy.values if run.master is None else None))
        self._in_place = [run.number for run in in_place]
        self._batch = Batch(in_place) if in_place else None
        grads = list(map(_grad, self.params))
        self.pipelines = [
            Pipeline(runs, [self.copies[self.params[run.number]] for run in runs], weights, grads)
            for runs in staged.values()
        ]

    def _entry(self, optimizer: Any, group: int, param: Tensor) -> dict[str, Any]:
        """The state that the parameter's mode needs. A new master is zero, and the step resets it."""
        entry = dict(optimizer.state.get(param) or {"step": 0})
        entry["step"] = int(entry["step"])
        has_master = optimizer.param_groups[group]["mode"] == "master" and param.dtype != torch.float32
        if not has_master:
            entry.pop("master", None)
        for key in checks.STATE_TENSORS if has_master else checks.MOMENTS:
            if key not in entry:
                entry[key] = shards.new_state(param, self._mesh).zero_()
            shards.local_part(entry[key]).data_ptr()  # A lazy clone takes its memory now.
        return entry

    def _run(self, number: int, weights: Tensor, group: int, seed: int) -> Run:
        entry = self._entries[number]
        moments = [shards.local_part(entry[key]).detach() for key in checks.MOMENTS]
        master = shards.local_part(entry["master"]).detach() if "master" in entry else None
        first_element = shards.first_element(entry["exp_avg"])
        return Run(
            number, weights, master, None, moments[0], moments[1], group, entry["step"], seed, first_element
        )

    def _column(self, key: str) -> Iterator[Any]:
        return map(dict.get, self._entries, repeat(key))

    def _facts(self, optimizer: Any) -> Iterator[Iterable[Any]]:
        """What the plan depends on, in columns. Each column is safe to read if those before it match.

        A model may have thousands of tensors, so each column is a `map`, which runs no Python for them.
        """
        groups, state = optimizer.param_groups, optimizer.state
        yield [len(state), [(len(group["params"]), group["mode"], group["seed"]) for group in groups]]
        listed = list(chain.from_iterable(group["params"] for group in groups))
        grads = list(map(_grad, listed))
        yield from (map(id, listed), map(type, listed), map(type, grads))
        grads = [grad for grad in grads if grad is not None]
        yield from (map(fact, grads) for fact in (_layout, _dtype, _shape, Tensor.get_device))
        parts = self._local_parts(self.params)
        yield from (map(fact, parts) for fact in (Tensor.data_ptr, _dtype, _shape, Tensor.stride))
        yield from (map(id, state), map(id, state.values()))  # By id: hashing a tensor runs Python.
        yield from (map(id, self._column(key)) for key in checks.STATE_TENSORS)
        yield map(Tensor.data_ptr, map(shards.local_part, self._state) if self.shardings else self._state)

    def fits(self, optimizer: Any) -> bool:
        columns = zip(self._facts(optimizer), self._fingerprint)
        has_our_steps = all(map(is_, self._column("step"), self._steps))
        return has_our_steps and all(all(map(eq, now, then)) for now, then in columns)

    def local_gradients(self) -> list[Tensor]:
        """Sharded as their parameters are, which may take a collective."""
        grads = list(map(_grad, self.params))
        return list(map(shards.local_gradient, self.params, grads)) if self._has_dtensors else grads

    def step(self, optimizer: Any, grads: Sequence[Tensor], options: list[float], grad_scale: float) -> None:
        weights, grads = self._own_weights(), self._own_parts(grads)
        settings = Settings(self._steps_taken + 1, options, grad_scale)
        # Allocate before the first write, so that running out of memory changes nothing. The op does so too.
        for pipeline in self.pipelines:
            pipeline.prepare(weights)
        if self._batch is not None:
            self._batch.step([grads[number] for number in self._in_place], settings)
        torch.autograd.graph.increment_version(self.params)
        if not self._steps_taken:
            self._adopt(optimizer)
        self._steps_taken += 1
        self._steps = [step + 1 for step in self._steps]
        for entry, step in zip(self._entries, self._steps):
            entry["step"] = step
        for pipeline in self.pipelines:
            pipeline.step(weights, grads, settings)
        if self._mesh is not None:
            shards.exchange_rows(
                [x for x in self.params if shards.is_split_by_rows(x, self._mesh)], self._mesh
            )

    def _adopt(self, optimizer: Any) -> None:
        """Writes the entries into the optimizer's own, which state dicts share."""
        for number, param in enumerate(self.params):
            entry = optimizer.state[param]
            entry.pop("master", None)
            entry.update(self._entries[number])
            self._entries[number] = entry
        self._fingerprint = list(map(list, self._facts(optimizer)))

    def _local_parts(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return list(map(shards.local_part, tensors)) if self._has_dtensors else tensors

    def _own_parts(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._mesh is None:
            return parts
        return [shards.own_part(param, part, self._mesh) for param, part in zip(self.params, parts)]

    def _own_weights(self) -> Sequence[Tensor]:
        return self._own_parts(self._local_parts(self.params))
