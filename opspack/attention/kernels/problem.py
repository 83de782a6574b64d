"""The arguments of one attention, as every backend takes them."""

from typing import NamedTuple

from torch import Tensor

from opspack.attention.faults import SEQUENCES
from opspack.jagged.kernels.offsets import Offsets, ints_fields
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
    def of(
        cls,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        offsets: Tensor,
        q_offsets: Tensor | None,
        num_targets: Tensor | None,
        activation: str,
        causal: bool,
        scale: float | None,
        divisor: float,
        window: int | None,
        context: int,
        max_length: int | None,
    ) -> "Problem":
        rows = k.shape[0]
        keys = Offsets.of(offsets, rows, bound="the number of rows in k")
        reach = rows if window is None else minimum(window, rows)
        return cls(
            q,
            k,
            v,
            keys,
            keys if q_offsets is None else Offsets.of(q_offsets, q.shape[0], "q_offsets", "the number of rows in q"),
            None if num_targets is None else num_targets.contiguous(),
            softmax=activation == "softmax",
            scale=pin(q.shape[2]) ** -0.5 if scale is None else scale,
            divisor=divisor,
            behind=reach,
            ahead=0 if causal else reach,
            context=minimum(context, rows),
            max_length=max_length,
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
