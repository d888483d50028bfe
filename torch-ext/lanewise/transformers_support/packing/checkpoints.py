"""`from_pretrained` for MXFP4 checkpoints, which stay packed. Importing this imports transformers."""

from __future__ import annotations

import re
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...modules import MXFP4Experts
from ...modules.packed import packed_names
from .convert import dequantize_, pack_module
from .packable import kept_in_float32, why_unfit
from .saving import FORMAT, METHOD, drop_requirement, record_packing


def register() -> None:
    AUTO_QUANTIZER_MAPPING["mxfp4"] = GptOssLoader
    AUTO_QUANTIZER_MAPPING[METHOD] = SavedModelLoader
    AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = SavedModelConfig


class _PackedLoader(HfQuantizer):
    """Swaps in packed modules while the model is on "meta". Their keys are the checkpoint's."""

    # As long as exactly these modules are packed, the model saves in the checkpoint's format, not ours.
    published_modules: list[str] | None = None

    def names_to_pack(self, model: Any) -> list[str]:
        raise NotImplementedError

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **_: Any
    ) -> None:
        self.checkpoint_files = checkpoint_files or ()
        names = self.names_to_pack(model)
        for name in names:
            if reason := why_unfit(model.get_submodule(name)):
                raise RuntimeError(f"from_pretrained: config.json says that {name} is packed, but {reason}")
        in_float32 = kept_in_float32(model)
        for name in names:
            if id(model.get_submodule(name)) in in_float32:
                model.get_submodule(name).float()
            packed: Any = pack_module(model, name)
            packed._is_hf_initialized = True
            if isinstance(packed, MXFP4Experts):
                _update_parallel_plans(model, name)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for name in packed_names(model):
            if isinstance(module := model.get_submodule(name), MXFP4Experts):
                module.requires_grad_(False)
        if packed_names(model):
            record_packing(model)
            model.config.quantization_config = self.quantization_config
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


def _update_parallel_plans(model: Any, experts: str) -> None:
    """Shards blocks and scales by expert if the plan shards the weight so. Otherwise replicates them."""
    pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", experts)
    for plan in (model._tp_plan or {}, model._ep_plan or {}):
        for weight in (f"{pattern}.{key}" for key in MXFP4Experts.dense_keys[:2]):
            if plan.get(weight) == "grouped_gemm":
                plan[f"{weight}_blocks"] = plan[f"{weight}_scales"] = plan[weight]
            elif weight in plan:
                for key in [key for key in plan if f"{key}.".startswith(f"{pattern}.")]:
                    del plan[key]


class GptOssLoader(_PackedLoader):
    """For `"quant_method": "mxfp4"`, where the experts are packed and nothing else is."""

    def __new__(cls, quantization_config: Any = None, pre_quantized: bool = True, **options: Any) -> Any:
        # transformers' own loader still handles `dequantize=True`, and quantizing a dense checkpoint.
        if not pre_quantized or getattr(quantization_config, "dequantize", False):
            return Mxfp4HfQuantizer(quantization_config, pre_quantized=pre_quantized, **options)
        return super().__new__(cls)

    def names_to_pack(self, model: Any) -> list[str]:
        dense = getattr(self.quantization_config, "modules_to_not_convert", None) or ()
        self.published_modules = [
            name
            for name, module in model.named_modules()
            if hasattr(module, "gate_up_proj")
            and hasattr(module, "_apply_gate")
            and not any(
                _covers(pattern, spelling)
                for pattern in ([dense] if isinstance(dense, str) else dense)
                for spelling in (name, f"{model.base_model_prefix}.{name}")
            )
        ]
        return self.published_modules


def _covers(pattern: str, name: str) -> bool:
    """Checkpoints name a module, or one above it, by a suffix, a glob or a regular expression."""
    with suppress(re.error):
        if re.match(rf"(?:{pattern.removeprefix('re:')})(?:(?<=\.)|\.|$)", name):
            return True
    return name.endswith(pattern) or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


class SavedModelConfig(QuantizationConfigMixin):
    """The `quantization_config` that `quantize_` records."""

    def __init__(self, modules: Any = None, format: Any = None, **_: Any) -> None:
        if type(format) is int and format > FORMAT:
            raise RuntimeError(
                f"from_pretrained: the checkpoint is in Lanewise's format {format}, but this version reads "
                f"only format {FORMAT}; upgrade Lanewise"
            )
        if format != FORMAT:
            raise RuntimeError(
                f"from_pretrained: quantization_config's format is {format!r}, but must be {FORMAT}"
            )
        if not isinstance(modules, list) or not all(isinstance(name, str) for name in modules):
            raise RuntimeError(
                f"from_pretrained: quantization_config's modules is {modules!r}, but must be a list of names"
            )
        self.quant_method, self.format, self.modules = METHOD, format, modules  # type: ignore[assignment]


class SavedModelLoader(_PackedLoader):
    """For a model that was saved after `quantize_`."""

    def names_to_pack(self, model: Any) -> list[str]:
        # A model may be loaded with another head than it was saved with, or as one tower of a composite.
        prefix, renamings = f"{model.base_model_prefix}.", _renamings(get_model_conversion_mapping(model))
        own = {name.removeprefix(prefix): name for name, _ in model.named_modules()}
        chosen = set()
        for saved in self.quantization_config.modules:  # type: ignore[attr-defined]
            renamed = rename_source_key(f"{saved}.weight", renamings, [])[0].removesuffix(".weight")
            chosen.add(own.get(saved.removeprefix(prefix)) or own.get(renamed.removeprefix(prefix)))
        return [name for name in own.values() if name in chosen]

    def update_attn_implementation(self, config: Any) -> Any:
        """Drops our marker from `fusion_config`. No other hook gets the config before the model is built."""
        for each in (config, config.get_text_config()):
            drop_requirement(each)
        return config

    update_tp_plan = update_attn_implementation  # transformers 5.17 calls this hook instead.

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any, **__: Any) -> list[Any]:
        """Keeps only renamings. The tensors were saved in the model's layout, and must not be permuted."""
        return _renamings(weight_conversions)


def _renamings(conversions: list[Any]) -> list[Any]:
    return [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
