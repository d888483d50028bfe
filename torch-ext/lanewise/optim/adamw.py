"""AdamW with its state in host memory."""

from __future__ import annotations

import math
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import ops
from . import checks
from .staging import Staged, run_staged
from .update import Settings, Update, run_on_host

_SEED_STRIDE = 0x9E3779B97F4A7C15  # Odd and patternless, so that no two parameters round alike.


class _Active(NamedTuple):
    """A parameter that has a gradient."""

    param: Tensor
    grad: Tensor
    position: int  # Its number in the state dict.
    group: dict[str, Any]
    hyperparameters: tuple[float, float, float, float, float]
    steps_taken: int


def _stamp(param: Tensor) -> tuple[Any, ...]:
    """Changes whenever the parameter does, unless it is written through `.data`."""
    storage = weakref.ref(param.untyped_storage())  # An address alone can be freed and handed out again.
    return param._version, storage, param.data_ptr(), param.shape, param.stride(), param.dtype


def _host_copy(param: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(param.shape, dtype=dtype, device="cpu").copy_(param)


def _total_norm(grads: Sequence[Tensor]) -> float:
    norms: list[float] = []
    on_gpus: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for grad in grads:
        if grad.is_cpu:  # torch's f32 sum depends on the SIMD width. Pieces bound the f64 temporary.
            pieces = grad.reshape(-1).split(2**18)
            norms += [torch.linalg.vector_norm(piece, dtype=torch.float64).item() for piece in pieces]
        else:
            on_gpus[grad.device, grad.dtype].append(grad)
    for batch in on_gpus.values():
        norms += torch.stack(torch._foreach_norm(batch, 2, dtype=torch.float32)).tolist()
    return math.hypot(*norms)


class CPUAdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` with f32 state on the host and a fused CPU step, for parameters on any device.

    `mode` says how a 16-bit parameter is updated. "master" steps an f32 copy. "shadow" steps the 16-bit
    value and rounds to nearest. "stochastic" rounds it without bias, from `seed`. Groups may set both.

    `max_grad_norm` clips the gradients' global norm inside the step, and leaves it in `grad_norm`. If that
    norm is not finite, the step is skipped with a warning.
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
        super().__init__(params, defaults)
        self.max_grad_norm = max_grad_norm
        self.grad_norm: float | None = None
        self.invalidate()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "max_grad_norm": self.max_grad_norm, "grad_norm": self.grad_norm}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.invalidate()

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
        """Makes the next step read `param` again, or every parameter. Call it after writing to `.data`."""
        if param is None:
            self._stamps: dict[Tensor, tuple[Any, ...]] = {}
            self._shadows: dict[Tensor, Tensor] = {}
        elif any(param is ours for group in self.param_groups for ours in group["params"]):
            self._stamps.pop(param, None)
        else:
            raise checks.Refusal("invalidate takes one of this optimizer's parameters, and not its .data")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The base class would round the moments to each parameter's dtype and move them to its device. So
        # the last hook before it takes the state away, and the first one after it puts our copy in place.
        state: dict[Tensor, dict[str, Any]] = {}

        def take_state(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups = self._restored_groups(saved)
            for group, ours in zip(groups, self.param_groups):
                for key, param in zip(group["params"], ours["params"]):
                    if saved["state"].get(key):
                        state[param] = checks.restored_state(f"parameter {key}", param, saved["state"][key])
            return {"state": {}, "param_groups": groups}

        before = self.register_load_state_dict_pre_hook(take_state)
        after = self.register_load_state_dict_post_hook(lambda _: self.state.update(state), prepend=True)
        with before, after:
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
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        active = self._active()
        grad_scale = self._gradient_factor(active)
        if grad_scale is not None:
            self._apply([self._prepare(entry, grad_scale) for entry in active])
        return loss

    def _active(self) -> list[_Active]:
        """Everything that can refuse a step does so here."""
        ops.cpu_isa()
        checks.check_max_grad_norm(self.max_grad_norm)
        active: dict[Tensor, _Active] = {}  # A parameter that is listed twice steps once.
        first = 0
        for group in self.param_groups:
            hyperparameters = checks.hyperparameters(group)
            for position, param in enumerate(group["params"], first):
                if param.grad is None:
                    continue
                name, steps = f"parameter {position}", 0
                checks.check_trainable(name, param, param.grad)
                if state := self.state.get(param):
                    checks.check_state(name, param, state)
                    steps = checks.step_count(name, state)
                active[param] = _Active(param, param.grad, position, group, hyperparameters, steps)
            first += len(group["params"])
        checks.check_disjoint({f"parameter {entry.position}": param for param, entry in active.items()})
        return list(active.values())

    def _gradient_factor(self, active: Sequence[_Active]) -> float | None:
        """What undoes loss scaling and clips, or None if the step is to be skipped."""
        if getattr(self, "found_inf", False):
            return None
        loss_scale = getattr(self, "grad_scale", None)
        factor = 1.0 if loss_scale is None else 1 / float(loss_scale)
        if self.max_grad_norm is None:
            return factor
        self.grad_norm = factor * _total_norm([entry.grad for entry in active])
        if not math.isfinite(self.grad_norm):
            warnings.warn(
                f"CPUAdamW skipped a step: the gradient norm is {self.grad_norm}",
                RuntimeWarning,
                stacklevel=2,
            )
            return None
        return factor * min(1.0, self.max_grad_norm / (self.grad_norm + 1e-6))

    def _prepare(self, entry: _Active, grad_scale: float) -> Staged:
        """Allocates a parameter's state, and brings its host copy up to date."""
        param, mode = entry.param, entry.group["mode"]
        if not self.state.get(param):
            moments = {
                key: torch.zeros(param.shape, dtype=torch.float32, device="cpu") for key in checks.MOMENTS
            }
            self.state[param] = {"step": 0, **moments}
        state = self.state[param]
        # The stamp comes back only when the step is complete, so an interrupted one trusts no host copy.
        unchanged = self._stamps.pop(param, None) == _stamp(param)
        shadow = self._shadows.pop(param, None)

        if mode == "master" and param.dtype != torch.float32:
            shadow = None
            if "master" not in state:
                state["master"] = _host_copy(param, torch.float32)
            elif not unchanged:
                # An element that still rounds to the weight was not changed, and keeps its low bits.
                master, weights = state["master"], param.to("cpu")
                torch.where(master.to(param.dtype) == weights, master, weights.float(), out=master)
        else:
            state.pop("master", None)
            if _is_in_reach(param):
                shadow = None
            else:
                shadow = shadow if unchanged and shadow is not None else _host_copy(param, param.dtype)
                self._shadows[param] = shadow

        seed = (entry.group["seed"] + entry.position * _SEED_STRIDE) % 2**63
        settings = Settings(*entry.hyperparameters, grad_scale, mode == "stochastic")
        tensors = param, entry.grad, state["exp_avg"], state["exp_avg_sq"], state.get("master")
        return Staged(Update(*tensors, entry.steps_taken + 1, seed, settings), shadow)

    def _apply(self, prepared: Sequence[Staged]) -> None:
        params = [update.param for update, _ in prepared]
        torch.autograd.graph.increment_version(params)
        in_place: list[Update] = []
        staged: dict[torch.device, list[Staged]] = defaultdict(list)
        for param, item in zip(params, prepared):
            self.state[param]["step"] = item.update.step
            if _is_in_reach(param):
                in_place.append(item.update)
            else:
                staged[param.device].append(item)
        run_on_host(in_place)
        for device, items in staged.items():
            run_staged(items, device)
        self._stamps.update((param, _stamp(param)) for param in params)


def _is_in_reach(param: Tensor) -> bool:
    """Whether the kernel can update the parameter where it lies."""
    return param.is_cpu and param.is_contiguous()
