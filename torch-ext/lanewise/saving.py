"""What a transformers model must record for `save_pretrained` once it is packed. Imports no transformers."""

from __future__ import annotations

from typing import Any

from torch import nn

METHOD, FORMAT = "lanewise", 1  # In config.json, so a stored format. docs/transformers.md sets it out.
_PACKED_METHODS = (METHOD, "mxfp4")


def packed_names(model: nn.Module) -> list[str]:
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, module in modules if getattr(type(module), "is_mxfp4", False)]


def keep_module_names(model: nn.Module) -> None:
    """Stops `save_pretrained` from going back to a dense checkpoint's layout, which would split the bytes."""
    vars(model)["_weight_conversions"] = []


def record_packing(model: nn.Module) -> None:
    for config in _configs(model):
        # Without this, transformers takes a layer's uint8 weight for the dtype to run attention in.
        config._is_quantized = True
    for pretrained in _outermost_pretrained(model):
        if _method(pretrained.config) in (None, *_PACKED_METHODS):
            modules = packed_names(pretrained)
            pretrained.config.quantization_config = {
                "quant_method": METHOD,
                "format": FORMAT,
                "modules": modules,
            }
            keep_module_names(pretrained)


def forget_packing(model: nn.Module) -> None:
    for config in _configs(model):
        vars(config).pop("_is_quantized", None)
    for pretrained in _outermost_pretrained(model):
        if _method(pretrained.config) in _PACKED_METHODS:
            del pretrained.config.quantization_config
            for name in ("_weight_conversions", "hf_quantizer", "is_quantized", "quantization_method"):
                vars(pretrained).pop(name, None)


def _method(config: Any) -> str | None:
    recorded = getattr(config, "quantization_config", None)
    return (
        recorded.get("quant_method")
        if isinstance(recorded, dict)
        else getattr(recorded, "quant_method", None)
    )


def _config_of(module: nn.Module) -> Any:
    config = vars(module).get("config")
    return config if hasattr(config, "model_type") else None


def _configs(model: nn.Module) -> list[Any]:
    return [config for config in map(_config_of, model.modules()) if config is not None]


def _outermost_pretrained(module: nn.Module) -> list[Any]:
    """The transformers models that `module` is or wraps, as PEFT's wrappers do."""
    if hasattr(type(module), "base_model_prefix") and _config_of(module) is not None:
        return [module]
    return [found for child in module.children() for found in _outermost_pretrained(child)]
