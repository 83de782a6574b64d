"""The fault codes of the jagged kernels, and their wording."""

import functools

import torch
from torch import Tensor

from opspack.runtime import faults
from opspack.runtime.sources import constants

_C = constants("jagged/scan.h")
NEGATIVE, DECREASING, PAST_LIMIT = _C.kNegative, _C.kDecreasing, _C.kPastLimit
NEGATIVE_LENGTH, TOO_MANY_ROWS, BAD_PICK, BAD_START = _C.kNegativeLength, _C.kTooManyRows, _C.kBadPick, _C.kBadStart

VALUES = "the number of rows in the values"


@functools.cache
def offsets_code(name: str, bound: str) -> int:
    """The first code for the offsets `name`, which must end within what `bound` describes."""
    endings = {
        NEGATIVE: "is negative; offsets must start at 0 or more",
        DECREASING: "is less than the entry before it; offsets must not decrease",
        PAST_LIMIT: f"is more than {bound}; correct whichever of the two is wrong",
    }
    return faults.register(3, lambda code, at, value: ValueError(f"{name}[{at}] = {value} {endings[code]}."))


@functools.cache
def hint_code(name: str) -> int:
    """The first code for the offsets of a selection, which must end within the size hint `name`."""
    return faults.register(
        3, lambda _, __, value: ValueError(f"{name} is too small: {value} rows are selected; pass that, or None.")
    )


def _describe_selection(code: int, at: int, value: int) -> Exception:
    if code == BAD_PICK:
        return IndexError(f"indices[{at}] = {value} names no segment; it must be from 0 to len(lengths) - 1.")
    if code == BAD_START:
        return ValueError(f"start[{at}] = {value} is outside its segment; it must be from 0 to the segment's length.")
    if code == NEGATIVE_LENGTH:
        return ValueError(f"lengths[{at}] = {value} is negative; lengths must be 0 or more.")
    return ValueError(f"lengths[{at}] = {value} takes the sum of lengths past {VALUES}; correct one of the two.")


def _describe_overflow(code: int, at: int, value: int) -> Exception:
    return OverflowError(f"entry {at} of t_in, {value}, makes the sum overflow its dtype; if that is int32, use int64.")


SELECTION = faults.register(4, _describe_selection)
OVERFLOW = faults.register(1, _describe_overflow)


def report_first(code: int, bad: Tensor, values: Tensor, first_position: int = 0) -> None:
    """For the references: raises for the first of `values` that is `bad`, if there is one."""
    if bad.any():
        at = int(torch.nonzero(bad.flatten())[0])
        faults.report(code, first_position + at, int(values.flatten()[at]))
