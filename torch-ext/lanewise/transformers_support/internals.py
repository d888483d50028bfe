"""Our uses of private parts of transformers and `kernels`. It imports neither."""

from __future__ import annotations

import inspect
from types import FrameType, FunctionType
from typing import Any, Callable

import torch
from torch import nn

# Methods of `GenerationMixin` that we wrap.
SAMPLING_LOOP, ASSISTED_LOOP = "_sample", "_assisted_decoding"
WANTS_COMPILING = "_valid_auto_compile_criteria"
PREPARE_CACHE, UPDATE_KWARGS = "_prepare_cache_for_generation", "_update_model_kwargs_for_generation"
# A vision model makes these anew in each call, and may give them out. With position_ids, nothing reads them.
ROPE_DELTAS = "rope_deltas"
OUTPUT_HOOKS = "transformers.utils.output_capturing"  # Its hooks are idle unless a call asks for outputs.


def implementation_of(config: Any, part: str) -> str | None:
    """`part` is "attn" or "experts", here and below."""
    return getattr(config, f"_{part}_implementation", None)


def force_implementation(config: Any, part: str, name: str | None) -> None:
    """Sets it on the config and its sub-configs, without the checks in the model's own setter."""
    setattr(config, f"_{part}_implementation", name)


def can_change_attention(model: Any) -> bool:
    return model._can_set_attn_implementation()


def supports_sdpa(model: Any) -> bool:
    return model._supports_sdpa


def compute_buffers(model: Any, device: torch.device) -> None:
    """Fills the buffers that no checkpoint holds, as `from_pretrained` does. Weights must be on "meta"."""
    for module in model.modules():
        if names := module._non_persistent_buffers_set:
            for name in names:
                setattr(module, name, torch.empty_like(module.get_buffer(name), device=device))
            model._init_weights(module)


def eager_attention_of(layer: nn.Module) -> Callable[..., Any] | None:
    """The layer's "eager" attention function, or None if the layer does not use `AttentionInterface`."""
    ancestors = type(layer).__mro__
    for ancestor in ancestors[: ancestors.index(nn.Module)]:
        for method in filter(inspect.isfunction, vars(ancestor).values()):
            method = inspect.unwrap(method)
            names = method.__code__.co_names
            if "ALL_ATTENTION_FUNCTIONS" in names:
                found = (method.__globals__.get(name) for name in names if "eager_attention" in name)
                return next(found, None)
    return None


def eager_experts_of(experts: nn.Module) -> Callable[..., Any]:
    """The forward that `use_experts_implementation` wrapped."""
    return type(experts).forward.__wrapped__  # type: ignore[attr-defined]


def kernel_functions(module: nn.Module) -> dict[str, Any]:
    """`kernels` wraps some functions that a layer calls, such as its rotary, in modules. These, by name."""
    return vars(module).get("_kernel_funcs", {})


def attention_being_loaded(caller: FrameType) -> str | None:
    """The `attn_implementation` that the user gave, if `caller` is transformers loading us for it."""
    is_loader = caller.f_code.co_name == "load_and_register_attn_kernel"
    return caller.f_locals.get("attn_implementation") if is_loader else None


def cache_keyword(forward: Callable[..., Any]) -> str:
    """transformers renamed it within the versions that we support."""
    return "cache" if "cache" in inspect.signature(forward).parameters else "past_key_values"


def has_renamed_cache(forward: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    """Whether a call gives the cache by its old name, which only the forward's decorator knows."""
    return "past_key_values" in kwargs and "past_key_values" not in forward.__code__.co_varnames


def undecorated(forward: Any) -> FunctionType | None:
    """The function beneath transformers' decorators that rename keywords. None if others wrap it."""
    while getattr(forward, "__globals__", {}).get("__name__") == "transformers.utils.deprecation":
        forward = forward.__wrapped__
    return forward if inspect.isfunction(forward) and not hasattr(forward, "__wrapped__") else None


def with_global(function: FunctionType, name: str, value: Any) -> FunctionType:
    """A copy of the function that sees `value` as the global `name`. Its module stays as it is."""
    namespace = {**function.__globals__, name: value}
    copy = FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def is_given_by_caller(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def caches_nothing(layer: Any) -> bool:
    """Whether this layer of a cache only holds a place, as it does for a layer that shares another's keys."""
    return type(layer).__name__ == "DummyLayer"


def pad_token_of(generation_config: Any) -> Any:
    return generation_config._pad_token_tensor


def prefill(model: Any, input_ids: Any, generation_config: Any, kwargs: dict[str, Any]) -> Any:
    is_first = not generation_config.is_assistant
    return model._prefill(input_ids, generation_config, kwargs, is_first_iteration=is_first)


def kwargs_after(model: Any, outputs: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """`generate`'s inputs to the model, one token on."""
    return model._update_model_kwargs_for_generation(outputs, kwargs, is_encoder_decoder=False)
