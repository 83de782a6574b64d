"""Offsets, as the kernels of `csrc/jagged/offsets.h` and the references take them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opspack.jagged import problems
from opspack.jagged.fusion import is_empty

ENDLESS = 2**62
"""A length or a limit that nothing reaches."""


def ints_fields(ints: Tensor | None) -> tuple[int, int]:
    return (0, 0) if ints is None else (ints.data_ptr(), ints.element_size())


class Offsets(NamedTuple):
    entries: Tensor
    segments: int
    limit: int
    """The number of rows that the entries point into."""
    code: int

    @classmethod
    def of(cls, entries: Tensor, limit: int, name: str = "offsets", bound: str = problems.VALUES) -> "Offsets":
        return cls(entries.contiguous(), entries.shape[0] - 1, limit, problems.offsets_code(name, bound))

    def fields(self) -> tuple[int, ...]:
        return (self.entries.data_ptr(), self.entries.element_size(), self.segments, self.limit, self.code)

    def checked(self) -> Tensor:
        """For the references: the entries as int64, after raising if they are bad."""
        entries = self.entries.long()
        problems.report_first(self.code + problems.NEGATIVE, entries[:1] < 0, entries)
        problems.report_first(self.code + problems.DECREASING, entries[1:] < entries[:-1], entries[1:], 1)
        last = entries[-1:]
        problems.report_first(self.code + problems.PAST_LIMIT, last > self.limit, last, len(entries) - 1)
        return entries


def locate(offsets: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The segment of each of `rows`, and its position there. Both are -1 for a row that lies in none."""
    segment = torch.searchsorted(offsets, rows, right=True) - 1
    outside = (segment < 0) | (segment >= len(offsets) - 1)
    return segment.masked_fill(outside, -1), (rows - offsets[segment]).masked_fill(outside, -1)


def take(values: Tensor, rows: Tensor, missing: int = 0) -> Tensor:
    """`values[rows]`, with `missing` where a row is -1, in ops that Inductor fuses."""
    if is_empty(values):
        return values.new_full((*rows.shape, *values.shape[1:]), missing)
    found = (rows >= 0)[(..., *[None] * (values.dim() - 1))]
    if values.is_cpu and statically_known_true(values.shape[0] > 0):  # Inductor's masked loads are slow there.
        return torch.ops.aten._unsafe_index(values, [rows.clamp(min=0)]).masked_fill(~found, missing)
    result: Tensor = torch.ops.aten._unsafe_masked_index(values, found, [rows], missing)
    return result
