"""The state dict of FBGEMM's training module.

Each family of tensors (`weights`, `momentum1`, `momentum2`) lies back to back in the flat buffers `<family>_dev`,
`_host` and `_uvm`. `<family>_placements` and `<family>_offsets` say, for each feature, where its table's part is.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opspack.compat.enums import EmbeddingLocation
from opspack.tbe.host import placement

FAMILIES = ("weights", "momentum1", "momentum2")
BUFFERS = {
    EmbeddingLocation.DEVICE: "dev",
    EmbeddingLocation.HOST: "host",
    EmbeddingLocation.MANAGED: "uvm",
    EmbeddingLocation.MANAGED_CACHING: "uvm",
}
SUFFIXES = ("dev", "host", "uvm", "offsets", "placements")

CACHE_KEYS = (
    *("cache_hash_size_cumsum", "cache_index_table_map", "cache_miss_counter"),
    *("lxu_cache_locking_counter", "lxu_cache_state", "lxu_state"),
    *("uvm_cache_stats", "local_uvm_cache_stats"),
)
"""FBGEMM also saves these if it has a cache."""


class Family(NamedTuple):
    """For each table, the flat tensor that holds its part, and where that part is."""

    flats: Sequence[Tensor]
    starts: Sequence[int]
    shapes: Sequence[tuple[int, ...]]
    placements: list[EmbeddingLocation]

    def views(self) -> list[Tensor]:
        """A cache empties when its tensor's version rises, so `MANAGED` tables, never cached, have their own."""
        views = []
        for flat, start, shape, location in zip(*self, strict=True):
            view = flat[start : start + math.prod(shape)].view(shape)
            views.append(view.data if location == EmbeddingLocation.MANAGED else view)
        return views

    def _tables_in(self, suffix: str) -> list[int]:
        return [table for table, placement in enumerate(self.placements) if BUFFERS[placement] == suffix]

    def buffer(self, suffix: str) -> Tensor:
        """The live tensor that holds the tables which FBGEMM would keep in this buffer."""
        tables = self._tables_in(suffix)
        return self.flats[tables[0]] if tables else self.flats[0].new_empty(0)

    def save(self, features: Sequence[int]) -> dict[str, Tensor]:
        """By suffix. A buffer is a live view if the tables are back to back already, and else a copy.

        Tables in host memory are copied there, since the device may have no room for them.
        """
        sizes, buffers = [math.prod(shape) for shape in self.shapes], {}
        starts: dict[int, int] = {}
        for suffix in SUFFIXES[:3]:
            tables, flat = self._tables_in(suffix), self.buffer(suffix)
            *firsts, total = accumulate([0, *(sizes[table] for table in tables)])
            starts.update(zip(tables, firsts, strict=True))
            if total != flat.numel() or firsts != [self.starts[table] for table in tables]:
                stored = placement.on_host(flat)
                flat = torch.cat([stored[self.starts[table] :][: sizes[table]] for table in tables])
            buffers[suffix] = flat
        placements = [int(self.placements[table]) for table in features]
        return {
            **buffers,
            "offsets": self.flats[0].new_tensor([starts[table] for table in features], dtype=torch.int64),
            "placements": self.flats[0].new_tensor(placements, dtype=torch.int32),
        }

    def find(self, name: str, saved: Mapping[str, Any], features: Sequence[int]) -> list[Tensor]:
        """What `saved` holds for each view, wherever it was placed."""
        starts, placements = saved[f"{name}_offsets"].tolist(), saved[f"{name}_placements"].tolist()
        if not len(starts) == len(placements) == len(features):
            raise ValueError(f"{name}_offsets is for {len(starts)} features, not {len(features)}")
        found = []
        for view, feature in zip(self.views(), _first_features(features), strict=True):
            key = f"{name}_{BUFFERS.get(placements[feature])}"
            part = saved.get(key, view[:0]).detach().flatten()[starts[feature] :][: view.numel()]
            if part.numel() != view.numel() or not part.is_floating_point():
                raise ValueError(f"{key} has no {list(view.shape)} floats from element {starts[feature]} on")
            found.append(part.view(view.shape))
        return found


def _first_features(features: Sequence[int]) -> list[int]:
    firsts = {table: feature for feature, table in reversed(list(enumerate(features)))}
    return [firsts[table] for table in range(len(firsts))]


def overlay_cache(tables: list[Tensor], saved: Mapping[str, Any], features: Sequence[int]) -> None:
    """A module that was saved without `flush()` has its newest rows in the cache only."""
    if not {"lxu_cache_weights", "lxu_cache_state", "cache_hash_size_cumsum"} <= saved.keys():
        return
    owners, rows, firsts = (
        saved["lxu_cache_state"].flatten(),
        saved["lxu_cache_weights"],
        saved["cache_hash_size_cumsum"],
    )
    for table, feature in zip(tables, _first_features(features), strict=True) if rows.numel() else ():
        if (first := int(firsts[feature])) >= 0:
            own = (owners >= first) & (owners < first + len(table))
            table[(owners[own] - first).to(table.device)] = rows[own, : table.shape[1]].to(table)
