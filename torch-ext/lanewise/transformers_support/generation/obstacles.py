"""What in a model, or in a call of `generate`, stands in the way of a graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from .. import internals, patching
from ..names import is_ours
from ..wrappers import only_asks_for_gradients
from .watch import GLOBAL_HOOKS

RECORDED = ("output_attentions", "output_hidden_states", "output_router_logits")
# Their modules read only their own attributes. Other code may read or write any Python state.
_KNOWN_LIBRARIES = ("torch", "transformers", "peft", "kernels", __name__.partition(".")[0])
_IDLE_HOOKS = (internals.OUTPUT_HOOKS, patching.__name__)


def obstacle_in_call(model: Any, config: Any, options: dict[str, Any], cache: Any) -> str | None:
    """Such a call keeps transformers' own loop."""
    device = model.device.type
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if device not in ("cpu", "cuda"):
        return f"its weights are on {device}"
    if type(cache) is not DynamicCache or cache.offloading or not config.use_cache:
        return "the call did not use the default cache"
    if any(getattr(config, each, None) or options.get(each) for each in RECORDED):
        return "the call asked for each layer's outputs"
    if options.get("synced_gpus"):
        return "the call ran on several GPUs"
    return "the call ran under autocast" if torch.is_autocast_enabled(device) else None


def obstacle_in_model(model: Any) -> str | None:
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if not is_ours(internals.implementation_of(model.config.get_text_config(decoder=True), "attn")):
        return "its attention is not Lanewise's"
    if any(GLOBAL_HOOKS):
        return "a forward hook is registered for all modules"
    for name, module in model.named_modules():
        if what := _obstacle_in(module):
            return f"{name or 'the model'} {what}"
    devices = {each.device for each in model.parameters()}
    return "its weights are on several devices" if len(devices) > 1 else None


def _obstacle_in(module: nn.Module) -> str | None:
    hook = vars(module).get("_hf_hook")
    if any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook])):
        return "is offloaded"
    if hook is not None and type(hook).__name__ != "AlignDevicesHook":
        return f"has accelerate's {type(hook).__name__}"
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    if any(_home_of(each) not in _IDLE_HOOKS and not only_asks_for_gradients(each) for each in hooks):
        return "has a forward hook, which a replay would not call"
    if any(type(each) not in (Tensor, nn.Parameter, type(None)) for each in module._parameters.values()):
        return "has a weight that is sharded, or packed by another library"
    if patching.is_under_autocast(module):
        return "is in mixed precision until accelerator.unwrap_model(model, keep_fp32_wrapper=False)"
    if patching.has_foreign_forward(module) or vars(module).get("_compiled_call_impl"):
        return "has a forward that other code has replaced or compiled"
    if (home := _home_of(type(module).forward)).partition(".")[0] not in _KNOWN_LIBRARIES:
        return f"has a forward from {home}, which a replay would not call"
    return None


def _home_of(function: Any) -> str:
    return str(getattr(function, "__module__", "other code"))
