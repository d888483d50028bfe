"""`from_pretrained` for checkpoints that hold our modules' tensors. Importing this imports transformers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.quantizers import HfQuantizer
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...functional.formats import FORMATS
from ...modules import QuantizedExperts
from ...modules.packed import packed_names
from .convert import dequantize_, pack_module, weights_of
from .packable import kept_in_float32, why_unfit
from .parallel import update_parallel_plans
from .saving import FORMAT, drop_requirement, record_packing
from .slices import check_shard
from .ties import record_ties

Formats = dict[str, Sequence[str]]  # For each module that is packed, the format of each of its weights.


class PackedLoader(HfQuantizer):
    """Swaps in packed modules while the model is on "meta"."""

    # As long as exactly these modules are packed, the model saves in the checkpoint's format, not ours.
    published_modules: Formats | None = None

    def formats_to_pack(self, model: Any) -> Formats:
        raise NotImplementedError

    def stores_mxfp4(self, scales_key: str) -> bool:
        return True

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **_: Any
    ) -> None:
        self.checkpoint_files = checkpoint_files or ()
        for path in self.checkpoint_files:
            if path.endswith(".safetensors"):
                check_shard(path)
        chosen, in_float32 = self.formats_to_pack(model), kept_in_float32(model)
        for name, formats in chosen.items():
            dense = model.get_submodule(name)
            if reason := why_unfit(dense) or _why_formats_are_unfit(dense, formats):
                raise RuntimeError(f"from_pretrained: config.json says that {name} is packed, but {reason}")
            if id(dense) in in_float32:
                dense.float()
            packed: Any = pack_module(model, name, formats)
            packed._is_hf_initialized = True
        record_ties(model)
        update_parallel_plans(model)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for name in packed_names(model):
            if isinstance(module := model.get_submodule(name), QuantizedExperts):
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


def _why_formats_are_unfit(dense: Any, formats: Sequence[str]) -> str | None:
    weights = weights_of(dense)
    fit = [weight.shape[-1] % FORMATS[format].block_size == 0 for weight, format in zip(weights, formats)]
    return None if len(formats) == len(weights) and all(fit) else f"{list(formats)} does not fit its weights"


class GptOssLoader(PackedLoader):
    """For `"quant_method": "mxfp4"`, where the experts are packed and nothing else is."""

    def __new__(cls, quantization_config: Any = None, pre_quantized: bool = True, **options: Any) -> Any:
        # transformers' own loader still handles `dequantize=True`, and quantizing a dense checkpoint.
        if not pre_quantized or getattr(quantization_config, "dequantize", False):
            return Mxfp4HfQuantizer(quantization_config, pre_quantized=pre_quantized, **options)
        return super().__new__(cls)

    def formats_to_pack(self, model: Any) -> Formats:
        dense = getattr(self.quantization_config, "modules_to_not_convert", None) or ()
        self.published_modules = {
            name: ["mxfp4", "mxfp4"]
            for name, module in model.named_modules()
            if hasattr(module, "gate_up_proj")
            and hasattr(module, "_apply_gate")
            and not any(
                _covers(pattern, spelling)
                for pattern in ([dense] if isinstance(dense, str) else dense)
                for spelling in (name, f"{model.base_model_prefix}.{name}")
            )
        }
        return self.published_modules


def _covers(pattern: str, name: str) -> bool:
    """Checkpoints name a module, or one above it, by a suffix, a glob or a regular expression."""
    with suppress(re.error):
        if re.match(rf"(?:{pattern.removeprefix('re:')})(?:(?<=\.)|\.|$)", name):
            return True
    return name.endswith(pattern) or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


class Entries(QuantizationConfigMixin):
    """A `quantization_config` as it was given. Its loader checks it."""

    def __init__(self, **entries: Any) -> None:
        vars(self).update(entries)


class SavedModelLoader(PackedLoader):
    """For a packed model that `save_pretrained` wrote."""

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.saved = _saved_modules(*(vars(quantization_config).get(key) for key in ("format", "modules")))

    def formats_to_pack(self, model: Any) -> Formats:
        if any(".experts.0." in name for name in self.saved):
            _unstack_experts(model)
        # A model may be loaded with another head than it was saved with, or as one tower of a composite.
        prefix, renamings = f"{model.base_model_prefix}.", _renamings(get_model_conversion_mapping(model))
        own = {name.removeprefix(prefix): name for name, _ in model.named_modules()}
        chosen: Formats = {}
        for saved, formats in self.saved.items():
            renamed = rename_source_key(f"{saved}.weight", renamings, [])[0].removesuffix(".weight")
            if name := own.get(saved.removeprefix(prefix)) or own.get(renamed.removeprefix(prefix)):
                is_experts = hasattr(model.get_submodule(name), "_apply_gate")
                chosen[name] = formats or ["mxfp4"] * (2 if is_experts else 1)
        return chosen

    def stores_mxfp4(self, scales_key: str) -> bool:
        module, _, key = scales_key.rpartition(".")
        return (self.saved.get(module) or ["mxfp4"])[-1 if key.startswith("down_proj") else 0] == "mxfp4"

    def update_attn_implementation(self, config: Any) -> Any:
        """Drops our marker from `fusion_config`. No other hook gets the config before the model is built."""
        for each in (config, config.get_text_config()):
            drop_requirement(each)
        return config

    update_tp_plan = update_attn_implementation  # transformers 5.17 calls this hook instead.

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any, **__: Any) -> list[Any]:
        """Keeps only renamings. The tensors were saved in the model's layout, and must not be permuted."""
        return _renamings(weight_conversions)


def _saved_modules(version: Any, modules: Any) -> Formats:
    """Format 1 has only names, since all its weights are MXFP4."""
    if type(version) is int and version > FORMAT:
        raise RuntimeError(
            f"from_pretrained: the checkpoint is in Lanewise's format {version}, but this version reads "
            f"only formats up to {FORMAT}; upgrade Lanewise"
        )
    if version not in (1, FORMAT):
        raise RuntimeError(
            f"from_pretrained: quantization_config's format is {version!r}, but must be 1 or 2"
        )
    if version == 1 and _are_names(modules):
        return dict.fromkeys(modules, ())
    if version == 1 or not isinstance(modules, dict) or not all(map(_are_names, modules.values())):
        shape = "a list of names" if version == 1 else "a dict of lists of formats"
        raise RuntimeError(
            f"from_pretrained: quantization_config's modules is {modules!r}, but must be {shape}"
        )
    for name, formats in modules.items():
        if not formats or set(formats) - set(FORMATS):
            raise RuntimeError(
                f"from_pretrained: {name} is in {formats}, which this version of Lanewise does not have"
            )
    return modules


def _are_names(names: Any) -> bool:
    return isinstance(names, list) and all(isinstance(name, str) for name in names)


def _unstack_experts(model: Any) -> None:
    """Llama 4 gets a module for each expert when it loads compressed-tensors, and is then saved so."""
    patches: Any = MODULES_TO_PATCH_FOR_QUANTIZATION
    for name, module in list(model.named_modules()):
        if patch := patches.get(type(module).__name__):
            model.set_submodule(name, patch["module_name"](model.config.get_text_config()))


def _renamings(conversions: list[Any]) -> list[Any]:
    return [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
