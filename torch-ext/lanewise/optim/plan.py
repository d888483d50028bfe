"""The work of a step, checked and laid out once, and used again for as long as nothing changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import checks, marks, shards
from .held import Held
from .marks import Stamp
from .roster import Roster
from .staging import Pipeline
from .update import Inputs, Run, Settings, batches_of, run_on_host

_SEED_STRIDE = 0x9E3779B97F4A7C15  # Odd and patternless, so that no two parameters round alike.


def _is_in_reach(weights: Tensor) -> bool:
    """Whether the kernel can update them where they lie."""
    return weights.is_cpu and weights.is_contiguous() and not weights.is_neg()


def _lasting_options(optimizer: Any) -> list[tuple[str, int]]:
    return [(group["mode"], group["seed"]) for group in optimizer.param_groups]


class Plan:
    """It holds no gradient and no view of a parameter, so it keeps no GPU memory alive."""

    def __init__(self, optimizer: Any, roster: Roster, earlier: Plan | None) -> None:
        """Allocates the state, and brings the host copies up to date."""
        self.roster, self._mesh = roster, optimizer._mesh
        self._copies = {} if earlier is None else earlier._release()
        weights, grads = self._own_weights(), roster.gradients()
        runs = [self._run(optimizer, number, own) for number, own in enumerate(weights)]

        staged: dict[torch.device, list[Run]] = defaultdict(list)
        for run, own in zip(runs, weights):
            if own.numel() and not _is_in_reach(own):
                staged[own.device].append(run)
        self._pipelines = [Pipeline(alike, weights, grads) for alike in staged.values()]
        self._in_place = batches_of(
            [run for run, own in zip(runs, weights) if _is_in_reach(own)], params=weights
        )

        # A write from outside matters only to a parameter that has a copy.
        self._copied = [param for param, run in zip(roster.params, runs) if run.has_copy]
        self._shadows = [run.weights for run in runs if run.has_copy]
        self._storages = self._storages_now()
        self._views = list(map(marks.view, roster.local_parts(self._copied)))
        self._versions: list[Any] | None = None

        self._options = _lasting_options(optimizer)
        self._state = marks.State(optimizer.state, roster.params)
        self._places = self._places_now()
        self._forms = Held(roster.local_parts(grads)).forms()

    @property
    def is_staged(self) -> bool:
        return bool(self._pipelines)

    def _places_now(self) -> int:
        # They are held only for a moment, since torch.utils.swap_tensors refuses a tensor that is held.
        return Held(self.roster.local_parts(self.roster.params)).places()

    def _versions_now(self) -> list[Any]:
        return marks.versions(self._copied, self.roster.local_parts(self._copied))

    def _storages_now(self) -> list[Any]:
        return marks.storages(self.roster.local_parts(self._copied))

    def gradients(self, optimizer: Any) -> Held | None:
        """Their local parts, if all that was checked and laid out still holds, the host copies included."""
        grads = self.roster.gradients_if_current(optimizer.param_groups)
        if grads is None:
            return None
        held = Held(self.roster.local_parts(grads))
        fits = (
            held.forms() == self._forms
            and self._options == _lasting_options(optimizer)
            and self._places_now() == self._places
            and self._versions == self._versions_now()
            and self._storages == self._storages_now()
            and self._state.is_still(optimizer.state)
        )
        if not fits:
            return None
        return self.roster.local_gradients() if self.roster.has_shards else held

    def forget(self, param: Tensor) -> None:
        self._copies.pop(param, None)
        if self._versions is not None:
            self._versions = [
                None if ours is param else version for ours, version in zip(self._copied, self._versions)
            ]

    def step(self, grads: Held, settings: Sequence[Settings]) -> None:
        params = self.roster.params
        self._versions = None  # Until the end, so that an interrupted step leaves nothing trusted.
        if self._mesh is not None:
            grads = Held(self._own_parts(grads.tensors))
        inputs = Inputs(self._own_weights(), grads, settings)
        torch.autograd.graph.increment_version(params)
        self._state.count_step()
        run_on_host(self._in_place, inputs)
        for pipeline in self._pipelines:
            pipeline.step(inputs)
        if self._mesh is not None:
            shards.exchange_rows(
                [param for param in params if shards.is_dealt(param, self._mesh)], self._mesh
            )
        self._versions = self._versions_now()

    def _own_parts(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._mesh is None:
            return parts
        return [shards.own_part(param, part, self._mesh) for param, part in zip(self.roster.params, parts)]

    def _own_weights(self) -> Sequence[Tensor]:
        return self._own_parts(self.roster.local_parts(self.roster.params))

    def _release(self) -> dict[Tensor, tuple[Stamp, Tensor | None]]:
        """Hands on the host copies, with those of parameters that were idle under this plan."""
        copies = self._copies
        stamps = map(Stamp, self._versions or [], self._storages, self._views)
        copies.update(zip(self._copied, zip(stamps, self._shadows)))
        vars(self).clear()
        return copies

    def _run(self, optimizer: Any, number: int, weights: Tensor) -> Run:
        param, position = self.roster.params[number], self.roster.positions[number]
        group_number = self.roster.groups[number]
        group = optimizer.param_groups[group_number]
        if not optimizer.state.get(param):
            moments = {key: shards.new_state(param, self._mesh).zero_() for key in checks.MOMENTS}
            optimizer.state[param] = {"step": 0, **moments}
        state = optimizer.state[param]
        steps = state["step"] = int(state["step"])
        stamp, shadow = self._copies.pop(param, (None, None))
        is_unchanged = stamp is not None and stamp == Stamp.of(param)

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
        seed = (group["seed"] + position * _SEED_STRIDE) % 2**63
        first_element = shards.first_element(state["exp_avg"])
        return Run(
            number, group_number, shadow, master, None, exp_avg, exp_avg_sq, steps, seed, first_element
        )
