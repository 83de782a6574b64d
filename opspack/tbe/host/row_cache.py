"""The row cache of tables that live in host memory.

The cache is not part of any graph. The ops find it by the weight's address, and the weight's value is the host's copy
overlaid with the cache. Kernels look each row up in it as they run, so no result depends on what it holds.

A lookup changes the cache too. So every use of it holds its lock, and waits for the stream of the use before.
"""

import contextlib
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opspack.runtime import faults, private
from opspack.runtime.fields import Fields
from opspack.tbe import locks
from opspack.tbe.host import replacement
from opspack.tbe.kernels import arguments
from opspack.tbe.kernels.records import Lookups
from opspack.tbe.layout import Layout
from opspack.transfer import host_memory, rows

_NO_CACHE = contextlib.nullcontext()
_caches: weakref.WeakValueDictionary[int, "RowCache"] = weakref.WeakValueDictionary()


class CacheStats(NamedTuple):
    """Lookups whose row was cached as their forward began, those whose row was not, and rows that were evicted."""

    hits: int
    misses: int
    evictions: int


class _Plane(NamedTuple):
    """The weight or one optimizer state: flat on the host, and a row for each slot in the cache."""

    host: Tensor
    cached: Tensor


def find(weight: Tensor) -> "RowCache | None":
    if not _caches.data or type(weight) not in (Tensor, torch.nn.Parameter):  # type: ignore[attr-defined]
        return None
    found = _caches.get(weight.data_ptr())
    # Since it was made, its storage may have moved, or been mapped to another device.
    return found if found is not None and found.place == (weight.data_ptr(), weight.device) else None


def _all() -> list["RowCache"]:
    """Another thread may make one meanwhile, which iterating over the dictionary would not survive."""
    return [found for reference in _caches.valuerefs() if (found := reference()) is not None]


def flush_all() -> None:
    with private.hidden_from_modes():  # An exporter would trace the flush.
        for found in _all():
            found.flush()


def expect_writes(spec: str) -> None:
    """A gradient has been made dense, so something is about to write to tables, perhaps past their version counter."""
    for found in _all():
        if found.layout.spec == spec:
            found.empty()


def using(weight: Tensor) -> contextlib.AbstractContextManager["RowCache | None"]:
    """The weight's cache, if it has one, for the kernels that are queued inside the block."""
    cache = find(weight)
    return _NO_CACHE if cache is None else cache.turn()


class RowCache:
    @torch.inference_mode(False)  # It is written to in any mode.
    def __init__(self, layout: Layout, weight: Tensor, capacity: int, holds_states: bool) -> None:
        self.layout, self.holds_states, self._device = layout, holds_states, weight.device
        self.lock = locks.new()
        self._capacity = capacity = min(capacity, layout.total_rows)
        self._dims = sorted({table.dim for table in layout.tables})
        self._pitch = self._dims[-1] + -self._dims[-1] % 8  # So that every slot is aligned for any vector.
        self._slots = weight.new_full((layout.total_rows,), -1, dtype=torch.int32)
        self._owners = weight.new_full((capacity,), -1, dtype=torch.int64)
        self._stamps = weight.new_zeros(capacity, dtype=torch.int32)
        self._dirty = weight.new_zeros(capacity, dtype=torch.bool)
        self._counters = weight.new_zeros(4, dtype=torch.int64)
        tables = [layout.first_rows, layout.starts, [table.dim for table in layout.tables]]
        self._tables = torch.tensor([[own[number] for number in layout.order] for own in tables], device=self._device)
        self._weight = _Plane(weight.data, weight.new_empty(capacity, self._pitch))
        self._element_states: list[_Plane] = []
        self._row_states: list[_Plane] = []
        self._last: tuple[torch.cuda.Stream, torch.cuda.Event, bool] | None = None
        self._used = self._may_be_dirty = False
        self._lent = True  # From `empty` to the next lookup or update, the host's copy may be written to unseen.
        self._in_graph = False  # Replays use the cache with no word to this object.
        self._unfinished: list[Callable[[], None]] = []  # What must be queued before any other use. Each may repeat.
        self._watched = weight.detach(), host_memory.host_view(weight)  # Unlike `.data`, these see others' writes.
        self._watched_states: list[Tensor] = []
        self._version = self._current_version()
        self._record_use()
        _caches[weight.data_ptr()] = self

    @property
    def place(self) -> tuple[int, torch.device]:
        return self._weight.host.data_ptr(), self._device

    def fields(self) -> Fields:
        """`CachedRows` of `cache_view.h`."""
        return {
            "slots": self._slots,
            "dirty": self._dirty,
            "weight": self._weight.cached,
            "states": arguments.pair([plane.cached for plane in self._element_states]),
            "row_state": self._row_states[0].cached if self._row_states else None,
            "pitch": self._pitch,
        }

    @contextlib.contextmanager
    def turn(self) -> Iterator["RowCache"]:
        """The cache is this thread's inside the block, and has no stale row. Turns may be nested."""
        with self.lock:
            self.follow_outside_writes()
            with self.in_order():
                yield self

    def hold_states(self, element_states: Sequence[Tensor], row_states: Sequence[Tensor]) -> None:
        """Keeps an optimizer's states beside the weights, in place of any other's."""
        states = [*element_states, *row_states]
        with self.lock:
            held = [plane.host.data_ptr() for plane in self._element_states + self._row_states]
            if not self.holds_states or held == [state.data_ptr() for state in states]:
                return
            if self._in_graph:
                raise RuntimeError(
                    "a CUDA graph has captured this cached TableBatchedEmbedding with other optimizer state; "
                    "make the optimizer before the capture, or load the tables into a new module"
                )
            self.empty()
            with self.in_order(), torch.inference_mode(False):
                self._element_states = self._row_states = []  # Frees their memory first.
                self._watched_states = [*states, *map(host_memory.host_view, states)]
                self._version = self._current_version()
                self._element_states = [_Plane(s, s.new_empty(self._capacity, self._pitch)) for s in element_states]
                self._row_states = [_Plane(s, s.new_empty(self._capacity)) for s in row_states]

    def note_update(self) -> None:
        """The versions have risen for an update kernel, which is queued in this turn."""
        self._may_be_dirty, self._version = self._used, self._current_version()

    def admit(self, layout: Layout, lookups: Lookups, prefetching: bool = False) -> None:
        """Brings a batch's rows in, as far as they fit. A prefetch counts no hits or misses."""
        room = min(lookups.indices.shape[0], self._capacity)
        if room == 0:
            return
        self._used = True
        round_, *lists = replacement.new_round(self._device, room)
        state = {"slots": self._slots, "owners": self._owners, "stamps": self._stamps, "dirty": self._dirty}
        sized = {**state, "capacity": self._capacity, "counters": self._counters}
        request = replacement.Request(layout, lookups, sized, round_, lists, not prefetching)
        # They are noted first, so that after an interrupt the next turn makes whatever moves have been planned.
        self._note_moves(*lists)
        self._note_moves(*replacement.plan(self._device, request))
        self._finish()

    def prefetch(self, layout: Layout, lookups: Lookups) -> None:
        """It is only a hint, so it is dropped where it could not be ordered against a graph's replays."""
        with self.lock:
            if not self._in_graph or self._capturing():
                self._follow_versions()
                with self.in_order():
                    self.admit(layout, lookups, prefetching=True)

    def flush(self) -> None:
        """Writes changed rows back, and waits until the host has them. Its copy may then be read, but not written."""
        with self.lock:
            self._follow_versions()
            self._write_back()

    def empty(self) -> None:
        """Flushes, and forgets every row, so that the host's copy may be written to by any means."""
        with self.lock:
            self._lent = True
            self._write_back()
            if self._used:  # Or a loop over `table(name)` would clear a slot for every row, once for each table.
                with self.in_order():
                    self._unfinished = [self._forget]
                    self._finish()
                host_memory.wait_for(self._device)  # A graph may be replayed on any stream.
                self._used = self._in_graph

    def stats(self) -> CacheStats:
        with self.in_order():
            return CacheStats(*self._counters[1:].tolist())

    def _capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _note_moves(self, incoming: replacement.Moves, outgoing: replacement.Moves) -> None:
        self._unfinished = [lambda: self._move(rows.PUT, outgoing), lambda: self._move(rows.SELECT, incoming)]

    def _move(self, kind: str, moves: replacement.Moves) -> None:
        for host, indices, cached in self._copies(moves.rows):
            dst, src = (host, cached) if kind == rows.PUT else (cached, host)
            # Random rows move no faster on more multiprocessors, which only spread the addresses in flight.
            rows.copy_rows(kind, dst, indices, src, moves.span[1:], rows.DEFAULT_PIPELINE_SMS, positions=moves.slots)

    def _write_back(self) -> None:
        if self._in_graph:
            host_memory.wait_for(self._device)
        if self._used:
            with self.in_order():
                for host, indices, cached in self._copies(torch.where(self._dirty, self._owners, -1)):
                    rows.copy_rows(rows.PUT, host, indices, cached)
                self._dirty.zero_()
        self._may_be_dirty = False
        host_memory.wait_for(self._device)

    def _forget(self) -> None:
        self._slots.fill_(-1)
        self._owners.fill_(-1)
        self._stamps.zero_()

    def _finish(self) -> None:
        while self._unfinished:
            self._unfinished[0]()
            del self._unfinished[0]

    def _current_version(self) -> int:
        return sum(
            private.version(tensor) for tensor in (*self._watched, *self._watched_states) if not tensor.is_inference()
        )

    def follow_outside_writes(self) -> None:
        """Leaves no row that a write to the weight or its state, as by a stock optimizer, has made stale."""
        with self.lock:
            self._follow_versions()
            if self._lent and self._used and not self._in_graph and not self._capturing():
                with self.in_order():  # These rows were prefetched, perhaps by another thread, before such a write.
                    for host, indices, cached in self._copies(torch.where(self._dirty, -1, self._owners)):
                        rows.copy_rows(rows.SELECT, cached, indices, host)
            self._lent = False

    def _follow_versions(self) -> None:
        version, overwrites = self._current_version(), self._may_be_dirty
        if version == self._version:
            return
        if not self._capturing():
            self.empty()  # This also waits for the write, which may be on another stream.
        elif self._used:
            raise RuntimeError(
                "the tables of a cached TableBatchedEmbedding were written to since its last call, and a CUDA graph "
                "cannot empty the cache; call flush() before the capture"
            )
        self._version = version
        if overwrites:
            warnings.warn(
                "the weight or optimizer state of a cached TableBatchedEmbedding was written to while the cache held "
                "newer rows, which overwrite that change; call flush() first, or write through a fresh table(name)",
                RuntimeWarning,
                stacklevel=2,
            )

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        """One thread at a time queues work on the cache, and it runs in that order, whatever its streams.

        Other work overlaps with it. Blocks may be nested.
        """
        faults.poll_gpus()
        with self.lock:
            self._in_graph |= self._capturing()
            self._await_last_use()
            try:
                with faults.postponed():
                    self._finish()
                    yield
            finally:
                self._record_use()

    def _record_use(self) -> None:
        if self._device.type == "cuda":
            stream = torch.cuda.current_stream(self._device)
            self._last = stream, stream.record_event(), self._capturing()

    def _await_last_use(self) -> None:
        if self._last is None:
            return
        stream, (other, event, captured) = torch.cuda.current_stream(self._device), self._last
        # A graph can neither wait for work outside it nor be waited for. Its capture begins with a synchronise.
        if other == stream or captured != self._capturing():
            return
        if captured:
            with torch.cuda.stream(other):
                if not self._capturing():  # That was another graph.
                    return
        stream.wait_event(event)

    def _copies(self, global_rows: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each masked copy that moves `global_rows`: the host's rows, the indices into them, and the cache's."""
        trained_rows = global_rows
        if self.layout.trained_rows < self.layout.total_rows:  # Frozen tables have no state.
            trained_rows = torch.where(global_rows < self.layout.trained_rows, global_rows, -1)
        for host, cached in self._row_states if self.layout.trained else ():
            yield host, trained_rows, cached
        planes = [self._weight, *self._element_states]
        if trained_rows is global_rows:
            yield from self._row_copies(planes, global_rows)
        else:
            yield from self._row_copies(planes[:1], global_rows)
            yield from self._row_copies(planes[1:], trained_rows)

    def _row_copies(self, planes: list[_Plane], global_rows: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        if len(self._dims) == 1:  # The tables lie back to back.
            for host, cached in planes:
                if len(host):
                    yield host.view(-1, self._dims[0]), global_rows, cached[:, : self._dims[0]]
            return
        tables = (torch.searchsorted(self._tables[0], global_rows, right=True) - 1).clamp_(min=0)
        first_rows, starts, dims = self._tables[:, tables]
        elements = starts + (global_rows - first_rows) * dims
        for dim in self._dims:
            # A row of this width starts at a multiple of `step`, so it is one of these overlapping windows.
            step = math.gcd(dim, 64)
            indices = torch.where((dims == dim) & (global_rows >= 0), elements // step, -1)
            for host, cached in planes:
                if len(host) >= dim:
                    yield host.unfold(0, dim, step), indices, cached[:, :dim]
