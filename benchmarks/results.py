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

    @property
    def counted(self) -> float | None:
        """The time, if the result was right."""
        return None if self.problem else self.microseconds


@dataclass
class Limit:
    kind: str  # "read", "stream" or "compute"
    microseconds: float


@dataclass
class Result:
    row: str
    ours: Timing
    peers: list[Timing] = field(default_factory=list)
    limit: Limit | None = None
    limit_problem: str | None = None

    def best_peers(self) -> list[Timing]:
        """Each peer once, at its fastest correct setting."""
        best: dict[str, Timing] = {}
        for peer in sorted(self.peers, key=lambda timing: timing.counted or float("inf")):
            best.setdefault(peer.name, peer)
        return [best[name] for name in dict.fromkeys(peer.name for peer in self.peers)]


def _save(path: Path, contents: Run | Sheet) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps({"format": FORMAT, **asdict(contents)}, indent=1) + "\n")
    partial.replace(path)


def _load(path: Path, key: str) -> dict[str, Any]:
    stored = json.loads(path.read_text())
    if not isinstance(stored, dict) or stored.get("format") != FORMAT or key not in stored:
        raise ValueError(f"{path} is not a benchmark run in format {FORMAT}")
    return stored


@dataclass
class Sheet:
    """A run of whole models or of host times: named tables, each with its headings as the first row."""

    machine: list[str]
    tables: dict[str, list[list[str]]] = field(default_factory=dict)

    def save(self, path: Path | None) -> None:
        if path:
            _save(path, self)

    @classmethod
    def load(cls, path: Path) -> Sheet:
        stored = _load(path, "tables")
        return cls(stored["machine"], stored["tables"])


@dataclass
class Run:
    machine: dict[str, Any]
    results: list[Result] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return any(result.ours.problem for result in self.results)

    def save(self, path: Path) -> None:
        _save(path, self)

    @classmethod
    def load(cls, path: Path) -> Run:
        stored = _load(path, "results")
        results = [
            Result(
                row["row"],
                Timing(**row["ours"]),
                [Timing(**peer) for peer in row["peers"]],
                Limit(**row["limit"]) if row["limit"] else None,
                row["limit_problem"],
            )
            for row in stored["results"]
        ]
        return cls(stored["machine"], results)
