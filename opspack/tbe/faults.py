"""The words for the faults that embedding kernels report. The codes are `FaultKind` in `csrc/tbe/layout.h`."""

import functools

from opspack.runtime import faults
from opspack.runtime.sources import constants
from opspack.tbe.layout import Layout

_C = constants("tbe/pack.h")
OFFSET_OUTSIDE, OFFSET_DECREASES, BAD_ID = _C.kOffsetOutside, _C.kOffsetDecreases, _C.kBadId
KINDS = _C.kFaultKinds


@functools.cache
def first_code(layout: Layout) -> int:
    return faults.register(BAD_ID + len(layout.tables), functools.partial(_describe, layout))


@functools.cache
def first_pack_code(layout: Layout) -> int:
    return faults.register(KINDS * len(layout.uses), functools.partial(_describe_feature, layout))


def _describe(layout: Layout, code: int, position: int, value: int) -> Exception:
    if code < BAD_ID:
        return _bad_offset(f"TableBatchedEmbedding: offsets[{position}] = {value}", code, "indices")
    return _bad_id(f"TableBatchedEmbedding: indices[{position}] = {value}", layout, code - BAD_ID)


def _describe_feature(layout: Layout, code: int, position: int, value: int) -> Exception:
    use, kind = layout.uses[code // KINDS], code % KINDS
    if kind < BAD_ID:
        return _bad_offset(f"feature {use.name!r}: offsets[{position}] = {value}", kind, "values")
    return _bad_id(f"the id {value}, at flat position {position} of {use.name!r},", layout, use.table)


def _bad_offset(subject: str, kind: int, ids: str) -> Exception:
    cause = f"is outside 0 to len({ids})" if kind == OFFSET_OUTSIDE else "is less than the offset before it"
    return ValueError(f"{subject} {cause}; pass the running sum of the bags' lengths, from 0 to len({ids}).")


def _bad_id(subject: str, layout: Layout, number: int) -> Exception:
    table = layout.tables[number]
    message = f"{subject} is no row of table {table.name!r}; use ids from 0 to {table.rows - 1}, or -1 for padding"
    if layout.bounds == "warn":
        return RuntimeWarning(f"{message}. Bad ids were skipped.")
    return IndexError(f"{message}, or build the module with bounds='warn' to skip bad ids.")
