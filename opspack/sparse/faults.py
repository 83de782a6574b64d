"""The fault codes of the keyed-jagged kernels, and their wording."""

import functools

from opspack.jagged import faults as jagged
from opspack.runtime import faults
from opspack.runtime.sources import constants

_INVERT, _BUCKETS = constants("sparse/invert.h"), constants("sparse/bucketize.h")
OUTSIDE, REPEATED = _INVERT.kOutside, _INVERT.kRepeated
BAD_LENGTH, TOO_MANY_IDS = _BUCKETS.kBadLength, _BUCKETS.kTooManyIds
BAD_BLOCK_SIZE, BAD_BLOCK_COUNT = _BUCKETS.kBadBlockSize, _BUCKETS.kBadBlockCount
BAD_BATCH_SIZE, BATCH_MISMATCH = _BUCKETS.kBadBatchSize, _BUCKETS.kBatchMismatch


@functools.cache
def permute_code(name: str, by_key: bool) -> int:
    """The first code of a selection by the picks `name`. With `by_key`, the lengths are `[keys, batch]`."""

    def describe(code: int, at: int, value: int) -> Exception:
        if code == jagged.BAD_PICK:
            what = "key" if by_key else "segment"
            return IndexError(f"{name}[{at}] = {value} names no {what}; it must be from 0 to len(lengths) - 1.")
        if code == jagged.NEGATIVE_LENGTH:
            return ValueError(f"lengths{'.flatten()' * by_key}[{at}] = {value} is negative; lengths must be 0 or more.")
        return ValueError(
            f"lengths[{at}]{'.sum()' * by_key} = {value} takes the sum of lengths past len(values); "
            "correct one of the two."
        )

    return faults.register(4, describe)


@functools.cache
def index_code(name: str, bound: str) -> int:
    """The code for an entry of `name` that is negative, or not below what `bound` describes."""
    return faults.register(
        1, lambda _, at, value: IndexError(f"{name}[{at}] = {value} is out of range; use 0 up to less than {bound}.")
    )


def _describe_inversion(code: int, at: int, value: int) -> Exception:
    if code == OUTSIDE:
        return IndexError(f"permute[{at}] = {value} is out of range; it must be from 0 to len(permute) - 1.")
    return ValueError(f"permute[{at}] = {value} repeats another entry; name each position once.")


def _describe_bucketize(code: int, at: int, value: int) -> Exception:
    messages = {
        BAD_LENGTH: f"lengths[{at}] = {value} is negative; lengths must be 0 or more",
        TOO_MANY_IDS: f"lengths add up to {value}, but indices has {at} entries; correct one of the two",
        BAD_BLOCK_SIZE: (
            f"block_sizes[{at}] = {value} is negative; use the rows in a block, or 0 to deal ids out in turn"
        ),
        BAD_BLOCK_COUNT: (
            f"total_num_blocks[{at}] = {value} cannot be shared equally; "
            "use a positive multiple of my_size, below 2**31"
        ),
        BAD_BATCH_SIZE: f"batch_size_per_feature[{at}] = {value} is negative; it must be 0 or more",
        BATCH_MISMATCH: (
            f"batch_size_per_feature adds up to {value}, but lengths has {at} entries; correct one of the two"
        ),
    }
    return ValueError(f"{messages[code]}.")


def _describe_repair(code: int, at: int, value: int) -> Exception:
    return RuntimeWarning(
        f"bounds_check_indices repaired {value} bad indices or offsets in place; "
        "pass bounds_check_mode=0 to get an error that names the first."
    )


INVERSION = faults.register(2, _describe_inversion)
BUCKETIZE = faults.register(6, _describe_bucketize)
REPAIR = faults.register(1, _describe_repair)
SHORT_OFFSETS = faults.register(
    1, lambda _, __, value: ValueError(f"offsets[-1] = {value} is not len(indices); correct one of the two.")
)
