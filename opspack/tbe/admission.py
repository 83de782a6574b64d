"""Runs the kernels of `csrc/tbe/cache.h`, which decide what enters and leaves the row cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from opspack.meta.tbe import empty_sorted_for
from opspack.runtime import cpu, cuda
from opspack.runtime.dispatch import Backends
from opspack.tbe import cuda as embedding_kernels
from opspack.tbe.layout import Layout, Table, make_spec
from opspack.tbe.records import Lookups, Sorted

KEY_BITS = 20  # Two passes of the sort.
_THREADS = 256
_ROUND_WORDS = 6 + 256  # `Round`, in int64.
_KEYS = Layout.of(make_spec([Table("keys", 1 << KEY_BITS, 1)], None, pooling="none", kernel="auto", bounds="ignore"))


class Moves(NamedTuple):
    """Rows, counted over all tables, and their slots. `span` holds 0 and how many there are; later rows are 0."""

    rows: Tensor
    slots: Tensor
    keys: Tensor
    span: Tensor


def new_round(device: torch.device, room: int) -> tuple[Tensor, Moves, Moves]:
    """`Round`, and empty lists of incoming and of outgoing moves."""
    round_ = torch.zeros(_ROUND_WORDS, dtype=torch.int64, device=device)
    incoming, outgoing = (
        Moves(round_.new_zeros(room), round_.new_empty(room), round_.new_empty(room, dtype=torch.int32), span)
        for span in (round_[:2], round_[2:4])
    )
    return round_, incoming, outgoing


def _on_cuda(lookups: Lookups, capacity: int, fields: tuple[int, ...], lists: list[Moves]) -> list[Moves]:
    device, count, room = lookups.indices.device, lookups.indices.shape[0], len(lists[0].rows)
    macros = {"INDEX": lookups.indices.dtype, "OFFSET": lookups.offsets.dtype}

    def launch(step: str, items: int, *fields: int) -> None:
        blocks = min(-(-items // _THREADS), 8 * cuda.multiprocessors(device))
        cuda.kernel(device, "tbe/cache.cu", f"tbe_cache_{step}", **macros)(blocks, _THREADS, *fields)

    def in_address_order(moves: Moves) -> Moves:
        order = Sorted(*empty_sorted_for(_KEYS, moves.keys, None))
        embedding_kernels.sort(_KEYS, Lookups(moves.keys, moves.span, None), order)
        rows, slots = torch.zeros_like(moves.rows), torch.empty_like(moves.slots)
        launch(
            "order", room, *(t.data_ptr() for t in (order.entries, moves.span, moves.rows, moves.slots, rows, slots))
        )
        return moves._replace(rows=rows, slots=slots)

    embedding_kernels.compile_sort(_KEYS, Lookups(lists[0].keys, lists[0].span, None))  # Before anything changes.
    for step, items in ("touch", count), ("ages", capacity), ("replace", capacity), ("settle", room):
        launch(step, items, *fields)
    return [*map(in_address_order, lists)]


def _on_cpu(lookups: Lookups, capacity: int, fields: tuple[int, ...], lists: list[Moves]) -> list[Moves]:
    cpu.kernel("tbe/cache.cpp", "tbe_cache_admit", INDEX=lookups.indices.dtype, OFFSET=lookups.offsets.dtype)(*fields)
    return lists


def _admit_nothing(lookups: Lookups, capacity: int, fields: tuple[int, ...], lists: list[Moves]) -> list[Moves]:
    """The reference reads and writes the host's rows directly."""
    return lists


plan = Backends(_on_cuda, _on_cpu, _admit_nothing)
"""Fills the lists of moves, and returns them in the order to make them in."""
