"""The manual's links lead somewhere, and its figures are those of the saved runs."""

import re

import pytest

from benchmarks import figures

from . import manual

each_page = pytest.mark.parametrize("path", manual.PAGES.values(), ids=manual.PAGES)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links(path):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", path.read_text()):
        linked = path.parent / (file or path.name)
        assert linked.exists()
        assert not anchor or anchor in anchors(linked)


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", manual.PAGES["README.md"].read_text()))
    assert listed == manual.PAGES.keys() - {"README.md", "CARD.md"}


@each_page
def test_the_tables_are_current(path):
    assert figures.with_current_tables(path.read_text()) == path.read_text()


def test_the_chart_is_current():
    page, chart = ((figures.DOCS / name).read_text() for name in ("benchmarks.md", "ratios.svg"))
    ratios = figures.charted_ratios(page)
    assert re.findall(r">([\d.]+)x<", chart) == [f"{ratio:.2f}" for ratio in ratios.values()]
    assert all(f">{label}<" in chart for label in ratios)


def test_the_chart_reads_a_generated_table():
    first = "| 10.0 | 0.4% | 80% read | other | 1.0 | 0.4% | 0.10x |"
    lines = [
        f"| {row} {first}\n|  |  |  |  | {peer} (BSHD) | 12.5 | 0.4% | 1.25x |"
        for row, peer, _ in figures._CHARTED
    ]
    assert set(figures.charted_ratios("\n## H100\n" + "\n".join(lines)).values()) == {1.25}
