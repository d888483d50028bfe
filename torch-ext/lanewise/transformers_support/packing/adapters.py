"""LoRA on packed experts, through PEFT's `target_parameters`.

PEFT's `ParamWrapper` adds the adapter to the whole stack of weights on each call. Around packed experts it
keeps its parameters, names and files, but hands the two factors down to the experts instead. These functions
wrap PEFT's, and leave every other module to it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable

from torch import Tensor, nn

from ...functional.low_rank import LowRank
from ...modules.dense_view import refuse_write
from ...modules.packed import is_packed


def takes_adapters(module: nn.Module) -> bool:
    return is_packed(module) and hasattr(type(module), "dense_views")


def obstacle(config: Any, model: nn.Module) -> str | None:
    """Why the model's packed experts cannot take this adapter."""
    for option in ("lora_dropout", "use_dora", "lora_bias"):
        if getattr(config, option, None):
            return f"PEFT adapts no experts with {option}"
    weights = (each for experts in filter(takes_adapters, model.modules()) for each in experts.parameters())
    return (
        "the experts are sharded over ranks"
        if any(hasattr(each, "device_mesh") for each in weights)
        else None
    )


@contextmanager
def dense_names(model: nn.Module) -> Iterator[None]:
    """PEFT finds its targets among the parameters, so the dense weights' names are there while it looks."""
    lent = [
        (experts, name, view)
        for experts in filter(takes_adapters, model.modules())
        for name, view in experts.dense_views().items()  # type: ignore[operator]
        if name not in experts._parameters
    ]
    try:
        for experts, name, view in lent:
            experts._parameters[name] = view
        yield
    finally:
        for experts, name, _ in lent:
            del experts._parameters[name]


def get_param(original: Callable[..., Tensor], wrapper: Any) -> Tensor:
    base = wrapper.get_base_layer()
    return base.dense_views()[wrapper.parameter_name] if takes_adapters(base) else original(wrapper)


def forward(original: Callable[..., Tensor], wrapper: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """There is a wrapper for each projection, one inside the other, and each adds its own terms."""
    if not takes_adapters(wrapper.get_base_layer()):
        return original(wrapper, *args, **kwargs)
    wrapper._check_forward_args(*args, **kwargs)
    kwargs.pop("adapter_names", None)
    active = () if wrapper.disable_adapters else wrapper.active_adapters
    if terms := [_term(wrapper, name) for name in active if name in wrapper.lora_A]:
        kwargs["adapters"] = {**kwargs.get("adapters", {}), wrapper.parameter_name: terms}
    return wrapper.base_layer(*args, **kwargs)


def _term(wrapper: Any, name: str) -> LowRank:
    """PEFT stores A as [E * rank, K], and B as [N, rank * E]."""
    a, b, experts = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.num_experts
    return LowRank(
        a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1), wrapper.scaling[name]
    )


def refuse_merging(holder: nn.Module, *_: Any, **__: Any) -> None:
    """Runs before any layer is merged, so that a refusal leaves the whole adapter as it was."""
    for module in holder.modules():
        if type(module).__name__ == "ParamWrapper" and takes_adapters(module.get_base_layer()):  # type: ignore[operator]
            refuse_write()
