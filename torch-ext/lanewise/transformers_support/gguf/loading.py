"""Builds a GGUF file's model without weights, and then reads them into it, module by module."""

from __future__ import annotations

import math
import warnings
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ...functional.dispatch import reports_out_of_memory
from ...functional.quantized import QuantizedWeight
from ...modules.packed import is_packed
from .. import internals, register_transformers
from ..packing.convert import swap_in
from ..packing.progress import with_progress
from ..packing.saving import record_packing
from .architectures import Architecture, architecture_of
from .file import GGUFFile
from .matching import Sources, is_transposed, listed, match_tensors
from .names import stem
from .reading import FLOAT_TYPES, Weight, empty_packed, fill, format_of, rearranged
from .tokenizer import special_ids, stop_tokens

_THREADS = 4
_STACKS = ("gate_up_proj", "down_proj")
_SAMPLING_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


@reports_out_of_memory
@torch.inference_mode(False)  # The reading threads could not write to inference tensors.
def load_model(file: GGUFFile, device: torch.device, dtype: torch.dtype, progress: bool) -> Any:
    architecture = architecture_of(file)
    register_transformers()
    model = _skeleton(file, architecture, device, dtype)
    modules = match_tensors(file, model, architecture.names)
    sizes = {name: sum(part.nbytes for parts in modules[name].values() for part in parts) for name in modules}
    if device.type == "cpu":
        _check_room(file, dtype)
    with _reading_threads(device) as threads:
        loader = _Loader(model, architecture, device, dtype, threads)
        for name in with_progress("load_gguf", sizes) if progress else sizes:
            loader.load(name, modules[name])
    if model.config.tie_word_embeddings:
        _tie_head(model)
    record_packing(model)
    register_transformers(model=model)
    if loader.expanded:
        warnings.warn(loader.report(), stacklevel=5)
    return model


def _check_room(file: GGUFFile, dtype: torch.dtype) -> None:
    """Linux refuses one request that cannot fit. It grants many small ones, and then kills the process."""
    least = sum(min(each.nbytes, math.prod(each.shape) * dtype.itemsize) for each in file.tensors.values())
    try:
        torch.empty(least, dtype=torch.uint8, device="cpu")
    except RuntimeError as error:
        raise file.error(f"CPU out of memory: its weights need at least {least / 1e9:.2f} GB") from error


def _reading_threads(device: torch.device) -> Executor:
    """On a GPU they share the caller's stream, so that their copies are in order with its work."""
    start = (
        partial(torch.cuda.set_stream, torch.cuda.current_stream(device)) if device.type == "cuda" else None
    )
    return ThreadPoolExecutor(_THREADS, initializer=start)


def _skeleton(file: GGUFFile, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> Any:
    """Its weights are on "meta". The buffers that no file holds, such as RoPE's frequencies, are real."""
    ids = special_ids(file)
    tokens: dict[str, Any] = {"bos_token_id": ids.get("bos"), "eos_token_id": stop_tokens(file) or None}
    try:
        config = transformers.AutoConfig.for_model(**architecture.settings(file), **tokens, pad_token_id=None)
        config.name_or_path = str(file.path)
        with torch.device("meta"):
            model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    except (ImportError, MemoryError, RuntimeError):
        raise
    except Exception as error:  # transformers checks a config with errors of several classes.
        raise file.error(f"its metadata describes no model that transformers can build ({error})") from error
    if (count := len(file.value("tokenizer.ggml.tokens", ()))) > config.vocab_size:
        raise file.error(f"it has {count} tokens, but embeddings for {config.vocab_size}")
    model.config.architectures = [type(model).__name__]
    model.generation_config.update(pad_token_id=ids.get("pad"), **_generation_settings(file))
    internals.compute_buffers(model, device)
    return model.eval()


def _generation_settings(file: GGUFFile) -> dict[str, Any]:
    """What the converter copied from the original's generation_config.json."""
    given = {name: file.value(f"general.sampling.{key}", None) for name, key in _SAMPLING_KEYS.items()}
    sampling = {name: max(value, 0) for name, value in given.items() if value is not None}  # top_k -1 is off.
    settings = {"do_sample": True, **sampling} if sampling and sampling.get("temperature") != 0 else {}
    if (penalty := file.value("general.sampling.penalty_repeat", 1)) != 1:
        settings["repetition_penalty"] = penalty
    return settings | {"suppress_tokens": file.value("tokenizer.ggml.suppress_tokens", None)}


def _tie_head(model: Any) -> None:
    embedding = model.get_input_embeddings()
    if is_packed(embedding):
        swap_in(model, "lm_head", embedding.packed())
    else:
        model.lm_head.weight = embedding.weight


class _Loader:
    def __init__(
        self,
        model: Any,
        architecture: Architecture,
        device: torch.device,
        dtype: torch.dtype,
        threads: Executor,
    ) -> None:
        self.model, self.architecture, self.threads = model, architecture, threads
        self.device, self.dtype = device, dtype
        # The quantized tensors that grew, by what they became, and by how many bytes in all.
        self.expanded: dict[str, list[str]] = {}
        self.growth = 0

    def load(self, name: str, sources: dict[str, Sources]) -> None:
        module = self.model.get_submodule(name)
        formats = self._formats(module, sources)
        weights = {key: self._read(module, key, parts, formats.get(key)) for key, parts in sources.items()}
        if packed := [each for each in map(weights.get, formats) if isinstance(each, QuantizedWeight)]:
            module = swap_in(self.model, name, *packed)
        dense = {key: each for key, each in weights.items() if isinstance(each, Tensor)}
        module.load_state_dict(dense, strict=False, assign=True)

    def report(self) -> str:
        changes = "; ".join(f"{listed(names)} {change}" for change, names in self.expanded.items())
        cost = f"{self.growth / 1e6:.1f} MB"
        return f"load_gguf expanded what no kernel runs as stored, which adds {cost}: {changes}"

    def _formats(self, module: nn.Module, sources: dict[str, Sources]) -> dict[str, str]:
        """The format of each of the module's matrices, or nothing if it is to be dense."""
        if isinstance(module, (nn.Linear, nn.Embedding)):
            (stored,) = sources["weight"]
            format, is_router = format_of(stored), stem(stored.name).startswith("ffn_gate_inp")
            return {"weight": format} if format and not is_router else {}
        if not set(_STACKS) <= set(sources):
            return {}
        kept = {key: _common_format(sources[key]) for key in _STACKS}
        has_floats = any(part.type in FLOAT_TYPES for key in _STACKS for part in sources[key])
        # Q8_0 is half the size of a 16-bit float, and adds next to nothing to a coarser type's error.
        if has_floats or (self.dtype == torch.float32 and not all(kept.values())):
            return {}
        return {key: format or "q8_0" for key, format in kept.items()}

    def _read(self, module: nn.Module, key: str, parts: Sources, format: str | None) -> Weight:
        like, shape = getattr(module, key), parts[0].shape
        weight: Weight
        target: Weight
        if format:
            shape = (shape[0], shape[1] * len(parts), *shape[2:])
            weight = target = empty_packed(shape, format, self.device)
        else:
            # Restoring a vector may do arithmetic on it.
            dtype = torch.float32 if like.dim() == 1 else like.dtype
            weight = torch.empty(like.shape, dtype=dtype, device=self.device)
            target = weight.mT if is_transposed(module, like) else weight
        if key.startswith("gate_up_proj"):
            for half, part in zip(self._halves(target, len(parts)), parts):
                fill(half, part, self.threads)
        else:
            fill(target, parts[0], self.threads)
        # Each layer has a norm, and no norm is stored as zeros.
        if "norm" in parts[0].name and isinstance(weight, Tensor) and not (weight.is_meta or weight.any()):
            raise parts[0].error("is all zeros, as in a download that reserved its space and did not finish")
        weight = self.architecture.restore(self.model.config, parts[0].name, weight)
        if isinstance(weight, Tensor):
            weight, format = weight.to(like.dtype), None
        for part in parts:
            if part.type not in FLOAT_TYPES and (not format or format != format_of(part)):
                became = format.upper() if format else str(like.dtype).removeprefix("torch.")
                self.expanded.setdefault(f"from {part.type.name} to {became}", []).append(part.name)
                self.growth += weight.nbytes // len(parts) - part.nbytes
        return weight

    def _halves(self, gate_up: Weight, count: int) -> list[Weight]:
        """Views of the experts' gate rows and up rows, as [E, 2, I, ...] or as two of [E, 1, I, ...]."""

        def half(index: int, rows: Tensor) -> Tensor:
            if self.architecture.interleaves:
                return rows.unflatten(1, (-1, 2)).transpose(1, 2).chunk(count, 1)[index]
            return rows.unflatten(1, (2, -1)).chunk(count, 1)[index]

        return [rearranged(gate_up, partial(half, index)) for index in range(count)]


def _common_format(parts: Sources) -> str | None:
    formats = set(map(format_of, parts))
    return formats.pop() if len(formats) == 1 else None
