"""Times one model under each setting. It holds one copy of the weights, and packs or expands it in place."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import MethodType, ModuleType
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..timing import time_calls
from ..workload import Call
from . import profile, steps

PHASES = {"decode b1": (steps.decode, 1), "decode b8": (steps.decode, 8), "prefill b1": (steps.prefill, 1)}
# As a share of the RMS of stock's logits. Rounding alone sends some tokens to other experts, so it is wide.
_WRONG = 0.1
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
HEADING = "{:<11}{:<8}{:<36}{:>8}{:>10}{:>7}{:>6}{:>6}{:>7}".format(
    "phase", "weights", "setting", "ms", "tokens/s", "ratio", "GB", "peak", "error"
)


@dataclass(frozen=True)
class Setting:
    attention: str
    experts: str
    router_layer: bool = False

    @property
    def is_ours(self) -> bool:
        return self.attention == "lanewise"

    def __str__(self) -> str:
        if self.is_ours:
            return "Lanewise, with its router layer" if self.router_layer else "Lanewise"
        return f"stock, {self.attention} and {self.experts}"


OURS = (Setting("lanewise", "lanewise"), Setting("lanewise", "lanewise", router_layer=True))


@dataclass
class Entry:
    phase: str
    weights: str
    setting: Setting
    milliseconds: float = math.inf
    gigabytes: float = 0
    peak_gigabytes: float = 0
    logits: Any = None
    note: str = ""


class Contest:
    def __init__(self, lanewise: ModuleType, model: Any, context: int, compiled: bool = False) -> None:
        self.lanewise, self.model, self.context, self.compiled = lanewise, model, context, compiled
        self.device, self.weights = model.device, "MXFP4"
        self.entries: list[Entry] = []

    def time_everything(self, phases: list[str]) -> None:
        for weights in ("MXFP4", "bf16"):
            self._use(weights)
            for phase in phases:
                for setting in OURS:
                    self._time(phase, setting)
        for phase in phases:
            best = min(
                (self._time(phase, Setting(name, "grouped_mm")) for name in self._attentions()), key=_ms
            )
            if "decode" in phase:  # It copies an expert for every slot, which a prompt has no room for.
                self._time(phase, Setting(best.setting.attention, "batched_mm"))

    def print_profiles(self, phases: list[str]) -> None:
        """After all the timing, since a profiler slows every later launch."""
        for weights in ("bf16", "MXFP4"):
            self._use(weights)
            for phase in phases:
                print(f"\n{phase}, {weights}, {OURS[-1]}")
                try:
                    with self._step(phase, OURS[-1]) as step:
                        print(*profile.summary(step, self.device), sep="\n", flush=True)
                except Exception as error:
                    print(_described(error), flush=True)

    def table(self) -> tuple[list[str], bool]:
        """Each ratio and error is against the fastest stock setting. Also says whether all of ours hold."""
        lines, holds = [HEADING], True
        for phase in dict.fromkeys(entry.phase for entry in self.entries):
            entries = [entry for entry in self.entries if entry.phase == phase]
            stock = sorted((entry for entry in entries if not entry.setting.is_ours), key=_ms)
            ours = [entry for entry in entries if entry.setting.is_ours]
            for entry in (*stock, *ours):
                line, is_right = self._line(entry, stock[0] if stock else entry)
                lines.append(line)
                holds &= is_right or not entry.setting.is_ours
        return lines, holds

    def _line(self, entry: Entry, best: Entry) -> tuple[str, bool]:
        start = f"{entry.phase:<11}{entry.weights:<8}{entry.setting!s:<36}"
        if entry.logits is None:
            return f"{start}not run: {entry.note}", False
        error = (
            math.nan
            if best.logits is None
            else float((entry.logits - best.logits).norm() / best.logits.norm())
        )
        tokens = PHASES[entry.phase][1] * (1 if "decode" in entry.phase else self.context)
        note = entry.note if error <= _WRONG else f"{entry.note} WRONG or unchecked"
        return (
            f"{start}{entry.milliseconds:8.2f}{1e3 * tokens / entry.milliseconds:10.0f}"
            f"{best.milliseconds / entry.milliseconds:6.2f}x{entry.gigabytes:6.1f}{entry.peak_gigabytes:6.1f}"
            f"{error:7.1%} {note}".rstrip(),
            error <= _WRONG,
        )

    def _attentions(self) -> list[str]:
        if not self.model._supports_sdpa:  # It has sinks.
            return ["eager"]
        return [
            "sdpa",
            "eager",
            *(["sdpa/cuDNN"] if self.device.type == "cuda" and torch.version.cuda else []),
        ]

    def _use(self, weights: str) -> None:
        if weights != self.weights:
            if weights == "MXFP4":
                self.lanewise.quantize_(self.model, progress=False)
            else:
                self.lanewise.dequantize_(self.model)
            self.weights = weights

    @contextlib.contextmanager
    def _step(self, phase: str, setting: Setting) -> Iterator[Call]:
        attention, _, backend = setting.attention.partition("/")
        self.model.set_attn_implementation(attention)
        self.model.set_experts_implementation(setting.experts)
        for module in self.model.modules():
            if type(module).__name__.endswith("TopKRouter"):  # What `kernels.kernelize` does.
                layer = self.lanewise.layers.SoftmaxTopKRouter if setting.router_layer else type(module)
                module.forward = MethodType(layer.forward, module)
        forward = self.model
        if self.compiled:
            torch.compiler.reset()
            forward = torch.compile(self.model, dynamic=False)
        build, batch = PHASES[phase]
        backends = (
            sdpa_kernel([*_CUDNN_FIRST, SDPBackend.MATH], True) if backend else contextlib.nullcontext()
        )
        with torch.no_grad(), backends:
            yield build(self.model, forward, batch, self.context)

    def _time(self, phase: str, setting: Setting) -> Entry:
        entry, on_gpu = Entry(phase, self.weights, setting), self.device.type == "cuda"
        entry.gigabytes = sum(weight.nbytes for weight in self.model.parameters()) / 1e9
        try:
            with self._step(phase, setting) as step:
                if on_gpu:
                    torch.cuda.reset_peak_memory_stats()
                timed = time_calls([step], self.device)
            entry.logits, entry.milliseconds = timed.result.float().cpu(), timed.microseconds / 1e3
            entry.peak_gigabytes = torch.cuda.max_memory_allocated() / 1e9 if on_gpu else math.nan
            entry.note = "NO GRAPH: it waits for the GPU" if on_gpu and not timed.graphed else ""
        except Exception as error:
            entry.note = _described(error)
        self.entries.append(entry)
        print(f"  {phase}, {entry.weights}, {setting}: {entry.milliseconds:.2f} ms {entry.note}", flush=True)
        return entry


def _ms(entry: Entry) -> float:
    return entry.milliseconds


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
