"""From lengths to offsets, and from offsets to positions."""

from torch import Tensor

from opspack.jagged import faults
from opspack.jagged.arguments import last_offset
from opspack.jagged.kernels import maps, rows, scan
from opspack.jagged.kernels.offsets import ENDLESS, Offsets
from opspack.meta import jagged as meta
from opspack.runtime.operators import operator
from opspack.runtime.tracing import traceable


@operator("cumsum", meta.cumsum)
def cumsum(terms: Tensor, form: str) -> Tensor:
    out = meta.cumsum(terms, form)
    scan.cumsum(out.device, out, terms.contiguous(), form)
    return out


@operator("offsets_range", meta.offsets_range)
def _offsets_range(offsets: Tensor, size: int) -> Tensor:
    out = meta.offsets_range(offsets, size)
    starts = Offsets(offsets.contiguous(), offsets.shape[0], size, faults.offsets_code("offsets", "range_size"))
    rows.write_sources(out.device, out, maps.Positions((starts,)), 0)
    return out


@operator("jagged_checked_offsets", meta.checked_offsets)
def checked_offsets(offsets: Tensor, limit: int, name: str, bound: str) -> Tensor:
    """Reports bad offsets, and returns them clamped to `[0, limit]`, so that ATen ops can index with them."""
    out = meta.checked_offsets(offsets, limit, name, bound)
    rows.write_sources(out.device, out, maps.Clamped((Offsets.of(offsets, limit, name, bound),)), 0)
    return out


def covered_rows(offsets: Tensor, name: str, limit: int = ENDLESS) -> int:
    """Where a caller's offsets end. It waits for the device."""
    return last_offset(checked_offsets(offsets, limit, name, faults.VALUES))


@traceable
def asynchronous_complete_cumsum(t_in: Tensor) -> Tensor:
    """The n + 1 offsets of n lengths, from 0 and in the same dtype. A 2-D input is summed along each row."""
    return cumsum(t_in, "complete")


@traceable
def asynchronous_inclusive_cumsum(t_in: Tensor) -> Tensor:
    """Each entry plus all those before it, over the flattened input, in the same shape and dtype."""
    return cumsum(t_in, "inclusive")


@traceable
def asynchronous_exclusive_cumsum(t_in: Tensor) -> Tensor:
    """The sum of the entries before each one, over the flattened input, in the same shape and dtype."""
    return cumsum(t_in, "exclusive")


@traceable
def offsets_range(offsets: Tensor, range_size: int) -> Tensor:
    """The position of each of `range_size` rows in its segment. `offsets` holds only the segments' starts."""
    return _offsets_range(offsets, range_size)
