"""`from_pretrained` for MXFP4 checkpoints, which stay packed. Importing this imports transformers."""

from __future__ import annotations

import re
from typing import Any

from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..convert import dequantize_, pack_module
from ..modules import MXFP4Experts
from ..saving import FORMAT, METHOD, keep_module_names, packed_names


def register() -> None:
    AUTO_QUANTIZER_MAPPING["mxfp4"] = GptOssLoader
    AUTO_QUANTIZER_MAPPING[METHOD] = SavedModelLoader
    AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = SavedModelConfig


class _PackedLoader(HfQuantizer):
    """Swaps in packed modules while the model is on "meta". Their keys are the checkpoint's."""

    def names_to_pack(self, model: Any) -> list[str]:
        raise NotImplementedError

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        for name in self.names_to_pack(model):
            pack_module(model, name)._is_hf_initialized = True  # type: ignore[assignment]

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        keep_module_names(model)
        for name in packed_names(model):
            module = model.get_submodule(name)
            for key, parameter in module.named_parameters():
                # transformers would warn and leave it unset. Weights that are offloaded stay on "meta".
                if not (parameter.is_meta or getattr(parameter, "_is_hf_initialized", False)):
                    raise RuntimeError(f"from_pretrained: the MXFP4 checkpoint has no {name}.{key}")
            if isinstance(module, MXFP4Experts):
                module.requires_grad_(False)
        return model

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        dequantize_(model, dtype=dtype)
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


class GptOssLoader(_PackedLoader):
    """For `"quant_method": "mxfp4"`, where the experts are packed and nothing else is."""

    def __new__(cls, quantization_config: Any = None, pre_quantized: bool = True, **options: Any) -> Any:
        # Expanding on request, and quantizing while loading, remain transformers' own.
        if not pre_quantized or getattr(quantization_config, "dequantize", False):
            return Mxfp4HfQuantizer(quantization_config, pre_quantized=pre_quantized, **options)
        return super().__new__(cls)

    def names_to_pack(self, model: Any) -> list[str]:
        dense = getattr(self.quantization_config, "modules_to_not_convert", None) or ()
        return [
            name
            for name, module in model.named_modules()
            if hasattr(module, "gate_up_proj")
            and hasattr(module, "_apply_gate")
            and not any(re.match(rf"{pattern}(\.|$)", name) or name.endswith(pattern) for pattern in dense)
        ]


class SavedModelConfig(QuantizationConfigMixin):
    """The `quantization_config` that `quantize_` records."""

    def __init__(self, modules: list[str], format: int, **_: Any) -> None:
        if format != FORMAT:
            raise RuntimeError(
                f"from_pretrained: the checkpoint is in Lanewise's format {format}, but this version reads "
                f"only format {FORMAT}; upgrade Lanewise"
            )
        self.quant_method, self.format, self.modules = METHOD, format, modules  # type: ignore[assignment]


class SavedModelLoader(_PackedLoader):
    """For a model that was saved after `quantize_`."""

    def names_to_pack(self, model: Any) -> list[str]:
        # A model may be loaded with a head that it was not saved with, or without the one that it was.
        prefix = f"{model.base_model_prefix}."
        saved = {name.removeprefix(prefix) for name in self.quantization_config.modules}  # type: ignore[attr-defined]
        return [name for name, _ in model.named_modules() if name.removeprefix(prefix) in saved]
