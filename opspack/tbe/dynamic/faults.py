"""The words for what goes wrong with dynamic tables."""

import functools

from opspack.runtime import faults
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
