"""What a user asks to have packed, by `quantize_` or while loading, and what that comes to for a model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import nn

from ...functional.quantized import check_quantizer
from .packable import dense_modules, heads_and_their_ties, is_skipped_by, why_left_dense
from .progress import report_left_dense, say


class Plan(NamedTuple):
    formats: dict[str, Sequence[str]]  # For each module to pack, the format of each of its weights.
    tied_to: dict[str, str]  # For those that share the weight of an earlier one, its name.
    left: dict[str, str]  # Why each other module stays dense.
    sizes: dict[str, int]  # The dense bytes of both kinds.


class Request:
    def __init__(self, caller: str, format: str, head: str | None, skip: Iterable[str]) -> None:
        check_quantizer(caller, "format", format)
        if head is not None:
            check_quantizer(caller, "head", head)
        self.caller, self.format, self.head = caller, format, head
        self.globs = [skip] if isinstance(skip, str) else list(skip)

    def plan(self, model: nn.Module) -> Plan:
        left, modules = why_left_dense(model, self.globs, self.head is not None), dense_modules(model)
        firsts = {name: names[0] for names in heads_and_their_ties(model) for name in names}
        formats: dict[str, Sequence[str]] = {}
        for name in (name for name in modules if name not in left):
            format = self.head if self.head and name in firsts else self.format
            formats[name] = [format] * (1 if isinstance(modules[name], (nn.Linear, nn.Embedding)) else 2)
        tied_to = {name: first for name, first in firsts.items() if name != first}
        return Plan(formats, tied_to, left, {name: _bytes_of(module) for name, module in modules.items()})

    def report(self, model: nn.Module, plan: Plan) -> None:
        report_left_dense(self.caller, plan.left, plan.sizes)
        for glob in self.globs:
            if not any(is_skipped_by(glob, model, name) for name, _ in model.named_modules()):
                say(f"{self.caller}: skip's {glob!r} matches no module")


def _bytes_of(module: nn.Module) -> int:
    return sum(weight.numel() * weight.element_size() for weight in module.parameters(recurse=False))
