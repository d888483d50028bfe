"""Which loader `from_pretrained` gets for each `quant_method`. Importing this imports transformers."""

from __future__ import annotations

from typing import Any

from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer
from transformers.quantizers.quantizer_quark import QuarkHfQuantizer
from transformers.utils.quantization_config import QuarkConfig

from .checkpoints import Entries, GptOssLoader, SavedModelLoader
from .converting import PackingLoader, PublishedLoader
from .deepseek_v4 import fp8_loader
from .saving import METHOD

_UNREAD_LAYOUTS = ("marlin", "sparse", "lut")
_ONLINE_ROTATIONS = ("online_r1_rotation", "r3", "r4")


def register() -> None:
    loaders: dict[str, Any] = {
        METHOD: _own_loader,
        "mxfp4": GptOssLoader,
        "fp8": fp8_loader,
        "compressed-tensors": _compressed_tensors_loader,
        "modelopt": PublishedLoader,
        "quark": _quark_loader,
    }
    configs: dict[str, Any] = {METHOD: Entries, "modelopt": Entries, "quark": _QuarkEntries}
    AUTO_QUANTIZER_MAPPING.update(loaders)
    AUTO_QUANTIZATION_CONFIG_MAPPING.update(configs)


def _own_loader(config: Any, pre_quantized: bool = True, **options: Any) -> Any:
    return (SavedModelLoader if pre_quantized else PackingLoader)(
        config, pre_quantized=pre_quantized, **options
    )


def _compressed_tensors_loader(config: Any, **options: Any) -> Any:
    """transformers' own loader still handles `dequantize=True`, and checkpoints with nothing in four bits."""
    is_ours = not getattr(config, "dequantize", False) and _has_four_bit_groups(config.to_dict())
    return (PublishedLoader if is_ours else CompressedTensorsHfQuantizer)(config, **options)


def _has_four_bit_groups(config: dict[str, Any]) -> bool:
    groups = [group for group in (config.get("config_groups") or {}).values() if group.get("weights")]
    layouts = " ".join(str(each.get("format")).lower() for each in (config, *groups))
    return (
        config.get("quantization_status") == "compressed"
        and {group["weights"]["num_bits"] for group in groups} in ({4}, {4, 8})
        and not any(layout in layouts for layout in _UNREAD_LAYOUTS)
    )


class _QuarkEntries(Entries):
    """transformers' own class needs the quark package. It still handles what has no MXFP4."""

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if _is_quarks_mxfp4(config_dict):
            return super().from_dict(config_dict, *args, **kwargs)
        return QuarkConfig.from_dict(config_dict, *args, **kwargs)


def _is_quarks_mxfp4(config: dict[str, Any]) -> bool:
    overrides = (config.get(table) or {} for table in ("layer_quant_config", "layer_type_quant_config"))
    layers = [
        config.get("global_quant_config") or {},
        *(each for table in overrides for each in table.values()),
    ]
    weights = [layer["weight"] for layer in layers if layer.get("weight")]
    kinds = {
        (each["dtype"], each.get("scale_format")) if isinstance(each, dict) else (None,) for each in weights
    }
    steps = config.get("algo_config") or []
    steps = [steps] if isinstance(steps, dict) else steps
    return (
        (config.get("export") or {}).get("weight_format") == "real_quantized"
        and {kind for kind in kinds if kind[0] != "fp8_e4m3"} == {("fp4", "e8m0")}
        and not any(step.get(name) for step in steps for name in _ONLINE_ROTATIONS)
    )


def _quark_loader(config: Any, **options: Any) -> Any:
    return (QuarkHfQuantizer if isinstance(config, QuarkConfig) else PublishedLoader)(config, **options)
