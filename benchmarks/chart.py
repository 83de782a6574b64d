"""Draws the README's chart: `python -m benchmarks.chart RESULTS.json docs/speed.svg`, after `--benchmark-json`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def leads(results, group):
    """For each workload, the kernel time of FBGEMM's faster version over opspack's."""
    rows = [result for result in results if result.get("group") == group]
    ours = {row["case"]: row["kernel_us"] for row in rows if row["contender"] == "opspack"}
    peers = [row for row in rows if row["contender"].startswith("fbgemm")]
    return {case: min(row["kernel_us"] for row in peers if row["case"] == case) / us for case, us in ours.items()}


def draw(source, target):
    results = [benchmark["extra_info"] for benchmark in json.loads(Path(source).read_text())["benchmarks"]]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "opspack"})
    figure, axes = plt.subplots(figsize=(7, 2.8), layout="constrained")
    series = [("pooled forward", "Forward", "#9ecae1", -0.2), ("pooled step", "Training step", "#08519c", 0.2)]
    for group, label, colour, shift in series:
        found = leads(results, group)
        bars = axes.bar([i + shift for i in range(len(found))], list(found.values()), 0.38, color=colour, label=label)
        axes.bar_label(bars, fmt="%.1fx", padding=2)
        axes.set_xticks(range(len(found)), list(found))
    axes.axhline(1, color="0.3", linewidth=1, linestyle="--", label="FBGEMM")
    axes.set_ylabel("Speed-up in kernel time")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=3, loc="upper left")
    figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(*sys.argv[1:])
