"""Launches the kernels of `csrc/tbe/dynamic`. Nothing here waits for the GPU."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from opspack.runtime import cpu, cuda, faults
from opspack.runtime.fields import Fields
from opspack.runtime.integers import ceil_div
from opspack.runtime.sources import Define, constants
from opspack.tbe.dynamic.faults import first_refusal_code
from opspack.tbe.dynamic.layout import C, MapLayout
from opspack.tbe.kernels import arguments
from opspack.tbe.kernels.cuda import Workspace
from opspack.tbe.kernels.records import Cache, Lookups, Sorted
from opspack.tbe.layout import Layout

_FIND, _LIST, _ADMIT, _START, _ASSIGN = (
    constants(f"tbe/dynamic/{name}.cu") for name in ("find", "list", "admit", "start", "assign")
)
_ADMISSION = ("touch", "judge", "rank", "count", "choose", "give", "follow")
_WORK_BYTES = 32


class Admitted(NamedTuple):
    """The rows that a step has given out, as `new_rows` and `outcomes` of `admit.h`."""

    rows: Tensor  # int32 [entries]
    outcomes: Tensor  # int32 [tables, 4]


class NewRows(NamedTuple):
    """What `start` writes to."""

    weight: Tensor
    element_states: list[Tensor]
    row_state: Tensor | None
    initial_state: float


class Owners(NamedTuple):
    """As in `assign.h`."""

    rows: Tensor
    ids: Tensor
    releases: bool


def _maps(layout: Layout, words: Tensor | None, device: torch.device) -> Fields:
    if words is not None and words.data_ptr() % 16:
        raise ValueError(f"the maps start {words.data_ptr() % 16} bytes past a multiple of 16; clone() their tensor")
    return {"shapes": arguments.shapes_address(layout, device), "words": words}


def _find(layout: Layout, words: Tensor, lookups: Lookups, training: bool, result: Tensor) -> tuple[Fields, Fields]:
    fields = arguments.lookup_fields(layout, lookups, reporting=True)
    types = {"INDEX": lookups.indices.dtype, "OFFSET": lookups.offsets.dtype}
    macros = {**types, "LOCATED": result.ndim == 2, "TRAINING": training}
    return {**fields, "maps": _maps(layout, words, words.device), "result": result}, macros


def find_on_cpu(layout: Layout, words: Tensor, lookups: Lookups, training: bool, result: Tensor) -> None:
    fields, macros = _find(layout, words, lookups, training, result)
    cpu.kernel("tbe/dynamic/find.cpp", "dynamic_find", fields, **macros)()


def find_on_cuda(layout: Layout, words: Tensor, lookups: Lookups, training: bool, result: Tensor) -> None:
    fields, macros = _find(layout, words, lookups, training, result)
    kernel = cuda.kernel(words.device, "tbe/dynamic/find.cu", "dynamic_find", fields, **macros)
    kernel(ceil_div(lookups.indices.shape[0], _FIND.kThreads), _FIND.kThreads)


def _list(layout: Layout, lookups: Lookups, result: Sorted) -> tuple[Fields, dict[str, Define]]:
    places = result.segments.new_empty(len(layout.sorted_features) + 1)
    fields = {**arguments.lookup_fields(layout, lookups, reporting=False), **arguments.sorted_fields(result)}
    return {**fields, "places": places}, arguments.sort_macros(layout, lookups)


def list_on_cpu(layout: Layout, lookups: Lookups, result: Sorted) -> None:
    fields, macros = _list(layout, lookups, result)
    cpu.kernel("tbe/dynamic/list.cpp", "dynamic_list", fields, **macros)()


def list_on_cuda(layout: Layout, lookups: Lookups, result: Sorted) -> None:
    fields, macros = _list(layout, lookups, result)
    place, write = (
        cuda.kernel(result.entries.device, "tbe/dynamic/list.cu", name, fields, **macros)
        for name in ("dynamic_list_place", "dynamic_list")
    )
    place(1, _LIST.kThreads)
    write(ceil_div(result.entries.shape[0], _LIST.kThreads * _LIST.kItems), _LIST.kThreads)


class _Admission:
    """`AdmitArgs` of `admit.h`, and its workspace. Without `words` and `admitted`, entries are only grouped by id."""

    def __init__(self, layout: Layout, words: Tensor | None, raw: Sorted, batch: Lookups, admitted: Admitted | None):
        count, tables, admits = raw.entries.shape[0], len(layout.tables), int(admitted is not None)
        self.tiles = count // C.kTile + tables
        self._zeroed = Workspace(
            raw.entries,
            work=_WORK_BYTES * tables,
            histograms=4 * C.kRanks * tables * admits,
            leaders=8 * count,
            tallies=8 * count * (admits * MapLayout.of(layout).counts_sightings),
        )
        self._zeroed.memory.zero_()
        ranks = 2 * (C.kWindowFactor * count + C.kLeastWindow * tables) * admits
        self._rest = Workspace(
            raw.entries, slots=4 * count, waiting=4 * count * admits, ranks=ranks, tile_counts=8 * self.tiles
        )
        self.fields = {
            "maps": _maps(layout, words, raw.entries.device),
            "table_count": tables,
            "entries": raw.entries,
            "segments": raw.segments,
            "rows": batch.indices,
            "sources": batch.sources,
            "offsets": batch.offsets,
            "new_rows": None if admitted is None else admitted.rows,
            "outcomes": None if admitted is None else admitted.outcomes,
            **self._zeroed.regions,
            **self._rest.regions,
        }


def admit_on_cpu(layout: Layout, words: Tensor | None, raw: Sorted, batch: Lookups, admitted: Admitted | None) -> None:
    own = _Admission(layout, words, raw, batch, admitted)
    cpu.kernel("tbe/dynamic/admit.cpp", "dynamic_group" if admitted is None else "dynamic_admit", own.fields)()


def admit_on_cuda(layout: Layout, words: Tensor | None, raw: Sorted, batch: Lookups, admitted: Admitted | None) -> None:
    own, names = _Admission(layout, words, raw, batch, admitted), ("meet", "group") if admitted is None else _ADMISSION
    phases = [cuda.kernel(raw.entries.device, "tbe/dynamic/admit.cu", f"dynamic_{name}", own.fields) for name in names]
    for phase in phases:
        phase(own.tiles, _ADMIT.kThreads)


def _start(
    layout: Layout, words: Tensor, admitted: Admitted, target: NewRows, cache: Cache | None
) -> tuple[Fields, dict[str, Define]]:
    fields = {
        "layout": arguments.layout_fields(layout, words.device),
        "maps": _maps(layout, words, words.device),
        "new_rows": admitted.rows,
        "outcomes": admitted.outcomes,
        "weight": target.weight,
        "states": arguments.pair(target.element_states),
        "row_state": target.row_state,
        "initial_state": struct.unpack("q", struct.pack("d", target.initial_state))[0],
        "warnings": faults.slot(words.device, warning=True),
        "first_code": first_refusal_code(layout),
        **arguments.cache_fields(cache),
    }
    return fields, {"WEIGHT": target.weight.dtype, "CACHED": cache is not None}


def start_on_cpu(layout: Layout, words: Tensor, admitted: Admitted, target: NewRows, cache: Cache | None) -> None:
    fields, macros = _start(layout, words, admitted, target, cache)
    cpu.kernel("tbe/dynamic/start.cpp", "dynamic_start", fields, **macros)()


def start_on_cuda(layout: Layout, words: Tensor, admitted: Admitted, target: NewRows, cache: Cache | None) -> None:
    fields, macros = _start(layout, words, admitted, target, cache)
    kernel = cuda.kernel(words.device, "tbe/dynamic/start.cu", "dynamic_start", fields, **macros)
    kernel(admitted.rows.shape[0] // _START.kStartTile + len(layout.tables), _START.kThreads)


def _assign(layout: Layout, words: Tensor, table: int, owners: Owners | None) -> Fields:
    count = layout.tables[table].rows if owners is None else owners.rows.shape[0]
    given = dict.fromkeys(Owners._fields) if owners is None else owners._asdict()
    return {"maps": _maps(layout, words, words.device), "table": table, "count": count, **given}


def assign_on_cpu(layout: Layout, words: Tensor, table: int, owners: Owners | None) -> None:
    cpu.kernel("tbe/dynamic/assign.cpp", "dynamic_assign", _assign(layout, words, table, owners))()


def assign_on_cuda(layout: Layout, words: Tensor, table: int, owners: Owners | None) -> None:
    fields = _assign(layout, words, table, owners)
    kernel = cuda.kernel(words.device, "tbe/dynamic/assign.cu", "dynamic_assign", fields)
    kernel(ceil_div(fields["count"], _ASSIGN.kThreads), _ASSIGN.kThreads)
