"""What the bindings share: argument checks, autocast, fake kernels, and the choice to record a gradient."""

from __future__ import annotations

import functools
import typing
from collections.abc import Sequence
from typing import Any, Callable, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._ops import add_op_namespace_prefix, ops

Function = TypeVar("Function", bound=Callable[..., Any])

_AUTOCAST_SOURCES = (torch.float32, torch.float16, torch.bfloat16)


def fake(op_name: str) -> Callable[[Function], Function]:
    """Registers an op's fake kernel. It gives only shapes: the op checks its arguments when it runs."""

    def register(function: Function) -> Function:
        def fake_kernel(*arguments: Any) -> Any:
            _refuse_stray_meta(op_name, arguments)
            return function(*arguments)

        torch.library.register_fake(add_op_namespace_prefix(op_name), fake_kernel)
        return function

    return register


def _refuse_stray_meta(op_name: str, arguments: Sequence[Any]) -> None:
    """One tensor on "meta" sends the whole call to the fake kernel, which returns uninitialized memory."""
    names = [argument.name for argument in getattr(ops, op_name).default._schema.arguments]
    devices = {name: value.device for name, value in zip(names, arguments) if isinstance(value, Tensor)}
    stray = [name for name, device in devices.items() if device.type == "meta"]
    placed = [name for name in devices if name not in stray]
    if stray and placed:
        raise RuntimeError(
            f"{op_name}: {stray[0]} is on meta, but must be with {placed[0]} on {devices[placed[0]]}"
        )


def reports_out_of_memory(function: Function) -> Function:
    """Rewords the errors of torch's CPU allocator to say "out of memory", as the ops' own errors do."""

    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except (MemoryError, RuntimeError) as error:
            text = str(error)
            is_out_of_memory = (
                isinstance(error, MemoryError) or "DefaultCPUAllocator" in text or "bad_alloc" in text
            )
            if "out of memory" in text or not is_out_of_memory:
                raise
            raise RuntimeError(f"lanewise: CPU out of memory. {text}") from error

    return typing.cast(Function, run)


def check_tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise RuntimeError(f"{op}: {name} is a {type(value).__name__}, but must be a tensor")


def check_numbers(op: str, **options: object) -> None:
    """Refuses a tensor, which torch would silently convert, with a sync and without its gradient."""
    for name, value in options.items():
        if value is not None and type(value) is not float and isinstance(value, Tensor):
            raise RuntimeError(f"{op}: {name} is a tensor, but must be a number; pass {name}.item()")


def autocast_dtype(op: str, name: str, tensor: Tensor) -> torch.dtype | None:
    """The dtype that autocast asks for on the device of an op's first argument, if it is on."""
    if not isinstance(tensor, Tensor):
        check_tensor(op, name, tensor)
    if tensor.is_cuda:  # Autocast's default device. Naming it would have torch parse a string on each call.
        return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else None
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") and tensor.is_cpu else None


@reports_out_of_memory
def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts as autocast does, which leaves float64 and integers alone."""
    return tensor.to(dtype) if isinstance(tensor, Tensor) and tensor.dtype in _AUTOCAST_SOURCES else tensor


def wants_gradient(*tensors: Tensor | None) -> bool:
    """Autograd costs more host time than a decode kernel takes, so calls skip it unless this is true."""
    if forward_ad._current_level >= 0:
        _refuse_tangents(tensors)
    if torch.is_grad_enabled():
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                return True
    return False


def _refuse_tangents(tensors: Sequence[Tensor | None]) -> None:
    """Torch would silently drop forward-mode tangents, and `jvp` would give zeros."""
    if any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise RuntimeError("lanewise: an input has a tangent, but no op has a forward-mode derivative")


def check_first_order(op: str) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"{op}: create_graph=True asks for a second derivative, but only the first is given"
        )


def refused_gradients(
    op: str, grad: Tensor, inputs: dict[str, Tensor], needed: Sequence[bool], reason: str
) -> list[Tensor | None]:
    """Raises if an input needs a gradient. Under tracing it gives placeholders, which raise when run."""
    placeholders: list[Tensor | None] = []
    for (name, tensor), is_needed in zip(inputs.items(), needed):
        if is_needed:
            refusal = ops.refuse_gradient(grad, f"{op}: {name} requires a gradient, but {reason}")
            placeholders.append(refusal.to(tensor.dtype).expand(tensor.shape))
        else:
            placeholders.append(None)
    return placeholders


def forward_only(name: str, op: Callable[..., Any], tensors: dict[str, Any], *options: Any) -> Any:
    """Runs an op that has no backward pass, on its tensors and then its options."""
    if wants_gradient(*tensors.values()):
        return _ForwardOnly.apply((name, op, tuple(tensors), options), *tensors.values())
    return op(*tensors.values(), *options)


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Tensor | None) -> Any:
        ctx.op_name, op, ctx.names, options = call
        ctx.save_for_backward(*tensors)
        return op(*tensors, *options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        inputs = dict(zip(ctx.names, ctx.saved_tensors))
        reason = "this op has no backward pass; detach it, or call under torch.no_grad()"
        return (None, *refused_gradients(ctx.op_name, grad, inputs, ctx.needs_input_grad[1:], reason))


@fake("refuse_gradient")
def _(grad: Tensor, message: str) -> Tensor:
    return grad.new_empty(())
