"""The tile sizes of the Triton kernels. They follow from shapes alone: nothing is timed at run time."""

from typing import NamedTuple


class Tiling(NamedTuple):
    tile: int  # The rows that a program owns.
    step: int  # The other rows that it meets at a time.
    warps: int
    stages: int
    repeats: bool = False  # A program may take several tiles. Then none is launched in vain, but it costs registers.
    registers: int | None = None  # A thread's limit, so that more programs are resident.


TILINGS = {
    # (kind, widest head): (forward, backward), the narrowest of a kind first
    ("long", 64): (Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 3)),
    ("long", 96): (Tiling(128, 64, 8, 2, registers=128), Tiling(128, 64, 8, 3)),
    ("long", 128): (Tiling(128, 32, 8, 3, registers=128), Tiling(128, 64, 8, 3)),
    ("long", 192): (Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 2)),
    ("long", 256): (Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 3)),
    ("medium", 64): (Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2)),
    ("medium", 128): (Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2)),
    ("medium", 192): (Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 2)),
    ("medium", 256): (Tiling(64, 32, 4, 2), Tiling(64, 16, 4, 3)),
    ("short", 64): (Tiling(32, 32, 2, 1, True, 128), Tiling(32, 32, 2, 1, True, 168)),
    ("short", 128): (Tiling(32, 32, 2, 1, True), Tiling(32, 32, 4, 1, True)),
    ("short", 256): (Tiling(32, 32, 4, 1, True), Tiling(32, 32, 4, 1, True)),
    ("plain", 64): (Tiling(32, 32, 4, 2), Tiling(32, 32, 4, 1)),
    ("plain", 128): (Tiling(32, 32, 4, 1), Tiling(16, 16, 4, 1)),
    ("plain", 256): (Tiling(16, 16, 4, 1), Tiling(16, 16, 8, 1)),
}
_SHORT, _LONG = 64, 256
_ROOMY = (90, 100, 103)  # Architectures with over 200 KB of shared memory for a block.


def kind_of(rows: int, sequences: int, max_length: int | None, itemsize: int, architecture: int) -> str:
    """For a batch with `rows` queries. "plain" is for fp32, and for GPUs on which Triton uses no tensor cores."""
    if itemsize > 2 or architecture < 80:
        return "plain"
    if max_length is not None and max_length <= _SHORT:
        return "short"
    # Work grows with the square of a length, so one long sequence may outweigh many short ones.
    longest = min(max_length or 0, rows)
    is_long = rows > _LONG * sequences or longest * longest > _LONG * rows
    return "long" if is_long and architecture in _ROOMY else "medium"


def choose(kind: str, width: int, backward: bool) -> Tiling:
    return next(pair[backward] for (own, widest), pair in TILINGS.items() if own == kind and width <= widest)


def smaller(tiling: Tiling) -> Tiling | None:
    """The next to try on a GPU that lacks the shared memory for `tiling`."""
    if tiling.stages > 2:
        return tiling._replace(stages=2)
    if tiling.step > 16 and tiling.step >= tiling.tile:
        return tiling._replace(step=tiling.step // 2)
    if tiling.stages > 1:
        return tiling._replace(stages=1)
    return tiling._replace(tile=tiling.tile // 2) if tiling.tile > 16 else None
