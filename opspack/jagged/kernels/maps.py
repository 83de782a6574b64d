"""The maps of `csrc/jagged/row_maps.h`, which say where each row of an output comes from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from opspack.jagged.kernels.offsets import Offsets, ints_fields, locate, take
from opspack.runtime.fields import Fields


class Map(Protocol):
    """The class has the name of its C++ struct."""

    @property
    def levels(self) -> Sequence[Offsets]:
        """The offsets that a kernel checks in full."""

    def fields(self) -> Fields:
        """Those of the C++ struct."""

    def sources(self, rows: Tensor) -> Tensor:
        """The reference: raises for bad offsets, or gives the source of each output row, which is -1 if it has none."""


def padded_sources(offsets: Sequence[Tensor], max_lengths: Sequence[int]) -> Tensor:
    """The row that belongs in each place of a `[B, *max_lengths]` tensor, or -1. The offsets must be good."""
    begin, end = offsets[0][:-1], offsets[0][1:]
    for level, length in enumerate(max_lengths):
        rows = begin[..., None] + torch.arange(length, device=begin.device)
        rows = torch.where(rows < end[..., None], rows, -1)
        if level + 1 < len(offsets):
            begin, end = take(offsets[level + 1][:-1], rows), take(offsets[level + 1][1:], rows)
    return rows


def _within(offsets: Tensor, segment: Tensor, position: Tensor) -> Tensor:
    row = take(offsets[:-1], segment) + position
    return torch.where((position >= 0) & (row < take(offsets[1:], segment)), row, -1)


@dataclass(slots=True)
class Nesting:
    levels: Sequence[Offsets]
    max_lengths: Sequence[int]

    def fields(self) -> Fields:
        pairs = zip(self.levels, self.max_lengths, strict=True)
        return {"levels": [{"offsets": level.fields(), "max_length": length} for level, length in pairs]}


class Pad(Nesting):
    def sources(self, rows: Tensor) -> Tensor:
        return padded_sources([level.checked() for level in self.levels], self.max_lengths).flatten()


class Unpad(Nesting):
    def sources(self, rows: Tensor) -> Tensor:
        slot, found, stride = torch.zeros_like(rows), rows >= 0, 1
        levels = [level.checked() for level in self.levels]
        for offsets, length in zip(levels[::-1], self.max_lengths[::-1], strict=True):
            rows, position = locate(offsets, rows)
            found &= (position >= 0) & (position < length)
            slot += position * stride
            stride *= length
        return torch.where(found, slot + rows * stride, -1)


@dataclass(slots=True)
class Pick:
    """The segmented copy: output segment s is source segment `picks[s]`, less its first `sign * shifts[s]` rows."""

    target: Offsets
    source: Offsets
    picks: Tensor | None
    shifts: Tensor | None
    sign: int
    levels = ()

    def fields(self) -> Fields:
        return {
            "target": self.target.fields(),
            "from": self.source.fields(),
            "picks": ints_fields(self.picks),
            "shifts": ints_fields(self.shifts),
            "sign": 0 if self.shifts is None else self.sign,
        }

    def sources(self, rows: Tensor) -> Tensor:
        segment, position = locate(self.target.checked(), rows)
        if self.shifts is not None:
            position = position + self.sign * take(self.shifts, segment)
        if self.picks is not None:
            segment = take(self.picks.long(), segment, -1)
        return _within(self.source.checked(), segment, position)


@dataclass(slots=True)
class Unpick:
    """Sums the source segments of each list. It has no single source for a row, so its reference is in `rows`."""

    target: Offsets
    source: Offsets
    heads: Tensor
    nexts: Tensor
    levels = ()

    def fields(self) -> Fields:
        return {"target": self.target.fields(), "from": self.source.fields(), "heads": self.heads, "nexts": self.nexts}


@dataclass(slots=True)
class Concat:
    levels: tuple[Offsets, Offsets]

    def fields(self) -> Fields:
        return {"left": self.levels[0].fields(), "right": self.levels[1].fields()}

    def sources(self, rows: Tensor) -> Tensor:
        left, right = (side.checked() for side in self.levels)
        segment, position = locate(left + right, rows)
        from_right = _within(right, segment, position - take(left.diff(), segment))
        return torch.where(from_right >= 0, from_right + self.levels[0].limit, _within(left, segment, position))


@dataclass(slots=True)
class Split:
    levels: tuple[Offsets, Offsets]
    is_right: bool

    def fields(self) -> Fields:
        return {"left": self.levels[0].fields(), "right": self.levels[1].fields(), "is_right": self.is_right}

    def sources(self, rows: Tensor) -> Tensor:
        left, right = (side.checked() for side in self.levels)
        segment, _ = locate(right if self.is_right else left, rows)
        return torch.where(segment >= 0, rows + take(left[1:] if self.is_right else right[:-1], segment), -1)


@dataclass(slots=True)
class Positions:
    levels: tuple[Offsets]

    def fields(self) -> Fields:
        return {"starts": self.levels[0].fields()}

    def sources(self, rows: Tensor) -> Tensor:
        starts = self.levels[0].checked()
        return locate(torch.cat([starts, starts.new_full((1,), len(rows))]), rows)[1]


class Clamped(Positions):
    def fields(self) -> Fields:
        return {"offsets": self.levels[0].fields()}

    def sources(self, rows: Tensor) -> Tensor:
        return self.levels[0].checked()


@dataclass(slots=True)
class MaskWords:
    """See `csrc/jagged/masks.h`."""

    words: Tensor
    """`[2, n + 1]`: the ranks, then the bits."""
    rows: int
    kept: int
    code: int
    levels = ()

    def ranks(self) -> Offsets:
        return Offsets(self.words, self.words.shape[1] - 1, self.kept, self.code)

    def fields(self) -> Fields:
        bits = self.words.data_ptr() + 8 * self.words.shape[1]
        return {"ranks": self.ranks().fields(), "bits": bits, "rows": self.rows}

    def mask(self) -> Tensor:
        """For the references, which it also checks `kept` for."""
        self.ranks()._replace(entries=self.words[0]).checked()
        return (self.words[1, :, None] >> torch.arange(32, device=self.words.device) & 1).flatten()[: self.rows]


class Compress(MaskWords):
    def sources(self, rows: Tensor) -> Tensor:
        kept = self.mask().nonzero().flatten()
        return torch.nn.functional.pad(kept, (0, len(rows) - len(kept)), value=-1)


class Expand(MaskWords):
    def sources(self, rows: Tensor) -> Tensor:
        mask = self.mask()
        return mask.cumsum(0) * mask - 1


@dataclass(slots=True)
class Kept:
    mask: MaskWords
    offsets: Tensor
    levels = ()

    def fields(self) -> Fields:
        return {**self.mask.fields(), "offsets": self.offsets}

    def sources(self, rows: Tensor) -> Tensor:
        return torch.nn.functional.pad(self.mask.mask().cumsum(0), (1, 0))[self.offsets].diff()
