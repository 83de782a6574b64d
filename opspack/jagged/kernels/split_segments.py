"""Cuts segments into pieces (`csrc/jagged/split_segments.h`), and deals those to CUDA threads (`workers.cuh`)."""

from typing import NamedTuple

import torch
from torch import Tensor

from opspack.jagged.kernels.offsets import Offsets, locate
from opspack.runtime.fields import Fields
from opspack.runtime.integers import maximum, minimum
from opspack.runtime.sources import constants

_C = constants("jagged/workers.cuh")
THREADS: int = _C.kThreads
WARP_SHIFT, BLOCK_SHIFT = _C.kWarp.bit_length() - 1, THREADS.bit_length() - 1
SHORT = 32
"""Up to this mean length, a segment's fixed costs matter more than its loads in flight."""


def ceil_log2(count: int) -> int:
    return maximum(count - 1, 0).bit_length()


def computed(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums and partial results."""
    return dtype if dtype == torch.float64 else torch.float32


class Cut(NamedTuple):
    offsets: Offsets
    max_length: int
    shift: int
    chunks: int
    most_pieces: int
    """That one segment's live rows can be cut into. If it is 1, there are no partial results."""

    @classmethod
    def of(cls, offsets: Offsets, max_length: int, shift: int, writes_rows: bool) -> "Cut":
        most_pieces = maximum(-(-minimum(max_length, offsets.limit) >> shift), 1)
        chunks = -(-offsets.limit >> shift) if writes_rows or most_pieces > 1 else 0
        return cls(offsets, max_length, shift, chunks, most_pieces)

    def fields(self) -> Fields:
        return {
            "offsets": self.offsets.fields(),
            "max_length": self.max_length,
            "shift": self.shift,
            "chunks": self.chunks,
        }

    def partials(self, like: Tensor, width: int) -> Tensor | None:
        return like.new_empty((self.chunks, width), dtype=computed(like.dtype)) if self.most_pieces > 1 else None

    def owners(self, like: Tensor) -> Tensor | None:
        return like.new_empty(self.chunks, dtype=torch.int64) if self.chunks else None


class Lanes(NamedTuple):
    group_shift: int
    team_shift: int
    slices: int

    @classmethod
    def of(cls, packs: int, rows_at_once: int) -> "Lanes":
        """For rows of `packs` packs, of which a team would best read `rows_at_once` in one instruction."""
        group_shift = minimum(ceil_log2(packs), WARP_SHIFT)
        team_shift = minimum(group_shift + ceil_log2(rows_at_once), WARP_SHIFT)
        return cls(group_shift, team_shift, maximum(-(-packs >> group_shift), 1))

    def blocks(self, cut: Cut) -> int:
        """For the segments, with at least one to check the offsets, and then for the chunks."""
        warps = -(-cut.offsets.segments >> (WARP_SHIFT - self.team_shift)) * self.slices
        return maximum(-(-warps >> (BLOCK_SHIFT - WARP_SHIFT)), 1) + cut.chunks * self.slices


def mean_length(offsets: Offsets, max_length: int) -> int:
    return minimum(offsets.limit // maximum(offsets.segments, 1), max_length)


def live_rows(offsets: Offsets, max_length: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """For the references: the rows among the first `max_length` of a segment, their segments and their positions."""
    rows = torch.arange(offsets.limit, device=device)
    segment, position = locate(offsets.checked(), rows)
    live = (position >= 0) & (position < max_length)
    return rows[live], segment[live], position[live]
