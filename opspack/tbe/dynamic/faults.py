"""The words for what goes wrong with dynamic tables."""

import functools

from torch import Tensor

from opspack.runtime import faults
from opspack.tbe.dynamic.layout import STAMP_MASK, C
from opspack.tbe.layout import Layout


@functools.cache
def first_refusal_code(layout: Layout) -> int:
    """A table's code is this plus its number."""
    return faults.register(len(layout.tables), functools.partial(_describe_refusal, layout))


def _describe_refusal(layout: Layout, number: int, *_: int) -> Exception:
    table = layout.tables[number]
    return RuntimeWarning(
        f"a step had more distinct ids than the {table.rows} rows of table {table.name!r}, so the last of the new ones "
        f"were not trained; give it more rows. id_stats({table.name!r}) counts them as refusals."
    )


def dense_gradient_error(layout: Layout) -> NotImplementedError:
    name = next(iter(layout.dynamic.values())).name
    return NotImplementedError(
        f"a module with the dynamic table {name!r} has no dense gradient, since a new id gets its row only in step(); "
        "train it with opspack.optim, call opspack.replicate before DDP, keep its weight out of regularisers and "
        "second derivatives, and use only norms and scaling of its .grad"
    )


def records_problem(key: str, given: dict[str, Tensor]) -> str | None:
    """A step gives out rows in order, each to one id."""
    if given["records"].is_meta:
        return None
    (ids, scores), counters = given["records"].unbind(1), given["counters"].tolist()
    used, clock = counters[C.kUsed], counters[C.kClock]
    fits = min(counters) >= 0 and used <= len(ids) and clock < STAMP_MASK // 2 and counters[C.kCursor] < max(used, 1)
    if not fits or (ids[:used] == -1).any() or (ids[used:] != -1).any():
        return f"{key} does not fit the table's counters; load both from one checkpoint"
    if (scores < 0).any() or (scores & STAMP_MASK > clock).any():
        return f"{key} has steps later than the table's counters; load both from one checkpoint"
    if (repeats := (ordered := ids[:used].sort().values)[1:][ordered[1:] == ordered[:-1]]).numel():
        return f"{key} gives the id {int(repeats[0])} two rows; load it as it was saved"
    return None
