"""Checks that `from_pretrained` uses each tensor of a packed checkpoint as stored, and raises if not.

On its own, transformers would cast the bytes as numbers, and only warn of a missing or unused tensor.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, Callable

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import modeling_utils

from ...functional.mxfp4 import BLOCK_BYTES, BLOCK_DTYPES, SCALE_DTYPES
from ...modules.packed import as_bytes, packed_names
from ..patching import wrap_function
from .saving import is_our_loader
from .slices import dtype_of, shape_of

_PACKED_KEY = re.compile(r"(_proj_blocks|_proj_scales|\.weight_scales)$")
# Calibration for engines that round the KV cache or the attention to FP8. We round neither.
_HARMLESS_KEY = re.compile(r"\.(k|v|kv|q|prob)_(scale|zero_point)$")
_UNREAD = "the checkpoint has {}, which nothing in the model would read"
_NAMES_SHOWN = 4


def register() -> None:
    """Wraps the function that loads every checkpoint, since a quantizer's hooks never see the tensors."""
    wrap_function(modeling_utils, "convert_and_load_state_dict_in_model", _load_and_account)
    # To choose a model's dtype, transformers reads every tensor's, and raises for one that it does not know.
    for name, dtype in (("F8_E8M0", torch.float8_e8m0fnu), ("F4", torch.float4_e2m1fn_x2)):
        modeling_utils.str_to_torch_dtype.setdefault(name, dtype)


def _load_and_account(
    load: Any, model: Any, state_dict: Any, load_config: Any, disk_offload_index: Any = None, **rest: Any
) -> Any:
    packed, loader = packed_names(model), load_config.hf_quantizer
    # Adapters come this way too, once the model has been given its quantizer.
    is_the_base = is_our_loader(loader) and not hasattr(model, "hf_quantizer")
    if is_the_base:
        expected = {key: (value.shape, value.dtype) for key, value in model.state_dict().items()}
        files = _files_by_key(loader.checkpoint_files)
        if hasattr(loader, "convert_checkpoint"):
            state_dict, load_config = loader.convert_checkpoint(
                model, state_dict, load_config, disk_offload_index or {}
            )
        else:
            state_dict = _in_module_format(state_dict, files, disk_offload_index or {}, loader.stores_mxfp4)
    elif loader is None:
        _refuse_undeclared(state_dict.keys() - model.state_dict().keys())
    info, on_disk = load(model, state_dict, load_config, disk_offload_index=disk_offload_index, **rest)
    if is_the_base:
        _check_keys(model, info, packed)
        _check_tensors(model, info, expected, on_disk or {}, packed, load_config.ignore_mismatched_sizes)
    elif packed or loader is None:
        # An adapter for packed experts, or packed tensors that config.json does not mention.
        _refuse(
            [key for key in info.unexpected_keys if _PACKED_KEY.search(key) or _owner(key) in packed], _UNREAD
        )
    return info, on_disk


def _refuse_undeclared(foreign_keys: set[str]) -> None:
    """transformers would leave these layers random."""
    cause = "but its config.json names no quant_method that is known here"
    if any(key.endswith(".weight_scale_2") for key in foreign_keys):
        raise RuntimeError(
            f"from_pretrained: the checkpoint has ModelOpt's NVFP4 tensors, {cause}; pass "
            'quantization_config={"quant_method": "modelopt"}'
        )
    if any(key.endswith(".weight_packed") for key in foreign_keys):
        raise RuntimeError(f"from_pretrained: the checkpoint has compressed-tensors' weight_packed, {cause}")


def _files_by_key(files: Iterable[str]) -> dict[str, str]:
    """Of two shards that hold the same key, transformers takes the later one, whatever the index says."""
    first_in: dict[str, str] = {}
    for file in (file for file in files if file.endswith(".safetensors")):
        with safe_open(file, "pt") as shard:
            for key in shard.keys():  # noqa: SIM118
                if first_in.setdefault(key, file) != file:
                    one, other = (
                        _read(each, key).flatten().view(torch.uint8) for each in (first_in[key], file)
                    )
                    if not torch.equal(one, other):
                        raise RuntimeError(f"from_pretrained: {first_in[key]} and {file} differ in {key}")
    return first_in


def _read(file: str, key: str) -> Tensor:
    with safe_open(file, "pt") as shard:
        return shard.get_tensor(key)


def _in_module_format(
    state_dict: dict[str, Any],
    files: dict[str, str],
    disk_index: dict[str, Any],
    is_mxfp4: Callable[[str], bool],
) -> dict[str, Any]:
    """Converts blocks and scales to uint8 in the modules' shapes. It reads only those that need it."""

    def read(key: str, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        # From the file, because safetensors cannot read a slice of four-bit values.
        return as_bytes(
            "from_pretrained", key, _read(files[key], key) if key in files else state_dict[key], dtypes
        )

    converted = {}
    for key in state_dict:
        if key.endswith(("_proj_scales", ".weight_scales")):
            is_linear = key.endswith(".weight_scales")
            blocks_key = key.removesuffix("_scales") + ("" if is_linear else "_blocks")
            *rows, blocks_in_a_row = shape_of(state_dict[key]) or (0,)
            shapes = [(*rows, blocks_in_a_row, BLOCK_BYTES), (*rows, blocks_in_a_row * BLOCK_BYTES)]
            if not _is_uint8(state_dict[key]):
                converted[key] = read(key, SCALE_DTYPES)
            if (stored := state_dict.get(blocks_key)) is None:
                continue
            has_other_shape = is_mxfp4(key) and shape_of(stored) == shapes[not is_linear]
            if has_other_shape or not _is_uint8(stored):
                blocks = read(blocks_key, BLOCK_DTYPES)
                must_reshape = is_mxfp4(key) and blocks.shape in shapes
                converted[blocks_key] = blocks.reshape(shapes[is_linear]) if must_reshape else blocks
    # Disk offloading would read the unconverted tensor from the checkpoint. With no entry, it writes a copy.
    for target in [target for target, entry in disk_index.items() if entry["weight_name"] in converted]:
        del disk_index[target]
    return {**state_dict, **converted}


def _is_uint8(stored: Any) -> bool:
    return dtype_of(stored) == torch.uint8


def _check_keys(model: Any, info: Any, packed: list[str]) -> None:
    if info.conversion_errors:
        return  # transformers raises for these, and knows more.
    keys = type(info)(**{**vars(info), "missing_keys": set(info.missing_keys)})
    model._adjust_missing_and_unexpected_keys(keys)  # Drops the keys that the model's class ignores.
    for target, source in model.all_tied_weights_keys.items():  # Either of a tied pair serves for both.
        if target not in info.missing_keys:
            keys.missing_keys.discard(source)
    missing = keys.missing_keys - model.all_tied_weights_keys.keys()

    # A class other than the saved one may lack a head or a tower, and may add a new head.
    saved_as = model.config.architectures or [type(model).__name__ if model.can_generate() else None]
    is_another_class = type(model).__name__ not in saved_as
    prefix = f"{model.base_model_prefix}."

    def part_of(key: str) -> str:
        return key.removeprefix(prefix).partition(".")[0]

    parts = set(map(part_of, model.state_dict()))
    base_parts = set(map(part_of, model.base_model.state_dict())) - {"pooler"}

    def is_needed(key: str) -> bool:
        return _owner(key) in packed or not is_another_class or part_of(key) in base_parts

    def is_harmless(key: str) -> bool:
        if part_of(key) in parts:
            return bool(_HARMLESS_KEY.search(key))
        return is_another_class or part_of(key).endswith("head")

    _refuse(filter(is_needed, missing), "the checkpoint has no {}")
    _refuse([key for key in keys.unexpected_keys if not is_harmless(key)], _UNREAD)


def _check_tensors(
    model: Any, info: Any, expected: dict[str, Any], on_disk: dict[str, Any], packed: list[str], resizes: bool
) -> None:
    """transformers does not check offloaded tensors, and accepts integers for a floating-point weight."""
    found = {key: (value.shape, value.dtype) for key, value in model.state_dict().items()}
    for key, entry in on_disk.items():
        stored = _read(entry["safetensors_file"], entry["weight_name"])
        found[key] = stored.shape, stored.dtype
    found.update({key: (shape, expected[key][1]) for key, shape, _ in info.mismatched_keys})
    for key, (shape, dtype) in found.items():
        own_shape, own_dtype = expected[key]
        if shape != own_shape and (_owner(key) in packed or key in on_disk or not resizes):
            raise RuntimeError(f"from_pretrained: {key} is {list(shape)}, but must be {list(own_shape)}")
        if own_dtype.is_floating_point and not dtype.is_floating_point:
            raise RuntimeError(
                f"from_pretrained: {key} is {dtype}, but config.json does not say that it is packed"
            )


def _owner(key: str) -> str:
    """The module that a key belongs to. Every key under an experts module belongs to that module."""
    above, experts, _ = key.partition(".experts.")
    return f"{above}.experts" if experts else key.rpartition(".")[0]


def _refuse(keys: Iterable[str], message: str) -> None:
    if names := sorted(keys):
        more = f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else ""
        raise RuntimeError("from_pretrained: " + message.format(", ".join(names[:_NAMES_SHOWN]) + more))
