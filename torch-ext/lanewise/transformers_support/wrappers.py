"""Sees through what PEFT, TRL, torch and accelerate wrap around a model's modules. Imports none of them."""

from __future__ import annotations

from collections.abc import Container
from types import FunctionType, MethodType
from typing import Any

from torch import nn

_PEFT_PATH_TO_THE_MODEL = ("base_model", "model", "base_layer")
_TORCH_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_INPUT_GRADIENT_HOOKS = {("transformers", "make_inputs_require_grads"), ("peft", "make_inputs_require_grad")}
_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_is_full_backward_hook",
)


def is_peft(module: nn.Module) -> bool:
    return any(base.__module__.startswith("peft.") for base in type(module).__mro__)


def known_class(module: nn.Module, names: Container[str]) -> str | None:
    """Which of these classes its forward is from. FSDP and parametrizations make subclasses."""
    for ancestor in type(module).__mro__:
        if ancestor.__name__ in names and getattr(ancestor, "forward", None) is type(module).forward:
            return ancestor.__name__
    return None


def own_path(model: nn.Module, name: str) -> list[tuple[nn.Module, str]] | None:
    """The (parent, child's name) steps to a module, skipping wrappers. None inside an adapter."""
    steps, parent = [], model
    for part in name.split(".") if name else ():
        if is_peft(parent):
            if part not in _PEFT_PATH_TO_THE_MODEL:
                return None
        elif part not in _TORCH_WRAPPED:
            steps.append((parent, part))
        parent = parent.get_submodule(part)
    return steps


def own_name(model: nn.Module, name: str) -> str:
    """The name that a module had before anything was wrapped, which is its name in a checkpoint."""
    steps = own_path(model, name)
    return name if steps is None else ".".join(part for _, part in steps)


def is_offloaded(model: nn.Module, name: str) -> bool:
    """Whether accelerate fetches the module's weights for each call, by its own hook or an ancestor's."""
    parts = name.split(".")
    for depth in range(len(parts) + 1):
        hook = vars(model.get_submodule(".".join(parts[:depth]))).get("_hf_hook")
        for each in getattr(hook, "hooks", [hook]):
            if getattr(each, "offload", False) and (depth == len(parts) or each.place_submodules):
                return True
    return False


def forward_under_trl(forward: Any) -> Any:
    """If TRL's trainers left this forward on a model, the one that it passes other code's calls to."""
    function = forward.__func__ if isinstance(forward, MethodType) else None
    if not isinstance(function, FunctionType) or function.__globals__.get("__name__") != "trl.trainer.utils":
        return None
    cell = dict(zip(function.__code__.co_freevars, function.__closure__ or ())).get("original_forward")
    return cell.cell_contents if cell and function.__code__.co_name == "_fused_forward" else None


def only_asks_for_gradients(hook: Any) -> bool:
    """Activation checkpointing leaves such a hook on the embedding."""
    library = str(getattr(hook, "__module__", "")).partition(".")[0]
    return (library, getattr(hook, "__name__", None)) in _INPUT_GRADIENT_HOOKS


def hand_over_hooks(old: Any, new: nn.Module) -> None:
    """The tables are shared and not copied, so that the handles which remove hooks keep working."""
    vars(new).update({table: vars(old)[table] for table in _HOOK_TABLES})
    if "_hf_hook" in vars(old):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, old._hf_hook)
