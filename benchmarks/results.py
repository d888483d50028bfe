"""What a run produces, and how it is stored. Nothing here needs torch."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

FORMAT = 1


@dataclass
class Timing:
    """One contender, with one setting, on one row."""

    name: str
    setting: str = ""
    microseconds: float | None = None  # The median, for one call.
    error: float | None = None  # See `measure.worst_error`.
    graphed: bool = False
    problem: str | None = None  # Why the time is missing, or does not count.
    rounds: list[float] = field(default_factory=list)  # The time in each round, if there were several.
    figures: dict[str, float] = field(default_factory=dict)  # What else its group's table shows.

    @property
    def counted(self) -> float | None:
        """The time, if the result was right."""
        return None if self.problem else self.microseconds


@dataclass
class Limit:
    kind: str  # "read", "stream" or "compute"
    microseconds: float


@dataclass
class Kernel:
    """One kernel's part in a step."""

    name: str
    launches: float
    microseconds: float


@dataclass
class Result:
    row: str
    ours: Timing
    peers: list[Timing] = field(default_factory=list)
    limit: Limit | None = None
    limit_problem: str | None = None
    kernels: list[Kernel] = field(default_factory=list)
    kernels_problem: str | None = None

    def best_peers(self) -> list[Timing]:
        """Each peer once, at its fastest correct setting."""
        best: dict[str, Timing] = {}
        for peer in sorted(self.peers, key=lambda timing: timing.counted or float("inf")):
            best.setdefault(peer.name, peer)
        return [best[name] for name in dict.fromkeys(peer.name for peer in self.peers)]


@dataclass
class Run:
    machine: dict[str, Any]
    results: list[Result] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return any(result.ours.problem for result in self.results)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(path.name + ".partial")
        partial.write_text(json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n")
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> Run:
        stored = json.loads(path.read_text())
        if not isinstance(stored, dict) or stored.get("format") != FORMAT or "results" not in stored:
            raise ValueError(f"{path} is not a benchmark run in format {FORMAT}")
        results = [
            Result(
                row["row"],
                Timing(**row["ours"]),
                [Timing(**peer) for peer in row["peers"]],
                Limit(**row["limit"]) if row["limit"] else None,
                row["limit_problem"],
                [Kernel(**kernel) for kernel in row.get("kernels", [])],
                row.get("kernels_problem"),
            )
            for row in stored["results"]
        ]
        return cls(stored["machine"], results)
