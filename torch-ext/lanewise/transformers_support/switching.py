"""Switches a loaded model to Lanewise's attention, experts and layers, and back."""

from __future__ import annotations

from typing import Any

from torch import nn

from . import hub_layers, internals, patching, survey
from .attention import StockAttention
from .fused_loss import causal_lm_loss
from .fusion import is_decoder_layer, run_decoder_layer
from .names import NAME, is_ours, register_attention, register_experts
from .pretrained import is_pretrained, outermost_pretrained

_PARTS = ("attn", "experts")
_SETTER, _DECODER_LAYER = "setter", "decoder layer"


def switch(model: Any, kv_cache: str | None) -> None:
    from .generation import fp8_cache

    submodels = _submodels("register_transformers", model)
    fp8_cache.choose(submodels, is_wanted=kv_cache == "fp8")  # First, since it may refuse.
    for submodel in submodels:
        vars(submodel)["_lanewise_stock"] = _stock_implementations(submodel)
    for root in outermost_pretrained(model):
        if not survey.why_attention_stays(root) and internals.can_change_attention(root):
            root.set_attn_implementation(NAME)
        root.set_experts_implementation(NAME)
        _serve_layers(root)
        vars(root)[patching.AFTER_SWAP] = _serve_layers
        for part in _PARTS:
            patching.wrap(root, _SETTER, _Setter(), f"set_{part}_implementation")


def unregister_transformers(model: Any) -> None:
    """Undoes all that Lanewise did to `model` but its packing: attention, experts, layers and fused loss."""
    submodels = _submodels("unregister_transformers", model)
    # Read them all first, because setting a config's implementation overwrites those of its sub-configs.
    choices = [(submodel, _stock_implementations(submodel)) for submodel in submodels]
    for submodel, stock in choices:
        for part, name in stock.items():
            if internals.implementation_of(submodel.config, part) != name:
                internals.force_implementation(submodel.config, part, name)
        if vars(submodel).get("_loss_function") is causal_lm_loss:
            del submodel._loss_function
    for module in _with_kernel_functions(model):
        patching.remove(module, *patching.kinds_on(module))
        patching.forget(module)
    for root in outermost_pretrained(model):
        hub_layers.put_back(root, _with_kernel_functions(root))


class _Setter:
    """Wraps `set_*_implementation`. When neither attention nor experts is ours, it unpatches the layers."""

    def __call__(self, model: nn.Module, inner: Any, /, *args: Any, **kwargs: Any) -> None:
        was_ours = _is_on_ours(model)
        inner(*args, **kwargs)
        if was_ours and not _is_on_ours(model):
            _switch_back(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return _registered_setter, ()


def _registered_setter() -> _Setter:
    """Runs on unpickling, since this process may not have registered the names in the model's config."""
    from . import generation

    register_attention(NAME)
    register_experts()
    generation.register()
    hub_layers.register()
    return _Setter()


def _submodels(caller: str, model: Any) -> list[Any]:
    submodels = list(filter(is_pretrained, model.modules())) if isinstance(model, nn.Module) else []
    if not submodels:
        raise RuntimeError(f"{caller}: model is a {type(model).__name__}, but must be a transformers model")
    return submodels


def _is_on_ours(model: nn.Module) -> bool:
    configs = [module.config for module in model.modules() if is_pretrained(module)]
    return any(is_ours(internals.implementation_of(config, part)) for config in configs for part in _PARTS)


def _stock_implementations(model: Any) -> dict[str, Any]:
    """transformers' own implementations: those in use, else those that ours replaced, else the defaults."""
    stock = {}
    for part in _PARTS:
        name = internals.implementation_of(model.config, part)
        if is_ours(name):
            earlier = vars(model).get("_lanewise_stock", {}).get(part)
            name = earlier or getattr(model, f"get_correct_{part}_implementation")(None)
        stock[part] = name
    return stock


def _give_fallbacks(model: Any) -> None:
    stock = _stock_implementations(model)
    has_sdpa = internals.supports_sdpa(model) and stock["attn"] != "eager"
    for module in model.modules():
        if survey.is_experts(module):
            vars(module)["_lanewise_stock_experts"] = stock["experts"] or "eager"
        elif eager := internals.eager_attention_of(module):
            vars(module)["_lanewise_stock_attention"] = StockAttention(eager, has_sdpa)


def _serve_layers(model: nn.Module) -> None:
    from . import generation

    hub_layers.register()
    hub_layers.set_aside(model, _with_kernel_functions(model))
    # Outer models come first, so each layer ends with the fallback of the innermost model that holds it.
    for submodel in filter(is_pretrained, model.modules()):
        _give_fallbacks(submodel)
        generation.serve(submodel)
    for module in filter(is_decoder_layer, model.modules()):
        patching.remove(module, _DECODER_LAYER)
        if not patching.has_foreign_forward(module):
            patching.replace(module, _DECODER_LAYER, run_decoder_layer)
    for layer in survey.patchable_layers(model):
        patching.remove(layer.module, layer.kind)
        if not layer.why_not:
            patching.replace(layer.module, layer.kind, layer.forward)
            if layer.kind == "router":
                block = model.get_submodule(layer.name.rpartition(".")[0])
                vars(layer.module)["_lanewise_experts_config"] = _config_if_fed_directly(block, model.config)


def _config_if_fed_directly(block: nn.Module, default: Any) -> Any:
    """The experts' config. None if other code, such as expert parallelism, reads the router's output too."""
    experts = getattr(block, "experts", None)
    if experts is None or patching.has_foreign_forward(experts) or experts._forward_pre_hooks:
        return None
    return getattr(experts, "config", default)


def _switch_back(model: nn.Module) -> None:
    for module in _with_kernel_functions(model):
        patching.remove(module, _SETTER, _DECODER_LAYER, *survey.PATCHED_KINDS)
        patching.forget(module)
    hub_layers.put_back(model, _with_kernel_functions(model))


def _with_kernel_functions(model: nn.Module) -> list[nn.Module]:
    modules = list(model.modules())
    return modules + [
        wrapper for module in modules for wrapper in internals.kernel_functions(module).values()
    ]
