"""Dynamic tables in a served module. Their maps lie in its one buffer, after the rows.

A served table admits nothing. It mirrors the trained one row for row: an update says which id now owns each row that it
writes. So it cannot overflow, and an update that overlaps what it already has does no harm.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opspack.meta import quantized as meta
from opspack.quantized import update
from opspack.quantized.layout import PackedLayout
from opspack.runtime import private
from opspack.runtime.integers import pin
from opspack.runtime.operators import operator
from opspack.runtime.state_dicts import memory_problem
from opspack.tbe import checkpoint
from opspack.tbe.base import TableModule
from opspack.tbe.dynamic import maps, ops
from opspack.tbe.dynamic.layout import MapLayout
from opspack.tbe.layout import DynamicTable, Table

MAP = "map"
"""`tables.<name>.map` has all of a table's int64 words."""


class IdChanges(NamedTuple):
    """What `RowTracker.take` gives for a dynamic table. The first three are the arguments of `update_rows`."""

    rows: Tensor
    values: Tensor
    ids: Tensor
    """The new or changed id in each row, or -1 if the row is now empty."""
    removed: Tensor
    """The ids that the table held at the last call, and holds no more."""


def as_served(table: Table) -> Table:
    return replace(table, ttl=None, min_count=1) if isinstance(table, DynamicTable) else table


def _words(weight: Tensor, layout: PackedLayout) -> Tensor:
    return layout.maps(weight).view(torch.int64)


class Snapshot:
    """For each dynamic table of a trained module, the live id in each row, or -1."""

    def __init__(self, module: TableModule) -> None:
        self._layout = layout = module._layout
        if layout.dynamic:
            ops.follow_writes(module._maps, layout)
        views = {number: maps.view(module._maps, layout, number) for number in layout.dynamic}
        self.ids = {number: own.records[:, 0].where(own.live(), -1) for number, own in views.items()}

    def _beside(self, other: "Snapshot", number: int) -> Tensor:
        ids, like = self.ids[number], other.ids[number]
        return torch.full_like(like, -1) if ids.is_meta else ids.to(like.device)

    def flag_changes(self, before: "Snapshot", flags: Tensor) -> None:
        """No update tells of a row whose id has expired."""
        for number, ids in self.ids.items():
            flags.narrow(0, self._layout.first_rows[number], len(ids)).logical_or_(ids != before._beside(self, number))

    def with_ids(self, before: "Snapshot", changes: dict[str, tuple[Tensor, ...]]) -> dict[str, tuple[Tensor, ...]]:
        """Adds to the rows and values of dynamic tables."""
        for number, ids in self.ids.items():
            if (name := self._layout.tables[number].name) in changes:
                rows, values = changes[name]
                old, new = (own[rows.to(own.device)].to(rows.device) for own in (before._beside(self, number), ids))
                changes[name] = IdChanges(rows, values, new, old[(old != -1) & ~torch.isin(old, new)])
        return changes


def clear_(weight: Tensor, layout: PackedLayout) -> None:
    if layout.plain.dynamic:
        maps.clear_(_words(weight, layout), layout.plain)


def copy_ids_(weight: Tensor, layout: PackedLayout, module: TableModule) -> None:
    for number, ids in ({} if weight.is_meta or module.weight.is_meta else Snapshot(module).ids).items():
        maps.view(_words(weight, layout), layout.plain, number).records[:, 0] = ids
        ops.index_(layout.maps(weight), layout.plain, number)


def entries(weight: Tensor, layout: PackedLayout, number: int) -> dict[str, Tensor]:
    """What the table adds to a state dict."""
    if number not in layout.plain.dynamic:
        return {}
    return {MAP: MapLayout.of(layout.plain).words_of(_words(weight, layout), number)}


def residents(weight: Tensor, layout: PackedLayout, number: int) -> tuple[Tensor, Tensor]:
    """A table's ids, ascending, and the numbers of their rows."""
    if number in layout.plain.dynamic:
        return maps.residents(maps.view(_words(weight, layout), layout.plain, number))
    return (rows := torch.arange(layout.plain.tables[number].rows, device=weight.device)), rows


def match(
    found: checkpoint.Match, weight: Tensor, layout: PackedLayout, saved: dict[str, Any], prefix: str, assign: bool
) -> dict[int, Tensor]:
    """Adds to what `checkpoint.match` found, and gives the map of each dynamic table that is to be loaded."""
    chosen = {}
    for number, table in enumerate(layout.plain.tables):
        key, rows_key = prefix + checkpoint.key(table.name, MAP), prefix + checkpoint.key(table.name)
        if number not in layout.plain.dynamic:
            if key in saved:
                found.errors.append(f"{rows_key} has the rows of a dynamic table; load it into a DynamicTable")
            continue
        found.unexpected = [own for own in found.unexpected if own != key]
        found.missing += [] if key in saved else [key]
        if (key in saved) != (rows_key in saved):
            found.errors.append(f"table {table.name!r} is dynamic, so load {rows_key} and {key} together, or neither")
        elif key in saved:
            value, target = saved[key], None if assign and weight.is_meta else weight
            problem = checkpoint.shape_problem(key, value, entries(weight, layout, number)[MAP].shape)
            problem = problem or memory_problem(key, value, target)
            if problem or value.dtype != torch.int64:
                found.errors.append(problem or f"{key} must be torch.int64, got {value.dtype}; load it as it was saved")
            chosen[number] = value
    return chosen


def load_(weight: Tensor, layout: PackedLayout, chosen: dict[int, Tensor]) -> None:
    with torch.inference_mode(weight.is_inference()):
        for number, words in chosen.items():
            entries(weight, layout, number)[MAP].copy_(words)


def check_update(weight: Tensor, layout: PackedLayout, number: int, rows: Tensor, ids: Tensor | None) -> None:
    """An update must leave no id in two rows. This waits for the GPU."""
    table = layout.plain.tables[number]
    if (ids is None) == (number in layout.plain.dynamic):
        raise ValueError(
            f"table {table.name!r} is dynamic, so give the id that owns each row as ids, as RowTracker.take does"
            if ids is None
            else f"table {table.name!r} is no DynamicTable, so its rows have no ids; leave ids out"
        )
    if ids is None:
        return
    if not isinstance(ids, Tensor):
        raise TypeError(f"ids must be a tensor, got {type(ids).__name__}; wrap it in torch.tensor()")
    meta.check_owners(rows := rows.to(weight.device), ids := ids.to(weight.device), weight.device)
    if ((rows < 0) | (rows >= table.rows)).any():
        raise IndexError(f"rows has one that table {table.name!r} lacks; use numbers from 0 to {table.rows - 1}")
    real = ids[ids != -1]
    held = ops.rows_of(layout.maps(weight), layout.plain, number, real)
    if len(rows.unique()) < len(rows) or len(real.unique()) < len(real) or not torch.isin(held[held >= 0], rows).all():
        raise ValueError(
            f"this update would give an id of table {table.name!r} two rows, or a row two ids; "
            "apply all of a tracker's changes, whole and in order"
        )


@private.disable_dynamo
def update_(
    weight: Tensor, layout: PackedLayout, number: int, rows: Tensor, values: Tensor, ids: Tensor | None, packed: bool
) -> None:
    """Of any table of a module that has dynamic ones."""
    check_update(weight, layout, number, rows, ids)
    if ids is None:
        return update.write_rows(weight, rows, values, layout.spec, number, packed)
    write_ids(weight, rows, values, ids.to(weight.device), layout.spec, number, packed)


@operator("quantized_write_ids_", meta.write_ids, mutates=("weight",))
def write_ids(weight: Tensor, rows: Tensor, values: Tensor, ids: Tensor, spec: str, table: int, packed: bool) -> None:
    """`quantized_write_rows_` for a dynamic table, after `check_update`. Rows are empty as they change hands."""
    meta.write_ids(weight, rows, values, ids, spec, table, packed)
    layout, number = PackedLayout.of(spec), pin(table)
    rows, ids = rows.to(torch.int64).contiguous(), ids.to(torch.int64).contiguous()
    ops.assign_(layout.maps(weight), layout.plain, number, rows, ids, releases=True)
    update.write_table(weight, rows, values, spec, str(number), packed)
    ops.assign_(layout.maps(weight), layout.plain, number, rows, ids, releases=False)
