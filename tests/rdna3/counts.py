"""The counting model: from what a launch executed to occupancy, issue cycles and traffic.

These are counts, not speeds. Scalar, LDS and memory instructions issue elsewhere, and so count as no
vector cycles. Bytes read are what the loads ask for, before any cache. interpreter/counters.cpp models the
LDS's banks.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from math import ceil
from typing import Any, NamedTuple

from tests.rdna3 import loops
from tests.rdna3.chips import CHIPS

LANES = 32
GRANULES_PER_SIMD = 64  # Of registers.
MAX_WAVES_PER_SIMD = 16
# A WGP is two CUs, and a block spreads over both unless its kernel asks for one.
SIMDS_PER_CU, LDS_PER_CU, BLOCKS_PER_CU = 2, 64 << 10, 16
LDS_GRANULE = 1024

# (class, vector issue cycles, mnemonics). The first match wins.
CLASSES = [
    ("wmma", 16, r"v_wmma_.*iu4"),
    ("wmma", 32, r"v_wmma_"),
    ("dual", 1, r"v_dual_"),
    ("dot", 1, r"v_dot"),
    ("slow", 4, r"v_(exp|log|rcp|rsq|sqrt|mul_lo_u32|mul_hi_[iu]32(?!_[iu]24)|mad_[iu]64)"),
    ("slow", 16, r"v_\w+_f64"),
    ("slow", 2, r"v_\w+_[biu]64|v_swap"),
    ("vector", 1, r"v_"),
    ("lds", 0, r"ds_"),
    ("memory", 0, r"(global|flat|scratch)_|s_load"),
    ("wait", 0, r"s_(waitcnt|delay_alu|clause|nop|barrier)|buffer_gl"),
    ("scalar", 0, r"s_"),
]


@dataclass(frozen=True)
class Kernel:
    symbol: str
    name: str
    vgprs: int
    static_lds: int
    scratch: int  # Bytes for each lane.
    max_threads: int
    spans_wgp: bool

    def waves_per_simd(self, arch: str, threads: int, dynamic_lds: int) -> float:
        """How many waves a SIMD holds, on average, when as many whole blocks are resident as fit."""
        cus = 2 if self.spans_wgp else 1
        simds, waves = SIMDS_PER_CU * cus, ceil(threads / LANES)
        granules = ceil(max(self.vgprs, 1) * GRANULES_PER_SIMD / CHIPS[arch].registers_per_simd)
        limits = [min(MAX_WAVES_PER_SIMD, GRANULES_PER_SIMD // granules) * simds // waves]
        if lds := ceil((self.static_lds + dynamic_lds) / LDS_GRANULE) * LDS_GRANULE:
            limits.append(LDS_PER_CU * cus // lds)
        if waves > 1:  # Each such block holds a barrier.
            limits.append(BLOCKS_PER_CU * cus)
        return min(limits) * waves / simds


@cache
def _class_of(opcode: str) -> tuple[str, int]:
    return next((name, cycles) for name, cycles, pattern in CLASSES if re.match(pattern, opcode))


class Instruction(NamedTuple):
    position: int
    text: str
    executed: int  # By all waves together.
    lds_cycles: int
    lds_conflict_cycles: int
    jumps: list[list[int]]  # [target's position, times taken]

    @property
    def mnemonic(self) -> str:
        return self.text.partition(" ")[0].removesuffix("_e32").replace("_e64", "")

    @property
    def kind(self) -> str:
        return _class_of(self.mnemonic)[0]

    @property
    def issue_cycles(self) -> int:
        return _class_of(self.mnemonic)[1] * self.executed

    @property
    def successors(self) -> list[int]:
        falls_through = self.executed > sum(taken for _, taken in self.jumps)
        return [target for target, _ in self.jumps] + [self.position + 1] * falls_through


@dataclass(frozen=True)
class Reads:
    """What one launch read of one tensor."""

    address: int
    label: str
    distinct_bytes: int
    bytes_by_width: list[list[int]]  # [bytes a lane loads at once, bytes read that way]

    @property
    def total_bytes(self) -> int:
        return sum(count for _, count in self.bytes_by_width)


@dataclass(frozen=True)
class Launch:
    arch: str
    kernel: Kernel
    blocks: int
    threads: int
    dynamic_lds: int
    instructions: list[Instruction]  # Those that ran.
    reads: list[Reads]

    @staticmethod
    def parse(fields: dict[str, Any]) -> "Launch":
        parts = {
            "kernel": Kernel(**fields["kernel"]),
            "instructions": [Instruction(*row) for row in fields["instructions"]],
            "reads": [Reads(**reads) for reads in fields["reads"]],
        }
        return Launch(**fields | parts)

    @property
    def waves_per_simd(self) -> float:
        return self.kernel.waves_per_simd(self.arch, self.threads, self.dynamic_lds)

    @cached_property
    def main_loop(self) -> list[Instruction]:
        """The innermost loop with over three quarters of the multiplying; failing that, the whole kernel."""
        kinds = {instruction.kind for instruction in self.instructions}
        weights = {
            i.position: i.issue_cycles if i.kind == "wmma" or "wmma" not in kinds else 0
            for i in self.instructions
        }
        graph = {instruction.position: instruction.successors for instruction in self.instructions}
        body = loops.innermost_holding(graph, weights, share=0.75)
        return [instruction for instruction in self.instructions if instruction.position in body]


def mix(instructions: Iterable[Instruction]) -> Counter[str]:
    executed: Counter[str] = Counter()
    for instruction in instructions:
        executed[instruction.kind] += instruction.executed
    return executed


def issue_cycles(instructions: Iterable[Instruction]) -> int:
    return sum(instruction.issue_cycles for instruction in instructions)


def wmma_share(instructions: list[Instruction]) -> float:
    wmma = issue_cycles(instruction for instruction in instructions if instruction.kind == "wmma")
    return wmma / max(issue_cycles(instructions), 1)


def lds_conflict_share(instructions: list[Instruction]) -> float:
    """The part of the LDS's cycles that bank conflicts add."""
    cycles = sum(instruction.lds_cycles for instruction in instructions)
    return sum(instruction.lds_conflict_cycles for instruction in instructions) / max(cycles, 1)


def lane_operations(launches: Iterable[Launch]) -> int:
    """Of whole launches: set-up, reductions and idle lanes count too."""
    return LANES * sum(issue_cycles(launch.instructions) for launch in launches)


def reads_at(launches: Iterable[Launch], address: int) -> list[Reads]:
    return [reads for launch in launches for reads in launch.reads if reads.address == address]
