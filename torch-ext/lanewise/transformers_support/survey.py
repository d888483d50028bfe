"""Decides whether Lanewise serves each layer of a model, for switching and for `describe` alike."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import torch
from torch import nn

from ..functional.tokenwise import takes_dtype
from ..modules.packed import is_packed, packed_names
from . import deepseek, gemma, internals, patching
from .attention import unserved_heads
from .delta_net import INNER_PARTS, is_delta_net, run_delta_net, why_net_stays
from .experts import why_not_served
from .fused_loss import LOSS
from .fusion import form_of_layer, is_decoder_layer
from .names import FP8_CACHE, is_ours
from .norms import form_of_norm, run_norm
from .packing.packable import why_left_dense
from .pretrained import outermost_pretrained
from .projections import run_linear
from .rotary import channels_for_each_angle, run_rotary
from .routers import known_router, run_switched_router, scores_in_f32, why_router_stays

PATCHED_KINDS = ("router", "norm", "projection", "rotary", "delta net", *deepseek.KINDS)
_HEAD_SIZES = ("qk_head_dim", "head_dim", "attention_head_size", "key_value_proj_dim")
_FOREIGN = "other code has replaced its forward"
_NOT_SWITCHED = "it is not switched; call register_transformers(model=model)"


class Layer(NamedTuple):
    name: str
    module: nn.Module
    kind: str  # One of PATCHED_KINDS.
    forward: Callable[..., Any]
    why_not: str | None


def is_experts(module: nn.Module) -> bool:
    """Whether it takes an experts implementation."""
    return "is_transposed" in vars(module) and "config" in vars(module)


def why_attention_stays(model: Any) -> str | None:
    """Why no layer of a transformers model can take our attention."""
    modules = list(model.modules())
    if not any(internals.eager_attention_of(module) for module in modules):
        return "the model takes no attention implementation"
    if why_not := next(filter(None, map(deepseek.why_attention_stays, modules)), None):
        return why_not
    # Such a model masks the unselected keys only for "eager" and "sdpa". Ours would attend to them all.
    if any(type(each).__name__.endswith("Indexer") and not deepseek.choose(each) for each in modules):
        return "the model's attention is sparse"
    return "the model's config asks for output_attentions" if model.config.output_attentions else None


def patchable_layers(model: nn.Module) -> Iterator[Layer]:
    for name, module in model.named_modules():
        if choice := _choose(module):
            kind, forward, why_not = choice
            if patching.has_foreign_forward(module):
                why_not = _FOREIGN
            yield Layer(name, module, kind, forward, why_not)
        for function, wrapper in internals.kernel_functions(module).items():
            if "rotary" in function:
                why_not = None if channels_for_each_angle(wrapper.__class__) else "it rotates in another way"
                why_not = "other code has replaced it" if patching.has_foreign_forward(wrapper) else why_not
                yield Layer(f"{name}.{function}", wrapper, "rotary", run_rotary, why_not)
        if gemma.is_attention(module):
            why_not = _FOREIGN if patching.has_foreign_forward(module) else gemma.why_rotary_stays(module)
            yield Layer(f"{name}.{gemma.ROTARY}", module, "rotary", gemma.run_attention, why_not)


def _choose(module: Any) -> tuple[str, Callable[..., Any], str | None] | None:
    if choice := deepseek.choose(module):
        return choice
    if type(module).forward is nn.Linear.forward:
        return "projection", run_linear, "8 does not divide its inputs" if module.in_features % 8 else None
    if known_router(module):
        return "router", run_switched_router, why_router_stays(module)
    if gemma.is_router(module):
        return "router", gemma.run_router, None
    if is_delta_net(module):
        return "delta net", run_delta_net, why_net_stays(module)
    if type(module).__name__.endswith("RMSNorm"):
        return "norm", run_norm, None if form_of_norm(module) else "the kernel has no norm of its form"
    return None


def describe_model(model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise RuntimeError(f"describe: model is a {type(model).__name__}, but must be a torch module")
    verdicts = {layer.name: (layer.kind, _why_unpatched(model, layer)) for layer in patchable_layers(model)}
    for name, module in model.named_modules():
        if is_delta_net(module):
            verdicts.update(dict.fromkeys((f"{name}.{part}" for part in INNER_PARTS), verdicts[name]))
        if name not in verdicts and (verdict := _verdict(model, module)):
            verdicts[name] = verdict
    return {
        "lanewise": {name: kind for name, (kind, why_not) in verdicts.items() if not why_not},
        "stock": {name: why_not for name, (_, why_not) in verdicts.items() if why_not},
        "fused_loss": any(LOSS in patching.kinds_on(module) for module in model.modules()),
        "kv_cache": "fp8" if any(FP8_CACHE in patching.kinds_on(each) for each in model.modules()) else None,
        "packed": packed_names(model),
        "unpackable": why_left_dense(model),
        "why_not_replayed": _why_not_replayed(model),
        "unfused": {name: form for name, form in _layer_forms(model) if isinstance(form, str)},
    }


def _why_not_replayed(model: nn.Module) -> str | None:
    generator: Any = next((each for each in outermost_pretrained(model) if each.can_generate()), None)
    if generator is None:
        return "it has no generate"

    from .generation import why_not_replayed

    return why_not_replayed(generator)


def _layer_forms(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, module in model.named_modules():
        if is_decoder_layer(module):
            yield name, form_of_layer(module) if patching.kinds_on(module) else _NOT_SWITCHED
        elif type(module).__name__.endswith("DecoderLayer"):
            yield name, "its parts are not those of Llama's layer"


def _why_unpatched(model: nn.Module, layer: Layer) -> str | None:
    if layer.why_not or layer.kind not in patching.kinds_on(layer.module):
        return layer.why_not or _NOT_SWITCHED
    if layer.kind == "attention" and (why_not := _why_not_chosen(layer.module, "attn")):
        return why_not
    # These may hold f32 parameters in a 16-bit model.
    is_mixed = scores_in_f32(layer.module) or is_delta_net(layer.module) or deepseek.choose(layer.module)
    return _why_dtype_fails(model if is_mixed else layer.module)


def _why_dtype_fails(module: nn.Module) -> str | None:
    weight = _first_float(module)
    return None if weight is None or takes_dtype(weight) else f"the kernels do not take {weight.dtype} there"


def _first_float(module: nn.Module) -> torch.Tensor | None:
    """Offloaded weights are skipped, since "meta" is not the device that the layer runs on."""
    return next((each for each in module.parameters() if each.is_floating_point() and not each.is_meta), None)


def _verdict(model: nn.Module, module: Any) -> tuple[str, str | None] | None:
    """For a module that is never patched: its kind, and why it is not on Lanewise. None for a container."""
    if is_packed(module):
        kinds = (nn.Linear, "projection"), (nn.Embedding, "embedding"), (nn.Module, "experts")
        return next(kind for cls, kind in kinds if isinstance(module, cls)), None
    if is_experts(module):
        why_not = why_not_served(module, getattr(module, "down_proj", None)) or _why_dtype_fails(module)
        return "experts", why_not or _why_not_chosen(module, "experts")
    if internals.eager_attention_of(module):
        return "attention", _why_attention_fails(model, module)
    if next(module.parameters(recurse=False), None) is not None or type(module).__name__.endswith(
        "Attention"
    ):
        return "other", f"Lanewise has no kernel for {type(module).__name__}"
    return None


def _why_not_chosen(module: nn.Module, part: str) -> str | None:
    name = internals.implementation_of(getattr(module, "config", None), part)
    return None if is_ours(name) else f'its implementation is "{name}"'


def _why_attention_fails(model: nn.Module, module: Any) -> str | None:
    if why_not := _why_not_chosen(module, "attn"):
        pretrained = next(iter(outermost_pretrained(model)), None)
        return (pretrained and why_attention_stays(pretrained)) or why_not
    head_size = next((getattr(module, name) for name in _HEAD_SIZES if hasattr(module, name)), 8)
    weight = _first_float(module)
    what = unserved_heads(torch.empty(0) if weight is None else weight, head_size)
    return what and f"the kernel does not take {what}"
