"""Fake kernels of the ops of dynamic tables."""

import torch
from torch import Tensor

from opspack.meta import tbe
from opspack.meta.tbe import _FLOAT32, _INT32, _expect, _expect_contiguous
from opspack.tbe.dynamic.layout import MapLayout
from opspack.tbe.layout import RAW_COLUMNS, Layout

MODES = {
    "train": "a located batch, in which an id with no row reads as its initial values",
    "evaluate": "a located batch, in which it is padding",
    "read": "the rows alone, for a lookup with no gradient; such an id is padding",
}


def check_maps(maps: Tensor, layout: Layout, device: torch.device) -> None:
    if not layout.dynamic:
        raise ValueError("spec has no dynamic table; pass its ids to the lookup as they are")
    _expect("maps", maps, (torch.int64,), (MapLayout.of(layout).size,), device)
    _expect_contiguous(maps=maps)


def find(maps: Tensor, indices: Tensor, offsets: Tensor, spec: str, mode: str) -> Tensor:
    layout = Layout.of(spec)
    if mode not in MODES:
        raise ValueError(f"mode must be one of {list(MODES)}, got {mode!r}")
    check_maps(maps, layout, maps.device)
    count = tbe._length("indices", indices, maps.device)
    tbe.output_shape(layout, indices, offsets, None, maps.device)
    return maps.new_empty((count,) if mode == "read" else (3, count), dtype=torch.int32)


def resolved(entries: Tensor, scales: Tensor, segments: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    tbe._check_sorted([entries, scales, segments], len(layout.tables), entries.device, RAW_COLUMNS)
    return entries.new_empty((entries.shape[0], 2)), scales.new_empty(scales.shape), segments.new_empty(segments.shape)


def admit(
    maps: Tensor, entries: Tensor, scales: Tensor, segments: Tensor, spec: str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    layout = Layout.of(spec)
    check_maps(maps, layout, entries.device)
    lookups = resolved(entries, scales, segments, layout)
    return *lookups, entries.new_empty(entries.shape[0]), entries.new_empty((len(layout.tables), 4))


def start(
    weight: Tensor,
    element_states: list[Tensor],
    row_states: list[Tensor],
    maps: Tensor,
    admitted: list[Tensor],
    spec: str,
    initial_state: float,
) -> None:
    layout, device = Layout.of(spec), weight.device
    tbe.check_weight(weight, layout)
    check_maps(maps, layout, device)
    rows, outcomes = admitted
    _expect("admitted rows", rows, _INT32, (None,), device)
    _expect("outcomes", outcomes, _INT32, (len(layout.tables), 4), device)
    _expect_contiguous(rows=rows, outcomes=outcomes)
    for states, size in (element_states, layout.trained_numel), (row_states, layout.trained_rows):
        for state in states:
            _expect("state", state, _FLOAT32, (size,), device)
            _expect_contiguous(state=state)
