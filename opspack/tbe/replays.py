"""A gradient that CUDA graphs write to.

A replay runs no Python, so whatever it must reset, or eager code may change between replays, is kept on the device.
Each captured backward has a slot, whose tensors its replays overwrite. A small table holds, for each slot, how often it
was written since the gradient was zeroed, and the factor that it has been scaled by. Slot 0 is what eager code added.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from opspack.runtime import faults, graphs
from opspack.tbe.parts import Part, Sum

MAX_SLOTS = 256
_WRITES, _FACTOR = 0, 1


def _overwritten(*_: int) -> Exception:
    return NotImplementedError(
        "the gradient of a TableBatchedEmbedding was accumulated in a way that a CUDA graph cannot hold: by replaying "
        "one backward twice, or by a backward that the captured step had not seen. That step changed no row. Capture "
        "all the micro-batches of a step in one graph, or each in its own, and capture the optimizer's step last."
    )


_OVERWRITTEN = faults.register(1, _overwritten)


@functools.cache
def _only(slot: int, device: torch.device) -> Tensor:
    """The table in which `slot` alone has been written."""
    return graphs.lasting([float(i // 2 == slot) for i in range(2 * MAX_SLOTS)], device).view(-1, 2)


class _Slot(NamedTuple):
    total: Sum
    capture: int
    restarts: bool  # Its graph replaces the gradient, and does not add to it.


class Ledger:
    """Between zeroing a gradient and the end of that capture, its value is known to Python: that is a *restart*."""

    def __init__(self, eager: Sum, restarted_in: int = 0) -> None:
        self._eager, self._device = eager, eager.device
        self._slots: dict[int, _Slot] = {}
        self._count = 1  # Numbers are never used again, since a graph may still write to them.
        self._restarted_in = restarted_in
        self._open: Sum | None = None  # The value during a restart, once it has a slot.
        first = float(not eager.empty)
        self._table = graphs.lasting([first, first] + [0.0] * (2 * MAX_SLOTS - 2), self._device).view(-1, 2)

    def _restarting(self, capture: int) -> bool:
        return capture != 0 and capture == self._restarted_in

    def _blank(self) -> Sum:
        return Sum(self._eager.spec, self._device)

    def _new_slot(self, total: Sum, capture: int, restarts: bool) -> int:
        if self._count == MAX_SLOTS:
            raise NotImplementedError(
                f"CUDA graphs have captured {MAX_SLOTS - 1} backward passes into one gradient of a "
                "TableBatchedEmbedding, which is the limit; call zero_grad(set_to_none=True) before a capture"
            )
        self._slots[self._count] = _Slot(total, capture, restarts)
        self._count += 1
        return self._count - 1

    def zero_(self, capture: int) -> None:
        self._table.zero_()
        if capture:
            self._restarted_in, self._open = capture, None
            self._slots = {number: slot for number, slot in self._slots.items() if slot.capture != capture}
        else:
            self._eager = self._blank()

    def scale_(self, factor: Tensor, capture: int) -> None:
        if not self._restarting(capture):
            self._table[:, _FACTOR].mul_(factor)
        elif self._open is not None:
            self._open.use().scale_(factor)

    def add_(self, other: Sum, capture: int) -> None:
        if not capture:
            writes, factor = self._table[0].tolist()
            eager = self._eager.use() if writes else self._blank()
            if writes and factor != 1:
                eager.scale_(self._table[0, _FACTOR].clone())
            self._eager = eager.add_(other)
            eager.bound(other)
            self._table[0].fill_(1)
        elif not self._restarting(capture):
            entry = self._table[self._new_slot(other, capture, False)]
            entry[_WRITES].add_(1)
            entry[_FACTOR].fill_(1)
        elif self._open is None:
            self._table.copy_(_only(self._new_slot(other, capture, True), self._device))
            self._open = other
        else:
            self._open.use().add_(other)

    def replace(self, total: Sum) -> None:
        """Eager code has worked out a new value from the whole."""
        self._eager = total
        self._table.copy_(_only(0, self._device))

    def is_private(self, capture: int) -> bool:
        """Whether `capture` is restarting it, and no other graph writes to it."""
        return self._restarting(capture) and all(slot.capture == capture for slot in self._slots.values())

    def read(self, capture: int) -> Sum:
        """The value, which may share tensors that the next replay overwrites."""
        if self._restarting(capture):
            return self._blank() if self._open is None else self._open.use()
        if capture:
            return self._read_in_graph()
        if self._eager.empty and [slot.restarts for slot in self._slots.values()] == [True]:
            return self._masked(self._table[:, _WRITES] == 1)  # The usual case needs no wait for the GPU.
        writes = self._table[:, _WRITES].tolist()
        if max(writes) > 1:
            raise _overwritten()
        total = self._blank()
        for number, held in {0: self._eager, **{n: slot.total for n, slot in self._slots.items()}}.items():
            if writes[number]:
                total.add_(held.use().copy().scale_(self._table[number, _FACTOR].clone()))
        return total

    def copy(self, capture: int) -> Sum:
        return self.read(capture).copy(deep=not self._restarting(capture))

    def _read_in_graph(self) -> Sum:
        if not self._slots and not self._eager.empty:
            raise NotImplementedError(
                "a CUDA graph cannot read a TableBatchedEmbedding's gradient that an eager backward() made, since the "
                "next one will be in other memory; capture backward() too, or leave this call outside the graph"
            )
        allowed = graphs.lasting([float(number in self._slots) for number in range(MAX_SLOTS)], self._device)
        lost = (self._table[:, _WRITES] > allowed).any()
        graphs.report_if(lost, _OVERWRITTEN)
        return self._masked((self._table[:, _WRITES] == 1) & ~lost)

    def _masked(self, present: Tensor) -> Sum:
        """The graphs' slots. In those that are not `present`, every table has no entries."""
        total = self._blank()
        for number, slot in self._slots.items():
            scaled = slot.total.use().copy().scale_(self._table[number, _FACTOR].clone())
            for i, (output_grad, (entries, scales, segments), factor) in enumerate(scaled.parts):
                # The starts go too: until its graph is first replayed, a slot's memory holds anything.
                scaled.parts[i] = Part(output_grad, (entries, scales, segments * present[number]), factor)
            total.add_(scaled)
        return total
