"""Fills the manual's tables from the runs in docs/results, and draws the README's chart."""

from __future__ import annotations

import re
from pathlib import Path

from . import tables
from .results import Run, Sheet

DOCS = Path(__file__).parent.parent / "docs"
# A marker names a run, or a sheet and one of its tables.
_TABLE = re.compile(r"(<!-- (\S+\.json)(?:: ([^\n]+))? -->\n).*?(<!-- end -->)", re.DOTALL)
# A row of the H100's tables, the peer that it is drawn against, and its label.
_CHARTED = (
    ("attention/prefill-4k", "cuDNN", "attention, prefill"),
    ("attention/portable-prefill-4k", "FA2", "attention, prefill, portable path"),
    ("attention/decode-32k", "cuDNN", "attention, decode"),
    ("attention/packed-16k", "FA2", "attention, packed documents"),
    ("attention/train-4k", "cuDNN", "attention, forward and backward"),
    ("matmul/14336x4096/m1", "Humming", "MXFP4 matmul, 1 token"),
    ("matmul/14336x4096/m64", "Humming", "MXFP4 matmul, 64 tokens"),
    ("matmul/14336x4096/m4096", "Humming", "MXFP4 matmul, 4096 tokens"),
    ("experts/qwen3/t1", "grouped_mm", "Qwen3 experts, bf16, 1 token"),
    ("experts-mxfp4/gpt-oss/t1", "Humming", "gpt-oss experts, MXFP4, 1 token"),
    ("experts-mxfp4/gpt-oss/t4096", "Humming", "gpt-oss experts, MXFP4, 4096 tokens"),
)


def with_current_tables(page: str) -> str:
    def table(found: re.Match[str]) -> str:
        start, file, name, end = found.groups()
        if name:
            return f"{start}{tables.markdown_table(Sheet.load(DOCS / file).tables[name])}\n{end}"
        return f"{start}{tables.markdown(Run.load(DOCS / file))}\n{end}"

    return _TABLE.sub(table, page)


def charted_ratios(page: str) -> dict[str, float]:
    """A row's further peers follow it, on lines whose first cell is empty."""
    section = page.partition("\n## H100\n")[2].partition("\n## ")[0]
    ratios = {}
    for row, peer, label in _CHARTED:
        lines = rf"^\| {re.escape(row)} \|(?:.*\n\| +\|)*?(?:.*\|)? {peer}\b.*\| ([\d.]+)x \|$"
        if not (found := re.search(lines, section, re.MULTILINE)):
            raise ValueError(f"the H100's tables have no ratio for {row} against {peer}")
        ratios[f"{label}, against {peer}"] = float(found[1])
    return ratios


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
    for path in DOCS.glob("*.md"):
        path.write_text(with_current_tables(path.read_text()))
    draw(charted_ratios((DOCS / "benchmarks.md").read_text()), DOCS / "ratios.svg")


if __name__ == "__main__":
    main()
