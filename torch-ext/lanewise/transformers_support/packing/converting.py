"""`from_pretrained` for checkpoints whose tensors are converted to our modules' as they are read."""

from __future__ import annotations

import copy
import dataclasses
import re
import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any, Callable

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations.accelerate import get_device

from ...functional.quantized import QuantizedWeight
from ...modules.experts import projections_of, transposed_for
from ...modules.packed import packed_names, rounded
from .checkpoints import Entries, Formats, PackedLoader
from .packable import EMBEDDING, dense_modules, kept_in_float32, why_left_dense
from .progress import in_brief
from .request import Request
from .saving import METHOD, record_packing
from .slices import Batch, Deferred
from .sources import check_shape, find_sources
from .stored_weights import Declared, PlainTensor, StoredWeight, stored_weights

# For engines that round activations or the KV cache too. We round neither.
_CALIBRATION = re.compile(
    r"([._](input|output)|\.[qkv])_(scale|scale_2|global_scale|zero_point)$|_proj\.[kv]_bias$"
    r"|_quantizer\._?amax$"
)


class ConvertingLoader(PackedLoader):
    """The model that it gives is saved in our format."""

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **_: Any
    ) -> None:
        # The checkpoint's keys, and transformers' conversions, are those of the dense model.
        self.dense = copy.deepcopy(model)
        for target, source in model.all_tied_weights_keys.items():
            owner, _dot, name = target.rpartition(".")
            setattr(self.dense.get_submodule(owner), name, self.dense.get_parameter_or_buffer(source))
        super()._process_model_before_weight_loading(model, checkpoint_files)

    def pack(self, source: Any, key: str, format: str, device: Any) -> QuantizedWeight:
        return source.packed()

    def sources(self, state_dict: dict[str, Any], transforms: list[Any]) -> dict[str, Any]:
        declared = Declared.by(self.quantization_config.to_dict())
        return find_sources(self.dense, stored_weights(state_dict, declared), transforms)

    def convert_checkpoint(
        self, model: Any, state_dict: dict[str, Any], load_config: Any, disk_index: dict[str, Any]
    ) -> tuple[dict[str, Any], Any]:
        """Gives a state dict with the keys of `model`, and a config that leaves them alone."""
        sources, own = self.sources(state_dict, load_config.weight_mapping or []), model.state_dict()
        _serve_both_of_each_tie(sources, model.all_tied_weights_keys, packed_names(model))
        converted: dict[str, Any] = {}
        for name in packed_names(model):
            module = model.get_submodule(name)
            for format, *keys in zip(module.formats, module.dense_keys, module.block_keys, module.scale_keys):
                key, blocks, scales = (f"{name}.{each}" for each in keys)
                if source := sources.pop(key, None):
                    device = get_device(
                        load_config.device_map or {"": "cpu"}, blocks, valid_torch_device=True
                    )
                    pack = partial(self.pack, source, key, format, device)
                    converted |= self._deferred(key, pack, {blocks: own[blocks], scales: own[scales]})
        in_float32 = kept_in_float32(model)
        for key, source in sources.items():
            if key in own and isinstance(source, StoredWeight):
                is_wide = id(model.get_submodule(key.rpartition(".")[0])) in in_float32
                dtype = torch.float32 if is_wide else own[key].dtype
                converted[key] = Deferred(partial(source.dense, dtype), own[key])
            elif key in own and not isinstance(source, PlainTensor):
                converted[key] = Deferred(source.dense, own[key])
            elif key in own or not _CALIBRATION.search(key):
                converted[key] = getattr(source, "stored", None)
        if expanded := [key for key, source in sources.items() if key in own and source.is_quantized]:
            warnings.warn(
                f"Lanewise: {in_brief(expanded)} cannot stay packed, and will be expanded", stacklevel=2
            )
        # Disk offloading would read the checkpoint's own tensor. With no entry, it writes a copy.
        for key in [key for key in disk_index if isinstance(converted.get(key), Deferred)]:
            del disk_index[key]
        return converted, dataclasses.replace(load_config, weight_mapping=[])

    def _deferred(
        self, key: str, pack: Callable[[], QuantizedWeight], own: dict[str, Tensor]
    ) -> dict[str, Deferred]:
        shape = self.as_rows(key, self.dense.get_parameter(key)).shape

        def make() -> dict[str, Tensor]:
            weight = pack()
            check_shape(key, weight.shape, shape)
            return {name: data.reshape(like.shape) for (name, like), data in zip(own.items(), weight[:2])}

        batch = Batch(make)
        return {name: Deferred(partial(batch.take, name), like) for name, like in own.items()}

    def as_rows(self, key: str, weight: Tensor) -> Tensor:
        return transposed_for(self.dense.get_submodule(key.rpartition(".")[0]), weight)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        del self.dense
        model.quantization_method = METHOD
        record_packing(model)
        if packed_names(model):
            self.quantization_config = Entries(**model.config.quantization_config)
        return super()._process_model_after_weight_loading(model)


class PublishedLoader(ConvertingLoader):
    """For compressed-tensors, ModelOpt and Quark. Each weight that we have a kernel for stays as it is."""

    def formats_to_pack(self, model: Any) -> Formats:
        with ExitStack() as files, torch.device("cpu"):  # The default is "meta" here.
            paths = [path for path in self.checkpoint_files if path.endswith(".safetensors")]
            shards = [files.enter_context(safe_open(path, "pt")) for path in paths]
            slices = {key: shard.get_slice(key) for shard in shards for key in shard.keys()}  # noqa: SIM118
            sources = self.sources(slices, get_model_conversion_mapping(model))
            stored = {key: sources[key].format for key in self.dense.state_dict() if key in sources}
        _serve_both_of_each_tie(stored, model.all_tied_weights_keys, list(dense_modules(model)))
        left, chosen = why_left_dense(self.dense, packs_head=True), {}
        for name, module in dense_modules(model).items():
            keys = ("weight",) if isinstance(module, (nn.Linear, nn.Embedding)) else projections_of(module)
            formats: Any = [stored.get(f"{name}.{key}") for key in keys]
            if all(formats) and left.get(name, EMBEDDING) == EMBEDDING:
                chosen[name] = formats
        return chosen


class PackingLoader(ConvertingLoader):
    """Gives what `quantize_` would, without ever holding the dense model."""

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        asked = {"format": "nvfp4", "head": None, "skip": (), "progress": True, **vars(quantization_config)}
        self.request = Request("from_pretrained", *map(asked.pop, ("format", "head", "skip")))
        self.progress = asked.pop("progress")
        if unknown := sorted(asked.keys() - {"quant_method"}):
            raise RuntimeError(
                f"from_pretrained: quantization_config has {unknown[0]!r}, which is not an option here"
            )

    def formats_to_pack(self, model: Any) -> Formats:
        plan = self.request.plan(self.dense)
        if self.progress:
            self.request.report(self.dense, plan)
        return plan.formats

    def pack(self, source: Any, key: str, format: str, device: Any) -> QuantizedWeight:
        like, values = self.dense.get_parameter(key), source.dense()
        check_shape(key, values.shape, like.shape)
        return rounded(self.as_rows(key, values.to(like.dtype)), format, device)


def _serve_both_of_each_tie(by_key: dict[str, Any], ties: dict[str, str], modules: list[str]) -> None:
    """A checkpoint has only one of two tied weights."""
    for target, source in ties.items():
        for missing, other in ((source, target), (target, source)):
            if other in by_key and missing.removesuffix(".weight") in modules:
                by_key.setdefault(missing, by_key[other])
