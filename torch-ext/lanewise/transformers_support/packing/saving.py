"""What a transformers model must record for `save_pretrained` once it is packed. Imports no transformers."""

from __future__ import annotations

from typing import Any

from torch import nn

from ...modules.packed import packed_names
from ..pretrained import config_of, outermost_pretrained
from .ties import formats_in, record_ties

# These three go into config.json, so they are a stored format. docs/storage.md sets it out.
METHOD, FORMAT = "lanewise", 2
# transformers only warns of an unknown quantization method, and then loads random experts. But it always
# raises for an unknown fusion, and prints its name. So this message is saved as the name of a fusion.
_REQUIREMENT = "Lanewise packed this model: call lanewise.register_transformers() before loading it"


def record_packing(model: nn.Module) -> None:
    """Makes the config of each transformers model in `model` say what is packed now."""
    for pretrained in outermost_pretrained(model):
        record_ties(pretrained)
        if other_method(pretrained):  # Keep that method's entry. `prepare_to_save` refuses the mix.
            continue
        modules = formats_in(pretrained)
        if not modules:
            forget_quantizer(pretrained)
            continue
        for config in _configs(pretrained):
            _forget_method(config)
            config._is_quantized = True
        # Saving would reverse these conversions, which would split the packed bytes as if they were dense.
        pretrained._weight_conversions = []
        loader: Any = vars(pretrained).get("hf_quantizer")
        if modules == getattr(loader, "published_modules", None):
            pretrained.config.quantization_config = loader.quantization_config
            continue
        pretrained.config.quantization_config = {"quant_method": METHOD, "format": FORMAT, "modules": modules}
        # A composite model's text config is loaded alone by AutoModelForCausalLM.
        for config in (pretrained.config, pretrained.config.get_text_config()):
            config.fusion_config = {**(vars(config).get("fusion_config") or {}), _REQUIREMENT: False}


def prepare_to_save(pretrained: Any) -> None:
    """Brings the config up to date: a part may have been packed alone, or another model may share it."""
    if packed_names(pretrained):
        if method := other_method(pretrained):
            raise RuntimeError(
                f"save_pretrained: a folder cannot hold both {method} and Lanewise's packed modules"
            )
        record_packing(pretrained)
    elif is_our_loader(vars(pretrained).get("hf_quantizer")) or any(map(_says_packed, _configs(pretrained))):
        record_packing(pretrained)


def forget_quantizer(pretrained: Any) -> None:
    if any(_method(config) or vars(config).get("_is_quantized") for config in _configs(pretrained)):
        vars(pretrained).pop("_weight_conversions", None)
    for config in _configs(pretrained):
        _forget_method(config)
    for name in ("hf_quantizer", "is_quantized", "quantization_method"):
        vars(pretrained).pop(name, None)


def drop_requirement(config: Any) -> None:
    fusions = vars(config).pop("fusion_config", None) or {}
    if others := {key: value for key, value in fusions.items() if key != _REQUIREMENT}:
        config.fusion_config = others


def other_method(pretrained: Any) -> str | None:
    """The method of the quantizer that loaded the model, unless that is ours."""
    if quantizer := vars(pretrained).get("hf_quantizer"):
        return None if is_our_loader(quantizer) else _method(quantizer)
    method = _method(pretrained.config)  # A model's body has its config, but not its quantizer.
    return (
        method if vars(pretrained.config).get("_is_quantized") and method not in (METHOD, "mxfp4") else None
    )


def _says_packed(config: Any) -> bool:
    return _method(config) == METHOD or _REQUIREMENT in (vars(config).get("fusion_config") or ())


def is_our_loader(quantizer: Any) -> bool:
    return hasattr(quantizer, "published_modules")


def _forget_method(config: Any) -> None:
    for name in ("quantization_config", "_is_quantized"):
        vars(config).pop(name, None)
    drop_requirement(config)


def _method(holder: Any) -> str | None:
    recorded = vars(holder).get("quantization_config")
    method = (
        recorded.get("quant_method")
        if isinstance(recorded, dict)
        else getattr(recorded, "quant_method", None)
    )
    return getattr(method, "value", method)


def _configs(pretrained: Any) -> list[Any]:
    configs = [*map(config_of, pretrained.modules()), pretrained.config.get_text_config()]
    return list({id(config): config for config in configs if config is not None}.values())
