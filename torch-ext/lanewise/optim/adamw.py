"""AdamW with its state in host memory."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .._ops import ops
from ..functional.dispatch import reports_out_of_memory
from . import checks, shards
from .copies import HostCopy
from .gather import Peers, ShardedState
from .plan import Plan
from .signals import uninterrupted
from .threads import sparing_a_cpu


class CPUAdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` with f32 state on the host and a fused CPU step, for parameters on any device.

    `mode` says how a 16-bit parameter is updated. "master" steps an f32 copy. "shadow" steps the 16-bit
    value and rounds to nearest. "stochastic" rounds it without bias, from `seed`. Groups may set both.

    `max_grad_norm` clips the gradients' global norm inside the step, and leaves it in `grad_norm`. If that
    norm is not finite, the step is skipped with a warning, and counted in `skipped_steps`.

    Each rank keeps the state of only its shard of a DTensor, as FSDP2 makes them. With `shard_over`, the
    process group or 1-D mesh of a DDP model, it does the same for the rows of replicated parameters.
    """

    # GradScaler then hands us its scale, rather than dividing the gradients, which it cannot do in f16.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        mode: str = "master",
        max_grad_norm: float | None = None,
        seed: int = 0,
        shard_over: Any = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "mode": mode,
            "seed": seed,
        }
        checks.hyperparameters(defaults)
        checks.check_max_grad_norm(max_grad_norm)
        checks.check_shard_over(shard_over)
        super().__init__(params, defaults)
        self._mesh = None if shard_over is None else shards.mesh_of(shard_over, self.param_groups)
        self.max_grad_norm = max_grad_norm
        self.grad_norm: float | None = None
        self.skipped_steps = 0
        self._plan: Plan | None = None
        self._copies: dict[Tensor, HostCopy] = {}
        self._peers = Peers()
        listed = [param for group in self.param_groups for param in group["params"]]
        self._peers.link(shards.shardings_of(listed, self._mesh))

    def __getstate__(self) -> dict[str, Any]:
        ours = {
            name: getattr(self, name) for name in ("max_grad_norm", "grad_norm", "skipped_steps", "_mesh")
        }
        return {**super().__getstate__(), **ours}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # Unpickling comes here, and so does a load.
        self._plan, self._copies = None, {}
        vars(self).setdefault("_peers", Peers())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            checks.hyperparameters(param_group)
            for param in param_group["params"]:
                checks.check_plain("a parameter", param)
        except checks.Refusal:
            self.param_groups.pop()
            raise

    def invalidate(self, param: Tensor | None = None) -> None:
        """Does nothing, since a step notices every write to the weights."""

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        if self._peers.versions and "state" in saved:  # A hook may have given another layout.
            saved["state"] = ShardedState(saved["state"])
            saved["state"].peers = self._peers
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        uninterrupted(lambda: self._load(state_dict))

    @reports_out_of_memory
    def _load(self, state_dict: dict[str, Any]) -> None:
        # The base class would round the moments to each parameter's dtype and move them to its device. So
        # the last hook before it takes the state away, and the first one after it puts our copy in place.
        state: dict[Tensor, dict[str, Any]] = {}

        def take_state(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups = self._restored_groups(saved)
            for group, ours in zip(groups, self.param_groups):
                for key, param in zip(group["params"], ours["params"]):
                    if saved["state"].get(key):
                        state[param] = checks.restored_state(
                            f"parameter {key}", param, saved["state"][key], self._mesh
                        )
            return {"state": {}, "param_groups": groups}

        def put_state(_: Any) -> None:
            self.state.update(state)
            self._peers.loaded(self)

        before = self.register_load_state_dict_pre_hook(take_state)
        after = self.register_load_state_dict_post_hook(put_state, prepend=True)
        with before, after, torch.inference_mode(False):
            super().load_state_dict(state_dict)

    def _restored_groups(self, saved: dict[str, Any]) -> list[dict[str, Any]]:
        if not {"state", "param_groups"} <= saved.keys():
            raise checks.Refusal("a state dict must have the keys 'state' and 'param_groups'")
        theirs, ours = ([len(g["params"]) for g in gs] for gs in (saved["param_groups"], self.param_groups))
        if theirs != ours:
            raise checks.Refusal(f"the saved groups hold {theirs} parameters, but ours hold {ours}")
        if strays := saved["state"].keys() - {
            key for group in saved["param_groups"] for key in group["params"]
        }:
            raise checks.Refusal(
                f"the saved state has entries that are in no group: {sorted(map(str, strays))}"
            )
        groups = [
            {**{option: ours[option] for option in self.defaults if option in ours}, **group}
            for group, ours in zip(saved["param_groups"], self.param_groups)
        ]
        for group in groups:
            checks.hyperparameters(group)
        return groups

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        uninterrupted(self._step_in_own_modes)
        return loss

    @reports_out_of_memory
    def _step_in_own_modes(self) -> None:
        # The norm too must leave the copy thread a CPU, since OpenMP threads spin for milliseconds after it.
        threads = sparing_a_cpu() if self._plan is not None and self._plan.pipelines else nullcontext()
        plain = torch._C.DisableTorchFunctionSubclass()
        # State and buffers outlive the step, so they must not be made in the caller's inference mode.
        with threads, plain, torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            self._step()

    @torch.no_grad()
    def _step(self) -> None:
        # Everything that can refuse a step comes first.
        ops.cpu_isa()
        checks.check_max_grad_norm(self.max_grad_norm)
        options = [
            option
            for group in self.param_groups
            for option in (*checks.hyperparameters(group), float(group["mode"] == "stochastic"))
        ]
        if getattr(self, "found_inf", False):
            return
        if self._plan is not None and not self._plan.fits(self):
            self._plan = None  # Free its buffers before the next plan allocates.
        plan = self._plan or Plan(self, self._copies)
        grads = plan.local_gradients()
        grad_scale = self._gradient_factor(plan, grads)
        if grad_scale is None or not grads:
            return
        with self._peers.stepping(plan.shardings, self) if plan.shardings else nullcontext():
            plan.step(self, grads, options, grad_scale)
        self._plan, self._copies = plan, plan.copies

    def _gradient_factor(self, plan: Plan, grads: list[Tensor]) -> float | None:
        """The factor that undoes loss scaling and clips, or None if the step is to be skipped."""
        loss_scale = getattr(self, "grad_scale", None)
        factor = 1.0 if loss_scale is None else 1 / float(loss_scale)
        if self.max_grad_norm is None:
            return factor
        self.grad_norm = factor * plan.norm(grads)
        if not math.isfinite(self.grad_norm):
            self.skipped_steps += 1  # It goes in the warning, as Python hides a repeated text.
            warnings.warn(
                f"CPUAdamW skipped a step: the gradient norm is {self.grad_norm} (skip {self.skipped_steps})",
                RuntimeWarning,
                stacklevel=2,
            )
            return None
        return factor * min(1.0, self.max_grad_norm / (self.grad_norm + 1e-6))
