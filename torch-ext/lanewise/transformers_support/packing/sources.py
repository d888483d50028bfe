"""Finds where each of a dense model's tensors comes from in a checkpoint.

A source has a `format`, or None if it cannot be `packed()`, and its `dense()` is in the model's layout.
"""

from __future__ import annotations

import copy
import re
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading

from ...functional.quantized import QuantizedWeight
from ...modules.experts import projections_of
from ...modules.packed import zero_weight
from .slices import Batch

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|gate_up|down)_proj\.(weight|bias)")


class Stack:
    """A projection of all the experts, from a tensor for each expert, or one each for its gate and up."""

    def __init__(self, key: str, like: Tensor, parts: int, is_interleaved: bool, is_transposed: bool) -> None:
        self.key, self.parts, self.is_interleaved, self.is_transposed = (
            key,
            parts,
            is_interleaved,
            is_transposed,
        )
        self.shape, self.dtype = (like.mT if is_transposed else like).shape, like.dtype
        self.pieces: dict[tuple[int, int], tuple[str, Any]] = {}  # By expert and part, each with its key.

    @property
    def is_quantized(self) -> bool:
        return any(piece.is_quantized for _, piece in self.pieces.values())

    @cached_property
    def format(self) -> str | None:
        formats = {piece.format for _, piece in self.pieces.values()}
        return formats.pop() if len(formats) == 1 else None

    def packed(self) -> QuantizedWeight:
        stack = zero_weight(self.shape, str(self.format), "cpu")
        for place, key, piece in self._places():
            weight = piece.packed()
            self._check_shape(key, weight.shape)
            stack.codes[place], stack.scales[place] = weight.codes, weight.scales
        return stack

    def dense(self) -> Tensor:
        stack = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for place, key, piece in self._places():
            values = piece.dense()
            self._check_shape(key, values.shape)
            stack[place] = values
        return stack.mT.contiguous() if self.is_transposed else stack

    def _places(self) -> list[tuple[tuple[int, slice], str, Any]]:
        wanted = {(expert, part) for expert in range(self.shape[0]) for part in range(self.parts)}
        if odd := wanted ^ self.pieces.keys():
            what = "lacks" if min(odd) in wanted else "has a tensor too many for"
            raise RuntimeError(f"from_pretrained: the checkpoint {what} expert {min(odd)[0]} of {self.key}")
        n = self.shape[1] // self.parts
        rows = [
            slice(part, None, self.parts) if self.is_interleaved else slice(part * n, (part + 1) * n)
            for part in range(self.parts)
        ]
        return [((expert, rows[part]), *piece) for (expert, part), piece in self.pieces.items()]

    def _check_shape(self, key: str, shape: Any) -> None:
        check_shape(key, shape, (self.shape[1] // self.parts, *self.shape[2:]))


class Conversion:
    """One of transformers' conversions, such as a split or a permutation. It works on dense tensors."""

    def __init__(self, converter: Any, first_target: str, model: Any) -> None:
        self.converter, self.first_target, self.model = converter, first_target, model
        self.inputs: list[tuple[str, str, Any]] = []
        self.batch = Batch(self._run)

    def _run(self) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern, source in self.inputs:
            converter.add_tensor(self.first_target, key, pattern, source.dense)
        outputs = converter.convert(self.first_target, model=self.model, config=self.model.config)
        return {key: each[0] if isinstance(each, list) else each for key, each in outputs.items()}


class Converted:
    format = None

    def __init__(self, conversion: Conversion, key: str) -> None:
        self.conversion, self.key = conversion, key

    @property
    def is_quantized(self) -> bool:
        return any(source.is_quantized for _, _, source in self.conversion.inputs)

    def dense(self) -> Tensor:
        return self.conversion.batch.take(self.key)


def check_shape(key: str, shape: Any, own: Any) -> None:
    if list(shape) != list(own):
        raise RuntimeError(f"from_pretrained: {key} is {list(shape)}, but must be {list(own)}")


def find_sources(model: Any, stored: dict[str, Any], transforms: list[Any]) -> dict[str, Any]:
    """By the keys of `model`. What it has no use for stays as it is stored, under a key that it lacks."""
    own, prefix = model.state_dict(), model.base_model_prefix
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    sources: dict[str, Any] = {}
    for key in sorted(stored, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(key, renamings, converters, prefix, own)
        if target not in own and key in own:
            target, pattern = key, None
        if target not in own:
            if not _add_by_name(sources, model, own, target, key, stored[key]):
                sources[target] = stored[key]
        elif target in sources and (pattern is None or not isinstance(sources[target], (Stack, Converted))):
            raise RuntimeError(f"from_pretrained: the checkpoint has {target} in two forms; one is {key}")
        elif pattern is None:
            sources[target] = stored[key]
        elif _stacks_experts(converter := by_pattern[pattern], _owner(model, target)):
            patterns = converter.source_patterns
            stack = sources.setdefault(target, Stack(target, own[target], len(patterns), False, False))
            stack.pieces[int(re.findall(r"\.(\d+)\.", key)[-1]), patterns.index(pattern)] = key, stored[key]
        else:
            if target not in sources:
                conversion = Conversion(converter, target, model)
                for each in converter.target_patterns:
                    output = target.replace(converter.target_patterns[0], each)
                    sources[output] = Converted(conversion, output)
            sources[target].conversion.inputs.append((key, pattern, stored[key]))
    return sources


def _owner(model: Any, key: str) -> Any:
    return model.get_submodule(key.rpartition(".")[0])


def _stacks_experts(converter: Any, module: Any) -> bool:
    steps = [(type(each), getattr(each, "dim", None)) for each in converter.operations]
    stacking = [(loading.MergeModulelist, 0), (loading.Concatenate, 1)]
    is_plain = hasattr(module, "_apply_gate") and not getattr(module, "is_transposed", False)
    return is_plain and steps == stacking[: len(converter.source_patterns)]


def _add_by_name(sources: dict[str, Any], model: Any, own: dict[str, Tensor], name: str, *piece: Any) -> bool:
    """Quantizers give each expert its own linear layers, even where transformers knows only stacks."""
    if not (match := _ONE_EXPERT.fullmatch(name)):
        return False
    path, expert, projection, kind = match.groups()
    down = loading.rename_source_key(f"{path}.down_proj", [], [], model.base_model_prefix, own)[0]
    if down not in own:
        return False
    experts = _owner(model, down)
    whole = projections_of(experts)[projection == "down"]
    parts = [projection] if whole == f"{projection}_proj" else ["gate", "up"]
    target = down.removesuffix("down_proj") + whole + ("_bias" if kind == "bias" else "")
    if target not in own or (len(parts) == 2 and whole != "gate_up_proj"):
        return False
    is_transposed = kind == "weight" and getattr(experts, "is_transposed", False)
    layout = len(parts), not getattr(experts, "is_concatenated", True), is_transposed
    stack = sources.setdefault(target, Stack(target, own[target], *layout))
    if not isinstance(stack, Stack) or stack.parts != len(parts):
        return False
    stack.pieces[int(expert), parts.index(projection)] = piece[0], piece[1]
    return True
