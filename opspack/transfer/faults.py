"""The words for the faults that a row copy reports. The codes are `CopyFault` in `csrc/transfer/rows.h`."""

from opspack.runtime import faults
from opspack.runtime.sources import constants

_C = constants("transfer/rows.h")
BAD_INDEX, BAD_COUNT = _C.kBadIndex, _C.kBadCount


def register(op: str, indices: str, table: str) -> int:
    """The first code for `op`, whose caller knows the indices, and the tensor that they address, by these names."""

    def describe(code: int, position: int, value: int) -> Exception:
        if code == BAD_COUNT:
            return IndexError(
                f"{op}: count is {value}, but {indices} has {position} entries; pass a count from 0 to {position}."
            )
        return IndexError(
            f"{op}: {indices}[{position}] is {value}, which is past the last row of {table}; "
            f"pass an index below len({table}), or a negative one to skip it."
        )

    return faults.register(_C.kCopyFaults, describe)
