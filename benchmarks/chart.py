"""Draws the README's chart from the tables of docs/performance.md: `python -m benchmarks.chart`."""

from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
WORKLOADS = ("uniform", "zipf", "criteo", "mixed", "small")
# Each bar's label and colour, and the section and column that have its figures.
SERIES = (
    ("Step, wall clock", "#08519c", "Embedding step", "Speed-up, wall clock"),
    ("Step, kernel time", "#6baed6", "Embedding step", "Speed-up, kernel time"),
    ("Forward, kernel time", "#c6dbef", "Embedding forward", "Speed-up, kernel time"),
)


def speed_ups(section: str, column: str) -> list[float]:
    """Each workload's figure in the first table of a section."""
    text = (DOCS / "performance.md").read_text(encoding="utf-8").split(f"\n### {section}\n")[1]
    table = next(block for block in text.split("\n\n") if block.startswith("|"))
    header, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    cells = {row[0]: row[header.index(column)] for row in rows}
    return [float(cells[workload].removesuffix("x")) for workload in WORKLOADS]


def labels() -> list[list[str]]:
    """The text above each bar, series by series."""
    return [[f"{figure:.1f}x" for figure in speed_ups(section, column)] for _, _, section, column in SERIES]


def draw() -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "opspack"})
    figure, axes = plt.subplots(figsize=(7.5, 3), layout="constrained")
    for place, ((name, colour, section, column), texts) in enumerate(zip(SERIES, labels(), strict=True), -1):
        centres = [i + 0.29 * place for i in range(len(WORKLOADS))]
        bars = axes.bar(centres, speed_ups(section, column), 0.27, color=colour, label=name)
        axes.bar_label(bars, texts, padding=2, fontsize=9)
    axes.set_xticks(range(len(WORKLOADS)), WORKLOADS)
    axes.axhline(1, color="0.3", linewidth=1, linestyle="--", label="FBGEMM")
    axes.set_ylabel("Speed-up on an H100")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=2, loc="upper left")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw()
