"""Lays the results of a run out as tables, with opspack's lead over each peer."""

from collections import defaultdict
from statistics import geometric_mean

METRICS = {"kernel_us": "kernel time, us", "wall_us": "wall clock, us", "peak_bytes": "peak memory, MiB"}


def tables(results, show_kernels=False):
    groups = defaultdict(lambda: defaultdict(dict))
    for result in results:
        groups[result.group, result.device][result.case][result.contender] = result
    for (group, device), cases in groups.items():
        profiled = any(result.kernel_us for row in cases.values() for result in row.values())
        for metric in METRICS if profiled else ["wall_us"]:
            yield f"\n{group} on {device}: {METRICS[metric]}"
            yield from _table(cases, metric)
    for result in results if show_kernels else []:
        if result.contender.startswith("opspack") and result.kernels:
            parts = ", ".join(f"{name[:24]} {us:.1f}" for name, us in result.kernels.items())
            yield f"{result.group} {result.case} {result.contender}, {result.launches:.0f} launches: {parts}"


def _table(cases, metric):
    """A row per case. A lead is the best variant of a peer over plain "opspack"."""
    contenders = list(dict.fromkeys(name for row in cases.values() for name in row))
    peers = [peer for peer in dict.fromkeys(name.split("-")[0] for name in contenders) if peer != "opspack"]
    unit = 2**20 if metric == "peak_bytes" else 1
    leads = defaultdict(list)
    rows = [["", *contenders, "floor", *(f"vs {peer}" for peer in peers)]]
    for case, row in cases.items():
        values = {name: getattr(result, metric) / unit for name, result in row.items()}
        floor = next(iter(row.values())).floor_us if unit == 1 else 0
        cells = [f"{value:.1f}" if value else "-" for value in [*map(values.get, contenders), floor]]
        for peer in peers:
            best = min((value for name, value in values.items() if name.split("-")[0] == peer), default=0)
            if best and values.get("opspack"):
                leads[peer].append(best / values["opspack"])
                cells.append(f"{leads[peer][-1]:.2f}x")
            else:
                cells.append("-")
        rows.append([case, *cells])
    if len(cases) > 1:
        means = [f"{geometric_mean(leads[peer]):.2f}x" if leads[peer] else "-" for peer in peers]
        rows.append(["geometric mean", *[""] * (len(contenders) + 1), *means])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for label, *cells in rows:
        yield "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
