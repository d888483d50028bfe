"""The work of a step, checked and laid out once, and used again for as long as nothing changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import checks, marks, shards
from .staging import Pipeline
from .update import Inputs, Run, batches_of, run_on_host

_SEED_STRIDE = 0x9E3779B97F4A7C15  # Odd and patternless, so that no two parameters round alike.
_NO_STATE: dict[str, Any] = {}


class Active(NamedTuple):
    """The parameters that have a gradient, each once."""

    params: list[Tensor]
    grads: list[Tensor]
    positions: list[int]  # Their numbers in the state dict.
    groups: list[int]

    @classmethod
    def among(cls, groups: Sequence[Mapping[str, Any]]) -> Active:
        listed = [param for group in groups for param in group["params"]]
        numbers = [number for number, group in enumerate(groups) for _ in group["params"]]
        grads = [param.grad for param in listed]
        if len(set(map(id, listed))) == len(listed) and type(None) not in set(map(type, grads)):
            return cls(listed, grads, list(range(len(listed))), numbers)
        firsts = dict(zip(map(id, reversed(listed)), reversed(range(len(listed)))))
        positions = [position for position in sorted(firsts.values()) if grads[position] is not None]

        def stepping(column: list[Any]) -> list[Any]:
            return [column[position] for position in positions]

        return cls(stepping(listed), stepping(grads), positions, stepping(numbers))


class Stamp(NamedTuple):
    """Changes whenever the parameter does, unless it is written through `.data`."""

    version: Any
    memory: tuple[Any, ...]

    @classmethod
    def of(cls, param: Tensor) -> Stamp:
        return cls(*marks.versions([param]), *zip(*marks.memories([param])))


def _is_in_reach(weights: Tensor) -> bool:
    """Whether the kernel can update them where they lie."""
    return weights.is_cpu and weights.is_contiguous()


class Plan:
    """It holds no gradient and no view of a parameter, so it keeps no GPU memory alive."""

    def __init__(self, optimizer: Any, active: Active, grads: Sequence[Tensor], earlier: Plan | None) -> None:
        """Allocates the state, and brings the host copies up to date. `grads` are this rank's parts."""
        self._mesh = optimizer._mesh
        self.is_plain = self._mesh is None and not any(map(shards.is_distributed, active.params))
        self._copies = {} if earlier is None else earlier._release()
        weights = self._own_weights(active.params)
        runs = [self._run(optimizer, active, number, own) for number, own in enumerate(weights)]
        self.states = [optimizer.state[param] for param in active.params]

        staged: dict[torch.device, list[Run]] = defaultdict(list)
        for run, own in zip(runs, weights):
            if own.numel() and not _is_in_reach(own):
                staged[own.device].append(run)
        self._pipelines = [Pipeline(alike, weights, grads) for alike in staged.values()]
        self._in_place = batches_of(
            [run for run, own in zip(runs, weights) if _is_in_reach(own)], params=weights
        )

        # A write from outside matters only to a parameter that has a copy.
        self._copied = [param for param, run in zip(active.params, runs) if run.has_copy]
        self._uncopied = [param for param, run in zip(active.params, runs) if not run.has_copy]
        self._shadows = [run.weights for run in runs if run.has_copy]
        self._memories = marks.kept(marks.memories(self._copied))
        self._places = marks.kept(marks.places(self._uncopied))
        self._gradients = marks.kept(marks.gradients(active.grads))
        self._versions: list[Any] = []
        self._marks = self._marks_of(optimizer, active)
        self._state_marks = marks.states(self.states)

    @staticmethod
    def _marks_of(optimizer: Any, active: Active) -> list[Any]:
        places = list(map(id, active.params)), active.positions, active.groups
        return [places, marks.groups(optimizer.param_groups)]

    def fits(self, optimizer: Any, active: Active) -> bool:
        """Whether all that was checked and laid out still holds, the host copies included."""
        if self._marks != self._marks_of(optimizer, active):
            return False
        self.states = [optimizer.state.get(param, _NO_STATE) for param in active.params]
        return (
            self._versions == marks.versions(self._copied)
            and marks.match(self._memories, marks.memories(self._copied))
            and marks.match(self._places, marks.places(self._uncopied))
            and marks.match(self._gradients, marks.gradients(active.grads))
            and self._state_marks == marks.states(self.states)
        )

    def forget(self, param: Tensor) -> None:
        self._copies.pop(param, None)
        self._versions = [
            None if ours is param else version for ours, version in zip(self._copied, self._versions)
        ]

    def step(self, inputs: Inputs) -> None:
        params = inputs.params
        self._versions = []  # They come back only at the end, so an interrupted step trusts no host copy.
        inputs = inputs._replace(params=self._own_weights(params))
        torch.autograd.graph.increment_version(params)
        for state, step in zip(self.states, inputs.steps):
            state["step"] = step
        run_on_host(self._in_place, inputs)
        for pipeline in self._pipelines:
            pipeline.step(inputs)
        if self._mesh is not None:
            shards.exchange_rows(
                [param for param in params if shards.is_dealt(param, self._mesh)], self._mesh
            )
        self._versions = marks.versions(self._copied)

    def _own_weights(self, params: Sequence[Tensor]) -> Sequence[Tensor]:
        return params if self.is_plain else [shards.own_weights(param, self._mesh) for param in params]

    def _release(self) -> dict[Tensor, tuple[Stamp, Tensor | None]]:
        """Hands on the host copies, with those of parameters that were idle under this plan."""
        copies = self._copies
        for param, version, memory, shadow in zip(
            self._copied, self._versions, zip(*self._memories), self._shadows
        ):
            copies[param] = Stamp(version, memory), shadow
        vars(self).clear()
        return copies

    def _run(self, optimizer: Any, active: Active, number: int, weights: Tensor) -> Run:
        param, group = active.params[number], optimizer.param_groups[active.groups[number]]
        if not optimizer.state.get(param):
            moments = {key: shards.new_state(param, self._mesh).zero_() for key in checks.MOMENTS}
            optimizer.state[param] = {"step": 0, **moments}
        state = optimizer.state[param]
        stamp, shadow = self._copies.pop(param, (None, None))
        is_unchanged = stamp == Stamp.of(param)

        master = None
        if group["mode"] == "master" and param.dtype != torch.float32:
            shadow = None
            if "master" not in state:
                fresh = shards.new_state(param, self._mesh)
                shards.local_part(fresh).copy_(weights)
                state["master"], is_unchanged = fresh, True
            master = shards.local_part(state["master"]).detach()
            if not is_unchanged:
                # An element that still rounds to the weight was not changed, and keeps its low bits.
                on_host = weights.to("cpu")
                torch.where(master.to(param.dtype) == on_host, master, on_host.float(), out=master)
        else:
            state.pop("master", None)
            if _is_in_reach(weights):
                shadow = None
            elif shadow is None or not is_unchanged:
                shadow = torch.empty(weights.shape, dtype=weights.dtype, device="cpu").copy_(weights)

        exp_avg, exp_avg_sq = (shards.local_part(state[key]).detach() for key in checks.MOMENTS)
        seed = (group["seed"] + active.positions[number] * _SEED_STRIDE) % 2**63
        first_element = shards.first_element(state["exp_avg"])
        return Run(
            number, active.groups[number], shadow, master, None, exp_avg, exp_avg_sq, seed, first_element
        )
