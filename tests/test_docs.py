"""Runs the `python` blocks of each page, in order, and follows its links. A fragment is marked `py` instead."""

import re
from pathlib import Path

import pytest

from benchmarks import chart

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, str(page), "exec"), names)
    assert "opspack" in names


def without_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub spells them."""
    headings = re.findall(r"^#+ (.*)", without_blocks(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", without_blocks(page))
    for link in re.findall(r"\]\((?!https?:)([^)]+)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchors(target).count(anchor) == 1, link


def test_the_readme_lists_every_page():
    assert {ROOT / path for path in re.findall(r"\((docs/\w+\.md)\)", PAGES[0].read_text())} == set(PAGES[1:])


def test_the_chart_has_the_figures_of_the_page():
    drawn = re.findall(r">([\d.]+x)</text>", (ROOT / "docs/speed.svg").read_text())
    assert drawn == [label for series in chart.labels() for label in series], "run python -m benchmarks.chart"


def test_the_readme_has_the_figures_of_the_page():
    """A row that links to a section rounds speed-ups of that section."""
    page = ROOT / "docs/performance.md"
    bodies = re.split(r"^#+ .*", without_blocks(page), flags=re.MULTILINE)[1:]
    sections = dict(zip(anchors(page), bodies, strict=True))
    rows = re.findall(r"^\| .*\(docs/performance\.md#([\w-]+)\)(.*)", PAGES[0].read_text(), re.MULTILINE)
    assert rows
    for anchor, cells in rows:
        stated = [float(figure) for figure in re.findall(r"(\d[\d.]*)x", sections[anchor])]
        for figure in re.findall(r"(\d[\d.]*)x", cells):
            assert any(abs(float(figure) - exact) < 0.0501 for exact in stated), f"{figure}x is not in #{anchor}"
