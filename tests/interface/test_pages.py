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
    listed = set(re.findall(r"\((?:docs/)?([\w-]+\.md)", manual.PAGES["README.md"].read_text()))
    assert listed == manual.PAGES.keys() - {"README.md", "CARD.md"}


@each_page
def test_the_tables_are_current(path):
    assert figures.with_current_tables(path.read_text()) == path.read_text()


def test_the_chart_is_current():
    chart, ratios = (figures.DOCS / "ratios.svg").read_text(), figures.charted_ratios()
    assert re.findall(r">([\d.]+)x<", chart) == [f"{ratio:.2f}" for ratio in ratios.values()]
    assert all(f">{label}<" in chart for label in ratios)


def test_the_readme_has_no_speed_but_the_generated_ones():
    text, speed = figures.README.read_text(), r"\d\.\d+x|\d tokens/s"
    prose = re.sub(r"<!-- .*? -->.*?<!-- end -->", "", text, flags=re.DOTALL)
    assert re.search(speed, text) and "## Limits" in prose and not re.search(speed, prose)


def test_every_saved_row_is_in_the_manual():
    """So a row that we lose cannot drop out behind a marker's filters."""
    page = (figures.DOCS / "benchmarks.md").read_text()
    for path in figures.DOCS.glob("results/*.json"):
        for row in re.findall(r'"row": "(.*)"', path.read_text()):
            assert row.startswith(("host/", "training/")) or f"| {row.removeprefix('generate/')} |" in page


def test_a_marker_or_ratio_that_no_run_has_is_refused():
    with pytest.raises(ValueError, match="no row that matches 'absent'"):
        figures.with_current_tables("<!-- results/cpu.json: absent -->\n<!-- end -->")
    with pytest.raises(ValueError, match="no ratio"):
        figures.ratio("cpu", "attention/decode-4k", "cuDNN")
