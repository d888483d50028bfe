"""Fills the tables of the manual and the README from the runs in docs/results, and draws the chart."""

from __future__ import annotations

import re
from pathlib import Path

from . import layouts, tables
from .results import Result, Run
from .runner import matches_row

DOCS = Path(__file__).parent.parent / "docs"
README = DOCS.parent / "README.md"
# A marker names a run, and may go on with filters for its rows.
_TABLE = re.compile(r"(<!-- (\S+\.json|headlines)(?:: ([^\n]+))? -->\n).*?(<!-- end -->)", re.DOTALL)

# A run, one of its rows, the peer that it is compared with, and a label.
_CHARTED = (
    ("h100-gguf", "generate/gpt-oss-20b.gguf/b1", "llama.cpp", "generate, gpt-oss-20b"),
    ("h100-gguf", "generate/qwen3-30b-a3b.gguf/b1", "llama.cpp", "generate, Qwen3-30B-A3B"),
    ("h100-gguf", "generate/qwen3.5-35b-a3b.gguf/b1", "llama.cpp", "generate, Qwen3.5-35B-A3B"),
    ("h100-prefill", "attention/prefill-4k", "cuDNN", "attention, prefill"),
    ("h100-prefill", "attention/portable-prefill-4k", "FA2", "attention, prefill, portable path"),
    ("h100-decode", "attention/decode-32k", "cuDNN", "attention, decode"),
    ("h100-packed", "attention/packed-16k", "FA2", "attention, packed documents"),
    ("h100-packed", "attention/train-4k", "cuDNN", "attention, forward and backward"),
    ("h100-packed", "attention/portable-train-4k", "FA2", "the same, portable path"),
    ("h100-matmul", "matmul/14336x4096/m1", "Humming", "MXFP4 matmul, 1 token"),
    ("h100-matmul", "matmul/14336x4096/m64", "Humming", "MXFP4 matmul, 64 tokens"),
    ("h100-matmul", "matmul/14336x4096/m4096", "Humming", "MXFP4 matmul, 4096 tokens"),
    ("h100-matmul", "experts/qwen3/t1", "grouped_mm bf16", "Qwen3 experts, bf16, 1 token"),
    ("h100-matmul", "experts-mxfp4/gpt-oss/t1", "Humming", "gpt-oss experts, MXFP4, 1 token"),
    ("h100-matmul", "experts-mxfp4/gpt-oss/t4096", "Humming", "gpt-oss experts, MXFP4, 4096 tokens"),
    ("h100-matmul", "experts-mxfp4/portable-gpt-oss/t4096", "Humming", "the same, portable path"),
)
_HEADLINES = (
    ("h100-matmul", "matmul/14336x4096/m1", "Humming", "MXFP4 matmul, 14336 x 4096, one token"),
    ("h100-prefill", "attention/prefill-4k", "cuDNN", "causal attention, 4096 tokens"),
    ("h100-prefill", "attention/portable-prefill-4k", "FA2", "the same on the path that Thor and RDNA3 run"),
    ("cpu", "matmul/14336x4096/m1", "llama.cpp", "MXFP4 matmul, 14336 x 4096, one token"),
)
_MACHINES = {"h100": "H100", "cpu": "two EPYC cores, AVX-512"}
_FULL_NAMES = {"FA2": "FlashAttention 2"}


def _results(file: str, filters: list[str]) -> list[Result]:
    results = Run.load(DOCS / file).results
    for pattern in filters:
        if not any(matches_row(pattern, result.row) for result in results):
            raise ValueError(f"{file} has no row that matches {pattern!r}")
    return [each for each in results if any(matches_row(pattern, each.row) for pattern in filters or ["*"])]


def ratio(run: str, row: str, peer: str) -> float:
    (result,) = _results(f"results/{run}.json", [row])
    theirs = next((each.counted for each in result.best_peers() if each.name == peer), None)
    if not (theirs and result.ours.counted):
        raise ValueError(f"{run}.json has no ratio for {row} against {peer}")
    return theirs / result.ours.counted


def _headlines() -> layouts.Table:
    table = [["on", "workload", "against", "speed-up"]]
    for run, row, peer, label in _HEADLINES:
        machine = _MACHINES[run.partition("-")[0]]
        table.append([machine, label, _FULL_NAMES.get(peer, peer), f"{ratio(run, row, peer):.2f}x"])
    return table


def _peers_errors(results: list[Result]) -> str:
    errors: dict[str, float] = {}
    for peer in (peer for result in results for peer in result.best_peers()):
        if peer.error is not None:
            errors[peer.name] = max(peer.error, errors.get(peer.name, 0))
    return "; ".join(f"{name} {error:.2%}" for name, error in errors.items())


def _table(source: str, filters: list[str]) -> str:
    if source == "headlines":
        return tables.markdown_table(_headlines())
    results = _results(source, filters)
    if layout := layouts.own(results[0]):
        return tables.markdown_table(layout(results))
    table, errors = tables.markdown_table(layouts.ops(results)), _peers_errors(results)
    return f"{table}\n\nPeers' worst errors: {errors}." if errors else table


def with_current_tables(page: str) -> str:
    return _TABLE.sub(
        lambda found: f"{found[1]}{_table(found[2], (found[3] or '').split())}\n{found[4]}", page
    )


def charted_ratios() -> dict[str, float]:
    return {
        f"{label}, against {peer.split()[0]}": ratio(run, row, peer) for run, row, peer, label in _CHARTED
    }


def draw(ratios: dict[str, float], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.3 * len(ratios) + 0.7), layout="constrained")
    axes = figure.subplots()
    colors = ["#2a78b5" if ratio > 1 else "#999999" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), list(ratios.values()), color=colors)
    axes.bar_label(bars, fmt="%.2fx", label_type="center", color="white")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("the peer's time over ours, on an H100")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "lanewise"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    for path in (README, *DOCS.glob("*.md")):
        path.write_text(with_current_tables(path.read_text()))
    draw(charted_ratios(), DOCS / "ratios.svg")


if __name__ == "__main__":
    main()
