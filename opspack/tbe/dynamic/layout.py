"""Where the maps of a module's dynamic tables lie in its one int64 tensor. `csrc/tbe/dynamic/map.h` describes a map."""

import functools
import hashlib
import math
from typing import NamedTuple

import torch
from torch import Tensor

from opspack.runtime import descriptors
from opspack.runtime.sources import constants
from opspack.tbe.layout import MAX_ROWS, DynamicTable, Layout, Table, make_spec

C = constants("tbe/dynamic/admit.h")
FRESH = C.kFresh
STAMP_MASK = (1 << C.kStampBits) - 1

_NEVER = 2**62
_LEAST_SIGHTING_BUCKETS = 2**14  # Candidates outnumber a small table's rows.
_SHAPE = descriptors.Record(
    "tbe/dynamic/shape.h",
    "MapShape",
    **{"start": "q", "ttl": "q", "key": "q", "rows": "I", "row_mask": "I", "buckets": "I", "sighting_buckets": "I"},
    **{"unit": "f", "min_count": "i", "lfu": "i", "frozen": "i"},
)


def key_of(table: DynamicTable) -> int:
    digest = hashlib.blake2b(f"{table.seed}:{table.name}".encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def unit_of(table: DynamicTable) -> float:
    mantissa, exponent = math.frexp(table.init_scale)
    return math.ldexp(math.floor(mantissa * 128), exponent - 7 - 16)


def ttl_of(table: DynamicTable) -> int:
    return table.ttl or _NEVER


def row_mask(table: DynamicTable) -> int:
    return (1 << table.rows.bit_length()) - 1


def _buckets(table: DynamicTable) -> int:
    return -(-table.rows // C.kRowsInBucket)


def _sighting_buckets(table: DynamicTable) -> int:
    return max(table.rows // (2 * C.kWays), _LEAST_SIGHTING_BUCKETS) if table.min_count > 1 else 0


def _sizes(table: DynamicTable) -> list[int]:
    """The words of the counters, the records, the index and the sightings."""
    return [C.kCounters, 2 * (table.rows + table.rows % 2), 4 * _buckets(table), C.kWays * _sighting_buckets(table)]


class Map(NamedTuple):
    """Views of one table's words."""

    table: DynamicTable
    counters: Tensor
    records: Tensor  # [rows, 2]: the id, and its score.
    buckets: Tensor  # [buckets, 4]. They follow from the records.
    sightings: Tensor  # [buckets, ways]

    def live(self) -> Tensor:
        """Which rows hold an id that has not expired."""
        ids, scores = self.records.unbind(1)
        return (ids != -1) & ((scores & STAMP_MASK) + ttl_of(self.table) > self.counters[C.kClock])


class MapLayout:
    """Get one from `MapLayout.of(layout)`."""

    def __init__(self, layout: Layout) -> None:
        self.tables, self.size = layout.dynamic, 0
        self._starts: dict[int, int] = {}
        for number, table in self.tables.items():
            self._starts[number], self.size = self.size, self.size + sum(_sizes(table))
        self.counts_sightings = any(table.min_count > 1 for table in self.tables.values())
        self.shapes = b"".join(map(self._shape, range(len(layout.tables))))
        rows = [table.rows for table in layout.tables]
        self.by_row = _sort_layout(rows)
        self.by_leader = _sort_layout([MAX_ROWS if number in self.tables else own for number, own in enumerate(rows)])

    @staticmethod
    @functools.cache
    def of(layout: Layout) -> "MapLayout":
        return MapLayout(layout) if layout.owner is layout else MapLayout.of(layout.owner)

    def _shape(self, number: int) -> bytes:
        if (table := self.tables.get(number)) is None:
            return _SHAPE.pack(**dict.fromkeys(_SHAPE.fields, 0))
        return _SHAPE.pack(
            start=self._starts[number],
            ttl=ttl_of(table),
            key=key_of(table),
            rows=table.rows,
            row_mask=row_mask(table),
            buckets=_buckets(table),
            sighting_buckets=_sighting_buckets(table),
            unit=unit_of(table),  # type: ignore[arg-type]
            min_count=table.min_count,
            lfu=table.eviction == "lfu",
            frozen=not table.trainable,
        )

    def words_of(self, words: Tensor, number: int) -> Tensor:
        """A table's part of `words`, which may be given as bytes."""
        # In inference mode, a view of another dtype would not share the version counter.
        words = words if words.dtype == torch.int64 else words.view(torch.int64)
        return words.narrow(0, self._starts[number], sum(_sizes(self.tables[number])))

    def view(self, words: Tensor, number: int) -> Map:
        table = self.tables[number]
        counters, records, buckets, sightings = self.words_of(words, number).split(_sizes(table))
        return Map(table, counters, records.view(-1, 2)[: table.rows], buckets.view(-1, 4), sightings.view(-1, C.kWays))


def _sort_layout(rows: list[int]) -> Layout:
    """That of a batch with one bag for each table."""
    tables = [Table(str(number), own, 1) for number, own in enumerate(rows)]
    return Layout.of(make_spec(tables, None, pooling="none", kernel="auto", bounds="ignore"))
