"""The arguments of one attention, as every backend takes them."""

from typing import NamedTuple

from torch import Tensor

from opspack.attention.faults import SEQUENCES
from opspack.jagged.arguments import packed
from opspack.jagged.kernels.offsets import Offsets, ints_fields
from opspack.meta.attention import Arguments
from opspack.runtime import faults
from opspack.runtime.fields import Fields
from opspack.runtime.integers import minimum, pin

Grads = tuple[Tensor, Tensor, Tensor]
"""Those of q, k and v. They are contiguous."""


class Problem(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    keys: Offsets
    queries: Offsets
    targets: Tensor | None
    softmax: bool
    scale: float
    divisor: float
    behind: int
    """How far back a row sees. Like `ahead` and `context`, it is at most the number of keys."""
    ahead: int
    context: int
    max_length: int | None

    @classmethod
    def of(cls, given: Arguments) -> "Problem":
        (q, k, v), rows = given[:3], given.k.shape[0]
        keys = queries = Offsets.of(given.offsets, rows, bound="the number of rows in k")
        if given.q_offsets is not None:
            queries = Offsets.of(given.q_offsets, q.shape[0], "q_offsets", "the number of rows in q")
        reach = rows if given.window is None else minimum(given.window, rows)
        return cls(
            q,
            k,
            v,
            keys,
            queries,
            packed(given.num_targets),
            softmax=given.softmax,
            scale=pin(q.shape[2]) ** -0.5 if given.scale is None else given.scale,
            divisor=given.divisor,
            behind=reach,
            ahead=0 if given.causal else reach,
            context=minimum(given.context, rows),
            max_length=given.max_length,
        )


def batch_fields(keys: Offsets, queries: Offsets, targets: Tensor | None, context: int) -> Fields:
    """`Batch` of `batch.h`."""
    return {
        "keys": keys.fields(),
        "queries": queries.fields(),
        "targets": ints_fields(targets),
        "context": context,
        "code": SEQUENCES,
        "fault": faults.slot(keys.entries.device),
    }
