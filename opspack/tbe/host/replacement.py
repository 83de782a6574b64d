"""Runs the kernels of `csrc/tbe/cache_replace.h`, which decide what enters and leaves the row cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opspack.meta.tbe import empty_sorted_for
from opspack.runtime import cpu, cuda
from opspack.runtime.dispatch import Backends
from opspack.runtime.fields import Fields
from opspack.runtime.integers import ceil_div
from opspack.runtime.sources import constants
from opspack.tbe.kernels import arguments
from opspack.tbe.kernels import cuda as embedding_kernels
from opspack.tbe.kernels.records import Lookups, Sorted
from opspack.tbe.layout import Layout, Table, make_spec

KEY_BITS = 20  # Two passes of the sort.
_C, _ORDER = constants("tbe/cache.cu"), constants("tbe/cache_order.cu")
_KEYS = Layout.of(make_spec([Table("keys", 1 << KEY_BITS, 1)], None, pooling="none", kernel="auto", bounds="ignore"))


class Moves(NamedTuple):
    """Rows, counted over all tables, and their slots. `span` holds 0 and how many there are; later rows are 0."""

    rows: Tensor
    slots: Tensor
    keys: Tensor
    span: Tensor


def new_round(device: torch.device, room: int) -> tuple[Tensor, Moves, Moves]:
    """`Round`, and empty lists of incoming and of outgoing moves."""
    round_ = torch.zeros(_C.kRoundWords, dtype=torch.int64, device=device)
    incoming, outgoing = (
        Moves(round_.new_zeros(room), round_.new_empty(room), round_.new_empty(room, dtype=torch.int32), span)
        for span in (round_[:2], round_[2:4])
    )
    return round_, incoming, outgoing


class Request(NamedTuple):
    layout: Layout
    lookups: Lookups
    state: dict[str, Any]  # The cache's own part of `CacheArgs`.
    round_: Tensor
    lists: list[Moves]
    counting: bool

    def fields(self) -> Fields:
        incoming, outgoing = ({"rows": own.rows, "slots": own.slots, "keys": own.keys} for own in self.lists)
        return {
            **arguments.lookup_fields(self.layout, self.lookups, reporting=False),
            **self.state,
            "round": self.round_,
            "incoming": incoming,
            "outgoing": outgoing,
            "room": len(self.lists[0].rows),
            "key_shift": max(self.layout.total_rows.bit_length() - KEY_BITS, 0),
            "counting": self.counting,
        }

    def macros(self) -> dict[str, torch.dtype]:
        return {"INDEX": self.lookups.indices.dtype, "OFFSET": self.lookups.offsets.dtype}


def _blocks(device: torch.device, items: int, threads: int) -> int:
    return min(ceil_div(items, threads), 8 * cuda.multiprocessors(device))


def _orderer(moves: Moves) -> Callable[[], Moves]:
    """Gets the kernels that put `moves` in address order, and returns what queues them."""
    device, order = moves.rows.device, Sorted(*empty_sorted_for(_KEYS, moves.keys, None))
    sort = embedding_kernels.sorter(_KEYS, Lookups(moves.keys, moves.span, None), order)
    result = moves._replace(rows=torch.zeros_like(moves.rows), slots=torch.empty_like(moves.slots))
    fields = {"order": order.entries, "span": moves.span, "rows": moves.rows, "slots": moves.slots}
    fields |= {"sorted_rows": result.rows, "sorted_slots": result.slots}
    gather = cuda.kernel(device, "tbe/cache_order.cu", "tbe_cache_order", fields)

    def queue() -> Moves:
        sort()
        gather(_blocks(device, len(moves.rows), _ORDER.kThreads), _ORDER.kThreads)
        return result

    return queue


def _on_cuda(request: Request) -> list[Moves]:
    device, fields, capacity = request.round_.device, request.fields(), request.state["capacity"]
    orderers, count, room = [*map(_orderer, request.lists)], len(request.lookups.indices), len(request.lists[0].rows)
    for step, items in ("touch", count), ("ages", capacity), ("replace", capacity), ("settle", room):
        kernel = cuda.kernel(device, "tbe/cache.cu", f"tbe_cache_{step}", fields, **request.macros())
        kernel(_blocks(device, items, _C.kThreads), _C.kThreads)
    return [queue() for queue in orderers]


def _on_cpu(request: Request) -> list[Moves]:
    cpu.kernel("tbe/cache.cpp", "tbe_cache_admit", request.fields(), **request.macros())()
    return request.lists


def _admit_nothing(request: Request) -> list[Moves]:
    """The reference reads and writes the host's rows directly."""
    return request.lists


plan = Backends(_on_cuda, _on_cpu, _admit_nothing)
"""Fills the lists of moves, and returns them in the order to make them in."""
