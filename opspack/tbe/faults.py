"""The words for the faults that embedding kernels report. The codes are `FaultKind` in `csrc/tbe/layout.h`."""

import functools

from opspack.runtime import faults
from opspack.runtime.sources import constants
from opspack.tbe.layout import Layout

_C = constants("tbe/layout.h")
OFFSET_OUTSIDE, OFFSET_DECREASES, BAD_ID = _C.kOffsetOutside, _C.kOffsetDecreases, _C.kBadId


@functools.cache
def first_code(layout: Layout) -> int:
    return faults.register(BAD_ID + len(layout.tables), functools.partial(_describe, layout))


def _describe(layout: Layout, code: int, position: int, value: int) -> Exception:
    if code < BAD_ID:
        cause = "is outside 0 to len(indices)" if code == OFFSET_OUTSIDE else "is less than the offset before it"
        return ValueError(
            f"TableBatchedEmbedding: offsets[{position}] = {value} {cause}; "
            "pass the running sum of the bags' lengths, from 0 to len(indices)."
        )
    table = layout.tables[code - BAD_ID]
    message = (
        f"TableBatchedEmbedding: indices[{position}] = {value} is no row of table {table.name!r}; "
        f"use ids from 0 to {table.rows - 1}, or -1 for padding"
    )
    if layout.bounds == "warn":
        return RuntimeWarning(f"{message}. Bad ids were skipped.")
    return IndexError(f"{message}, or build the module with bounds='warn' to skip bad ids.")
