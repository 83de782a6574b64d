"""The fault codes of the attention kernels, and their wording."""

from opspack.runtime import faults
from opspack.runtime.sources import constants

_C = constants("attention/batch.h")
TOO_MANY_QUERIES, BAD_TARGETS = _C.kTooManyQueries, _C.kBadTargets


def _describe(code: int, at: int, value: int) -> Exception:
    if code == TOO_MANY_QUERIES:
        return ValueError(
            f"q_offsets gives sequence {at} more queries, {value}, than offsets gives it keys; "
            "the queries are a sequence's last rows, so k and v must have those rows too."
        )
    return ValueError(
        f"num_targets[{at}] = {value} does not fit its sequence; it must be from 0 to the length less the context."
    )


SEQUENCES = faults.register(2, _describe)
