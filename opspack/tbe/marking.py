"""The op that flags the rows of a sorted batch."""

from torch import Tensor

from opspack.meta import tbe as meta
from opspack.runtime import cpu, cuda
from opspack.runtime.dispatch import Backends
from opspack.runtime.fields import Fields
from opspack.runtime.integers import ceil_div
from opspack.runtime.operators import operator
from opspack.runtime.sources import constants
from opspack.tbe.kernels.arguments import layout_fields
from opspack.tbe.kernels.records import Sorted
from opspack.tbe.layout import Layout

_THREADS = constants("tbe/mark.cu").kThreads


def _fields(layout: Layout, flags: Tensor, entries: Tensor, segments: Tensor) -> Fields:
    """`MarkArgs` of `mark.h`."""
    tables = layout_fields(layout, flags.device)
    return {"layout": tables, "entries": entries, "segments": segments, "count": entries.shape[0], "flags": flags}


def _on_cpu(layout: Layout, flags: Tensor, entries: Tensor, segments: Tensor) -> None:
    cpu.kernel("tbe/mark.cpp", "mark_rows", _fields(layout, flags, entries, segments))()


def _on_cuda(layout: Layout, flags: Tensor, entries: Tensor, segments: Tensor) -> None:
    kernel = cuda.kernel(flags.device, "tbe/mark.cu", "mark_rows", _fields(layout, flags, entries, segments))
    kernel(ceil_div(entries.shape[0], _THREADS), _THREADS)


def _reference(layout: Layout, flags: Tensor, entries: Tensor, segments: Tensor) -> None:
    for own, (start, count) in zip(layout.split_rows(flags), segments.tolist(), strict=True):
        own[entries[start : start + count, 0].long()] = True


_backends = Backends(_on_cuda, _on_cpu, _reference)


@operator("mark_rows_", meta.mark_rows, mutates=("flags",))
def _mark_rows(flags: Tensor, entries: Tensor, segments: Tensor, spec: str) -> None:
    """Sets the flag of each row in a sorted batch."""
    meta.mark_rows(flags, entries, segments, spec)
    _backends(flags.device, Layout.of(spec), flags, entries, segments)


def mark_rows_(flags: Tensor, touched: Sorted, spec: str) -> None:
    """Sets the flag of each row in `touched`. `flags` has a bool for each row of all tables. It does not wait."""
    _mark_rows(flags, touched.entries, touched.segments, spec)
