"""The lines of the table: what each one runs, and what it found. Imports no torch."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

BATCHES = {"decode b1": 1, "decode b8": 8, "prefill b1": 1}
# gpt-oss's sinks rule out SDPA, and FlexAttention is always compiled. Each list starts with the likely best.
STOCK_ATTENTIONS = {"gpt-oss-20b": ("eager", "flex_attention"), "qwen3-30b-a3b": ("cuDNN", "sdpa", "eager")}


@dataclass(frozen=True)
class Line:
    phase: str
    weights: str
    attention: str = "lanewise"
    experts: str = "lanewise"
    layers: bool = False  # Our router, norms and rotary embedding too.
    compiled: bool = False

    @property
    def is_ours(self) -> bool:
        return self.attention == "lanewise"

    @property
    def setting(self) -> str:
        ours = "Lanewise" if self.layers else "Lanewise, attention and experts"
        name = ours if self.is_ours else f"stock, {self.attention}, {self.experts}"
        return f"{name}, compiled" if self.compiled else name

    def __str__(self) -> str:
        return f"{self.phase:<11}{self.weights:<7}{self.setting}"


@dataclass
class Entry:
    line: Line
    milliseconds: float = math.inf
    ungraphed_milliseconds: float = math.nan
    gigabytes: float = math.nan
    peak_gigabytes: float = math.nan
    logits: Any = None
    note: str = "its worker died or hung"
    profile: tuple[str, ...] = ()
    shares: dict[str, float] = field(default_factory=dict)  # Of the kernels' time, by kind.


def lines_for(model: str, phases: list[str], compiled: bool) -> list[Line]:
    """The packed ones come first, so that the weights are expanded only once."""
    lines = [
        Line(phase, weights, layers=layers, compiled=compiled)
        for weights in ("MXFP4", "bf16")
        for phase in phases
        for layers in ([True] if compiled else [False, True])
    ]
    attentions = [name for name in STOCK_ATTENTIONS[model] if compiled or name != "flex_attention"]
    for phase in phases:
        lines += [Line(phase, "bf16", name, "grouped_mm", compiled=compiled) for name in attentions]
        if "decode" in phase:  # It copies an expert for every slot, which a prompt has no room for.
            lines.append(Line(phase, "bf16", attentions[0], "batched_mm", compiled=compiled))
    return lines
