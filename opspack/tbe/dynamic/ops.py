"""The ops of dynamic tables. `maps` is a module's one int64 tensor, which `layout.py` lays out."""

import contextlib
from collections.abc import Container

import torch
from torch import Tensor

from opspack.meta import dynamic as meta
from opspack.runtime import graphs, private
from opspack.runtime.dispatch import Backends
from opspack.runtime.operators import operator
from opspack.runtime.plans.recorder import planned
from opspack.tbe import locks
from opspack.tbe.dynamic import kernels, reference
from opspack.tbe.dynamic.faults import records_problem
from opspack.tbe.dynamic.kernels import Admitted, NewRows, Owners
from opspack.tbe.dynamic.layout import MapLayout
from opspack.tbe.host import row_cache
from opspack.tbe.kernels import cpu, cuda
from opspack.tbe.kernels import reference as plain_reference
from opspack.tbe.kernels.records import Lookups, Sorted
from opspack.tbe.layout import Layout

_find = Backends(kernels.find_on_cuda, kernels.find_on_cpu, reference.find)
_admit = Backends(kernels.admit_on_cuda, kernels.admit_on_cpu, reference.admit)
_start = Backends(kernels.start_on_cuda, kernels.start_on_cpu, reference.start)
_assign = Backends(kernels.assign_on_cuda, kernels.assign_on_cpu, reference.assign)
_sort = Backends(cuda.sort, cpu.sort, plain_reference.sort)

_INDEXED = "_opspack_indexed"
"""Set on a module's maps, to the version at which their indexes last matched their records."""
_indexing = locks.new()


def note_indexed(maps: Tensor) -> None:
    setattr(maps, _INDEXED, 0 if maps.is_inference() else private.version(maps))


def is_indexed(maps: Tensor) -> bool:
    return not hasattr(maps, _INDEXED) or maps.is_inference() or getattr(maps, _INDEXED) == private.version(maps)


def follow_writes(maps: Tensor, layout: Layout, replaced: Container[int] = ()) -> None:
    """Builds the indexes again if something has written to the records, as a load into a live state dict does.

    Outside a capture, it first checks them as a load would. It leaves out tables that are about to be `replaced`.
    """
    if is_indexed(maps):
        return
    with _indexing:
        for number in () if is_indexed(maps) or maps.is_meta else layout.dynamic:
            if number in replaced:
                continue
            own = MapLayout.of(layout).view(maps, number)
            given = {"records": own.records, "counters": own.counters}
            key = f"tables.{own.table.name}.records"
            if not graphs.capture_id(maps.device) and (problem := records_problem(key, given)):
                raise RuntimeError(f"a write has spoilt a dynamic table, whose ids cannot be averaged: {problem}")
            index_(maps, layout, number)
        note_indexed(maps)


@operator("dynamic_find", meta.find, pure=False)
def find(maps: Tensor, indices: Tensor, offsets: Tensor, spec: str, mode: str) -> Tensor:
    """Turns a batch's ids into the `indices` of `tbe_lookup`. It only reads. `meta.MODES` describes the modes."""
    follow_writes(maps, Layout.of(spec))
    return _find_rows(maps, indices, offsets, spec, mode)


@planned
def _find_rows(maps: Tensor, indices: Tensor, offsets: Tensor, spec: str, mode: str) -> Tensor:
    result = meta.find(maps, indices, offsets, spec, mode)
    _find(maps.device, Layout.of(spec), maps, Lookups.of(indices, offsets, None), mode == "train", result)
    return result


def _resolve(layout: Layout, maps: Tensor | None, raw: Sorted, admitted: Admitted | None, result: Sorted) -> None:
    count, own = raw.entries.shape[0], MapLayout.of(layout)
    rows, sources, offsets = (raw.entries.new_empty(size) for size in (count, count, len(layout.tables) + 1))
    batch = Lookups(rows, offsets, raw.scales if raw.scales.numel() else None, sources=sources)
    _admit(rows.device, layout, maps, raw, batch, admitted)
    _sort(rows.device, own.by_leader if maps is None else own.by_row, batch, result)


def group(layout: Layout, raw: Sorted) -> Sorted:
    """A launcher that sorts raw entries by id, so that their norm can be taken. Their rows are no table's."""
    result = Sorted(*meta.resolved(*raw, layout))
    _resolve(layout, None, raw, None, result)
    return result


@operator("dynamic_admit_", meta.admit, mutates=("maps",))
def admit_(
    maps: Tensor, entries: Tensor, scales: Tensor, segments: Tensor, spec: str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Admits and evicts for one step. Gives the raw entries as a `Sorted`, and then the two tensors of `Admitted`."""
    result = meta.admit(maps, entries, scales, segments, spec)
    _resolve(Layout.of(spec), maps, Sorted(entries, scales, segments), Admitted(*result[3:]), Sorted(*result[:3]))
    return result


@operator("dynamic_start_", meta.start, mutates=("weight", "element_states", "row_states"), pure=False)
def start_(
    weight: Tensor,
    element_states: list[Tensor],
    row_states: list[Tensor],
    maps: Tensor,
    admitted: list[Tensor],
    spec: str,
    initial_state: float,
) -> None:
    """Gives the rows that were `admitted` their initial values and states, and warns of refusals."""
    rows = row_cache.find(weight)
    with rows.in_order() if rows else contextlib.nullcontext():
        _start_rows(weight, element_states, row_states, maps, admitted, spec, initial_state, rows)


@planned
def _start_rows(
    weight: Tensor,
    element_states: list[Tensor],
    row_states: list[Tensor],
    maps: Tensor,
    admitted: list[Tensor],
    spec: str,
    initial_state: float,
    rows: row_cache.RowCache | None,
) -> None:
    meta.start(weight, element_states, row_states, maps, admitted, spec, initial_state)
    target = NewRows(weight, element_states, row_states[0] if row_states else None, initial_state)
    _start(weight.device, Layout.of(spec), maps, Admitted(*admitted), target, rows)


# These launchers also take the bytes of a served module's maps.


def index_(maps: Tensor, layout: Layout, table: int) -> None:
    """Builds a table's index from its records."""
    MapLayout.of(layout).view(maps.data, table).buckets.zero_()
    _assign(maps.device, layout, maps, table, None)


def assign_(maps: Tensor, layout: Layout, table: int, rows: Tensor, ids: Tensor, releases: bool) -> None:
    """Gives distinct `rows` to `ids`, which no other row keeps. With `releases`, it only frees those that change."""
    _assign(maps.device, layout, maps, table, Owners(rows, ids, releases))


def with_rows(maps: Tensor, layout: Layout, lookups: Lookups) -> Lookups:
    """The batch with each id's row in its place, or -1."""
    rows = lookups.indices.new_empty(lookups.indices.shape, dtype=torch.int32)
    _find(maps.device, layout, maps, lookups, False, rows)
    return lookups._replace(indices=rows)


def rows_of(maps: Tensor, layout: Layout, table: int, ids: Tensor) -> Tensor:
    """The int64 row of each of a vector of one table's ids, or -1."""
    lookups = Lookups.of(ids, torch.tensor([0, len(ids)], device=maps.device), None)
    return with_rows(maps, Layout.of(layout.call_of(table)), lookups).indices.long()
