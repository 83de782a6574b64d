"""The op that flags the rows of a sorted batch."""

import torch
from torch import Tensor

from opspack.meta import tbe as meta
from opspack.runtime import cpu, cuda
from opspack.runtime.dispatch import Backends
from opspack.runtime.eager import unobserved
from opspack.tbe.arguments import layout_fields
from opspack.tbe.layout import Layout
from opspack.tbe.records import Sorted

_THREADS = 256


def _fields(layout: Layout, flags: Tensor, entries: Tensor, segments: Tensor) -> tuple[int, ...]:
    """`MarkArgs` of `mark.h`."""
    return *layout_fields(layout, flags.device), entries.data_ptr(), segments.data_ptr(), len(entries), flags.data_ptr()


def _on_cpu(layout: Layout, flags: Tensor, entries: Tensor, segments: Tensor) -> None:
    cpu.kernel("tbe/mark.cpp", "mark_rows")(*_fields(layout, flags, entries, segments))


def _on_cuda(layout: Layout, flags: Tensor, entries: Tensor, segments: Tensor) -> None:
    kernel = cuda.kernel(flags.device, "tbe/mark.cu", "mark_rows")
    kernel(-(-len(entries) // _THREADS), _THREADS, *_fields(layout, flags, entries, segments))


def _reference(layout: Layout, flags: Tensor, entries: Tensor, segments: Tensor) -> None:
    for own, (start, count) in zip(layout.split_rows(flags), segments.tolist(), strict=True):
        own[entries[start : start + count, 0].long()] = True


_backends = Backends(_on_cuda, _on_cpu, _reference)


def _run_mark_rows(flags: Tensor, entries: Tensor, segments: Tensor, spec: str) -> None:
    """Sets the flag of each row in a sorted batch."""
    meta.mark_rows(flags, entries, segments, spec)
    _backends(flags.device, Layout.of(spec), flags, entries, segments)


_mark_rows = torch.library.custom_op("opspack::mark_rows_", _run_mark_rows, mutates_args=("flags",))
_mark_rows.register_fake(meta.mark_rows)


def mark_rows_(flags: Tensor, touched: Sorted, spec: str) -> None:
    """Sets the flag of each row in `touched`. `flags` has a bool for each row of all tables. It does not wait."""
    run = _run_mark_rows if unobserved(flags, touched.entries) else _mark_rows
    run(flags, touched.entries, touched.segments, spec)
