"""What CPUAdamW refuses. Every check runs before anything changes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from . import shards

MODES = ("master", "shadow", "stochastic")
MOMENTS = ("exp_avg", "exp_avg_sq")
STATE_TENSORS = (*MOMENTS, "master")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Refusal(RuntimeError, ValueError):
    """Both types, since our ops raise RuntimeError and torch's optimizers raise ValueError."""

    def __str__(self) -> str:
        return f"CPUAdamW: {super().__str__()}"


def _summary(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    return f"{value.dtype} {list(value.shape)} on {value.device}"


def _number(name: str, value: Any, below: float = math.inf) -> float:
    is_number = isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
    if not (is_number and 0 <= float(value) < below):
        raise Refusal(f"{name} is {value!r}, but must be a number in [0, {below})")
    return float(value)


def hyperparameters(group: Mapping[str, Any]) -> tuple[float, float, float, float, float]:
    """Checks a group's options. Returns lr, the two betas, eps and the weight decay."""
    if group["mode"] not in MODES:
        raise Refusal(f"mode is {group['mode']!r}, but must be one of {MODES}")
    if not isinstance(group["seed"], int):
        raise Refusal(f"seed is {group['seed']!r}, but must be an int")
    for option in ("amsgrad", "maximize", "differentiable"):
        if group.get(option):
            raise Refusal(f"{option}=True is not supported")
    weight_decay = _number("weight_decay", group["weight_decay"])
    if weight_decay and not group.get("decoupled_weight_decay", True):
        raise Refusal("the group has torch.optim.Adam's coupled weight decay, but only AdamW's is supported")
    betas = group["betas"]
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise Refusal(f"betas is {betas!r}, but must be two numbers")
    beta1, beta2 = (_number(f"betas[{index}]", beta, below=1) for index, beta in enumerate(betas))
    return _number("lr", group["lr"]), beta1, beta2, _number("eps", group["eps"]), weight_decay


def check_max_grad_norm(value: Any) -> None:
    if value is not None and not (isinstance(value, Real) and float(value) > 0):
        raise Refusal(f"max_grad_norm is {value!r}, but must be above 0, or None for no clipping")


def check_shard_over(value: Any) -> None:
    if value is not None and not shards.is_group_or_1d_mesh(value):
        raise Refusal(f"shard_over is {value!r}, but must be a process group, a 1-D DeviceMesh or None")


def check_plain(name: str, tensor: Tensor) -> None:
    kind = type(shards.local_part(tensor))
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise Refusal(f"{name} is a {kind.__name__}, but must be a plain tensor or a DTensor of one")


def _check_trainable(name: str, param: Tensor, grad: Tensor) -> None:
    for label, tensor in ((name, param), (f"the gradient of {name}", grad)):
        check_plain(label, tensor)
        if tensor.layout != torch.strided:
            raise Refusal(f"{label} is sparse, but must be dense")
        if tensor.dtype not in _DTYPES or not (tensor.is_cpu or tensor.is_cuda):
            raise Refusal(
                f"{label} is {_summary(tensor)}, but must be float32, bfloat16 or float16, "
                "on the CPU or a CUDA or ROCm GPU"
            )
    if grad.shape != param.shape or grad.device != param.device:
        raise Refusal(f"{name} is {_summary(param)}, but its gradient is {_summary(grad)}")
    if shards.is_distributed(param) != shards.is_distributed(grad):
        raise Refusal(f"{name} and its gradient must both be DTensors, or neither")
    if any(place.is_partial() for place in getattr(param, "placements", ())):
        raise Refusal(f"{name} is a partial sum, but must be sharded or replicated")
    param = shards.local_part(param)
    if not param.is_contiguous() and any(n > 1 and not step for n, step in zip(param.shape, param.stride())):
        raise Refusal(f"{name} is an expanded view, but each element must have its own memory")


def _check_disjoint(params: Mapping[str, Tensor]) -> None:
    """Two parameters that share memory would each overwrite the other's update."""
    # Another parameter may lie in a strided view's gaps, so only its first element is compared.
    spans = sorted(
        (param.get_device(), param.data_ptr(), param.nbytes if param.is_contiguous() else 1, name)
        for name, param in params.items()
        if param.numel()
    )
    for (device, start, size, name), (next_device, next_start, _, next_name) in zip(spans, spans[1:]):
        if device == next_device and next_start < start + size:
            raise Refusal(f"{name} and {next_name} share memory; to tie weights, share the Parameter itself")


def _tensor_keys(state: Mapping[str, Any]) -> tuple[str, ...]:
    return STATE_TENSORS if "master" in state else MOMENTS


def _step_count(name: str, value: Any) -> int:
    step = _number(f"the step of {name}", value)
    if not step.is_integer():
        raise Refusal(f"the step of {name} is {step}, but must be whole")
    return int(step)


def _check_sharding(name: str, tensor: Tensor, expected: shards.Sharding | None) -> None:
    sharding = shards.sharding_of(tensor) if shards.is_distributed(tensor) else None
    if sharding != expected:
        raise Refusal(f"{name} has the sharding {sharding}, but its parameter calls for {expected}")
    if sharding and expected and (theirs := shards.coordinates(sharding)) != shards.coordinates(expected):
        raise Refusal(
            f"{name} holds only shard {theirs}, which another rank saved, and lacks this rank's rows; "
            "load this rank's own file, or a whole state"
        )


def _check_state(name: str, param: Tensor, state: Mapping[str, Any], mesh: Any) -> None:
    _step_count(name, state.get("step"))
    for key in _tensor_keys(state):
        value = state.get(key)
        is_host_f32 = isinstance(value, Tensor) and value.is_cpu and value.dtype == torch.float32
        if not (is_host_f32 and state[key].shape == param.shape and state[key].is_contiguous()):
            raise Refusal(
                f"{key} of {name} is {_summary(value)}, "
                f"but must be contiguous float32 {list(param.shape)} on the CPU"
            )
        _check_sharding(f"{key} of {name}", state[key], shards.state_sharding(param, mesh))


def check_step(params: Mapping[int, Any], state: Mapping[Tensor, Any], mesh: Any) -> None:
    """`params` holds the parameters that have a gradient, by position."""
    if mesh is not None and mesh.get_coordinate()[0] != mesh.get_local_rank():
        raise Refusal("another rank pickled this optimizer, so it lacks this rank's rows; save state_dict()")
    named = {f"parameter {position}": param for position, param in params.items()}
    for name, param in named.items():
        _check_trainable(name, param, param.grad)
        if entry := state.get(param):
            _check_state(name, param, entry, mesh)
    _check_disjoint({name: shards.local_part(param) for name, param in named.items()})


def _share_memory(saved: Tensor, copy: Tensor) -> None:
    """Frees what `torch.load` read, so that a load holds one copy of the state and not two.

    The caller's tensor keeps its values, as a copy-on-write clone of ours.
    """
    if type(saved) is not Tensor or type(copy) is not Tensor or not saved.is_cpu or saved.is_inference():
        return
    storage = saved.untyped_storage()
    is_from_a_file = not storage.resizable() and not storage.is_shared()
    has_no_view = torch._C._storage_Use_Count(storage._cdata) == 2  # The tensor, and `storage`.
    if is_from_a_file and has_no_view and saved.dtype == copy.dtype and saved.is_contiguous():
        saved.data = copy._lazy_clone()


def restored_state(name: str, param: Tensor, saved: Mapping[str, Any], mesh: Any) -> dict[str, Any]:
    """Our own copy of this rank's part of a saved state, from any optimizer, device and dtype."""
    state = {**saved, "step": _step_count(name, saved.get("step"))}
    for key in _tensor_keys(saved):
        value = saved.get(key)
        is_floats = isinstance(value, Tensor) and value.is_floating_point() and not value.is_meta
        if not (is_floats and saved[key].shape == param.shape):
            raise Refusal(
                f"{key} of {name} is {_summary(value)}, but must be floats of shape {list(param.shape)}"
            )
        check_plain(f"{key} of {name}", saved[key])
        if shards.is_distributed(value):
            _check_sharding(f"{key} of {name}", saved[key], shards.state_sharding(param, mesh))
        state[key] = shards.new_state(param, mesh)
        shards.local_part(state[key]).copy_(shards.own_part_of(saved[key], state[key]))
        _share_memory(saved[key], state[key])
    return state
