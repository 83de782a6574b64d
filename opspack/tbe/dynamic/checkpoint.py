"""What a dynamic table adds to a state dict: `tables.<name>.records`, `.counters` and perhaps `.sightings`.

The hash index is left out, since its layout depends on timing. It is built again from the records.
"""

from typing import Any

import torch
from torch import Tensor

from opspack.runtime.state_dicts import apart, memory_problem
from opspack.tbe import checkpoint
from opspack.tbe.dynamic import maps as module_maps
from opspack.tbe.dynamic import ops
from opspack.tbe.dynamic.faults import records_problem
from opspack.tbe.dynamic.layout import STAMP_MASK, C, Map
from opspack.tbe.layout import DynamicTable, Layout


def entries(maps: Tensor, layout: Layout, number: int) -> dict[str, Tensor]:
    """Live views, by the last part of their keys."""
    if number not in layout.dynamic:
        return {}
    own = module_maps.view(maps, layout, number)
    return {"records": own.records, "counters": own.counters} | (
        {"sightings": own.sightings} if len(own.sightings) else {}
    )


def match(
    found: checkpoint.Match, maps: Tensor, layout: Layout, saved: dict[str, Any], prefix: str, assign: bool
) -> dict[int, dict[str, Tensor]]:
    """Adds to what `checkpoint.match` found, and gives the entries of each dynamic table that is to be loaded."""
    chosen: dict[int, dict[str, Tensor]] = {}
    for number, table in layout.dynamic.items():
        views = entries(maps, layout, number)
        keys = {part: prefix + checkpoint.key(table.name, part) for part in views}
        given = {part: saved[key] for part, key in keys.items() if key in saved}
        found.missing += [key for key in keys.values() if key not in saved]
        found.unexpected = [key for key in found.unexpected if key not in keys.values()]
        has_rows = (rows_key := prefix + checkpoint.key(table.name)) in saved
        if not given and not has_rows:
            continue
        if not (has_rows and given.keys() >= {"records", "counters"}):
            found.errors.append(
                f"table {table.name!r} is dynamic, so {rows_key} means nothing without {keys['records']} and "
                f"{keys['counters']}, nor they without it; load all three, or none"
            )
            continue
        target = None if assign and maps.is_meta else maps
        problems = (_problem(keys[part], value, views[part].shape, target) for part, value in given.items())
        if problem := next(filter(None, problems), None) or records_problem(keys["records"], given):
            found.errors.append(problem)
        chosen[number] = given
    return chosen


def _problem(key: str, value: Any, shape: torch.Size, maps: Tensor | None) -> str | None:
    if problem := checkpoint.shape_problem(key, value, shape) or memory_problem(key, value, maps):
        return problem
    return (
        None if value.dtype == torch.int64 else f"{key} must be torch.int64, got {value.dtype}; load it as it was saved"
    )


def load_(maps: Tensor, layout: Layout, chosen: dict[int, dict[str, Tensor]]) -> None:
    views = {number: entries(maps, layout, number) for number in chosen}
    pairs = [(views[number][part], value) for number, given in chosen.items() for part, value in given.items()]
    ops.follow_writes(maps, layout, replaced=chosen)
    for target, value in apart(pairs):
        target.copy_(value)
    for number, given in chosen.items():
        if "sightings" not in given:
            module_maps.view(maps, layout, number).sightings.zero_()
        if not maps.is_meta:
            ops.index_(maps, layout, number)
    ops.note_indexed(maps)


def resized(table: DynamicTable, saved: dict[str, Any], own: dict[str, Tensor]) -> tuple[dict[str, Any], Tensor]:
    """Saved entries with the map fitted to `table`, and which of their rows it keeps, in their order."""
    records, counters = saved["records"], saved["counters"].clone()
    used = Map(table, counters, records[: int(counters[C.kUsed])], own["records"][:0], own["records"][:0])
    scores = used.records[:, 1] if table.eviction == "lfu" else used.records[:, 1] & STAMP_MASK
    kept = scores.where(used.live(), -1).argsort(descending=True, stable=True)[: table.rows].sort().values
    if len(kept) < len(used.records):
        counters[C.kUsed], counters[C.kCursor] = len(kept), 0
    fitted = {part: value for part, value in saved.items() if part != "sightings"}
    fitted["counters"], fitted["records"] = counters, records.new_tensor([-1, 0]).repeat(table.rows, 1)
    fitted["records"][: len(kept)] = records[kept]
    if "sightings" in own:  # Their places depend on their number.
        fits = "sightings" in saved and saved["sightings"].shape == own["sightings"].shape
        fitted["sightings"] = saved["sightings"] if fits else torch.zeros_like(own["sightings"])
    return fitted, kept
