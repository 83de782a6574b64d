"""Offsets, as the kernels of `csrc/jagged/offsets.h` and the references take them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opspack.jagged import faults
from opspack.runtime import private
from opspack.runtime.fields import Fields, Packed
from opspack.runtime.sources import constants

ENDLESS: int = constants("jagged/offsets.h").kEndless
"""A length or a limit that nothing reaches."""


class _Spreadable(dict):
    """Named fields that also unpack to their words, for the launchers that pass those by position."""

    def __iter__(self) -> Any:
        return iter(Packed(self).words({}))


def ints_fields(ints: Tensor | None) -> Any:
    """`Ints` of `offsets.h`."""
    return _Spreadable({"data": ints, "bytes": 0 if ints is None else ints.element_size()})


class Offsets(NamedTuple):
    entries: Tensor
    segments: int
    limit: int
    """The number of rows that the entries point into."""
    code: int

    @classmethod
    def of(cls, entries: Tensor, limit: int, name: str = "offsets", bound: str = faults.VALUES) -> "Offsets":
        return cls(entries.contiguous(), entries.shape[0] - 1, limit, faults.offsets_code(name, bound))

    def fields(self) -> Any:
        named: Fields = {
            "entries": ints_fields(self.entries),
            "segments": self.segments,
            "limit": self.limit,
            "code": self.code,
        }
        return _Spreadable(named)

    def checked(self) -> Tensor:
        """For the references: the entries as int64, after raising if they are bad."""
        entries = self.entries.long()
        faults.report_first(self.code + faults.NEGATIVE, entries[:1] < 0, entries)
        faults.report_first(self.code + faults.DECREASING, entries[1:] < entries[:-1], entries[1:], 1)
        last = entries[-1:]
        faults.report_first(self.code + faults.PAST_LIMIT, last > self.limit, last, len(entries) - 1)
        return entries


def locate(offsets: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The segment of each of `rows`, and its position there. Both are -1 for a row that lies in none."""
    segment = torch.searchsorted(offsets, rows, right=True) - 1
    outside = (segment < 0) | (segment >= len(offsets) - 1)
    return segment.masked_fill(outside, -1), (rows - offsets[segment]).masked_fill(outside, -1)


def is_empty(*tensors: Tensor) -> bool:
    """Whether one of them is known to have no elements while tracing. Inductor cannot index such a tensor."""
    return any(isinstance(size, int) and size == 0 for tensor in tensors for size in tensor.shape)


def take(values: Tensor, rows: Tensor, missing: int = 0) -> Tensor:
    """`values[rows]`, with `missing` where a row is -1, in ops that Inductor fuses."""
    if is_empty(values):
        return values.new_full((*rows.shape, *values.shape[1:]), missing)
    found = (rows >= 0)[(..., *[None] * (values.dim() - 1))]
    if values.is_cpu and statically_known_true(values.shape[0] > 0):  # Inductor's masked loads are slow there.
        return private.unchecked_index(values, [rows.clamp(min=0)]).masked_fill(~found, missing)
    result: Tensor = private.unchecked_masked_index(values, found, [rows], missing)
    return result
