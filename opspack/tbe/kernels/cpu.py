"""Runs the C++ embedding kernels."""

from torch import Tensor

from opspack.runtime import cpu, pages
from opspack.runtime.sources import Define
from opspack.tbe.kernels import arguments
from opspack.tbe.kernels.records import Cache, Gradient, Lookups, Sorted, Target
from opspack.tbe.layout import Layout


def _read_rows(
    name: str,
    layout: Layout,
    lookups: Lookups,
    weight: Tensor,
    output: Tensor,
    grad: Tensor | None,
    cache: Cache | None,
) -> None:
    fields = arguments.reader_fields(layout, lookups, weight, output, grad, cache)
    macros: dict[str, Define] = {"WEIGHT": weight.dtype, "OUTPUT": output.dtype, "CACHED": cache is not None}
    macros["FRESH"] = lookups.located is not None
    cpu.kernel("tbe/lookup.cpp", name, fields, **macros, **arguments.lookup_macros(layout, lookups))()


def forward(
    layout: Layout, lookups: Lookups, weight: Tensor, output: Tensor, version: str, cache: Cache | None
) -> None:
    pages.for_result(output)
    _read_rows("tbe_forward" if layout.pooled else "tbe_forward_unpooled", layout, lookups, weight, output, None, cache)


def weights_grad(
    layout: Layout, lookups: Lookups, weight: Tensor, output_grad: Tensor, result: Tensor, cache: Cache | None
) -> None:
    _read_rows("tbe_weights_grad", layout, lookups, weight, output_grad, result, cache)


def sort(layout: Layout, lookups: Lookups, result: Sorted) -> None:
    pages.for_result(result.entries)
    fields = {
        **arguments.lookup_fields(layout, lookups, reporting=False),
        "sorted": arguments.sorted_fields(result),
        "spare_entries": pages.for_result(result.entries.new_empty(result.entries.shape)),
        "spare_scales": result.scales.new_empty(result.scales.shape),
        **arguments.source_fields(lookups),
    }
    cpu.kernel("tbe/sort.cpp", "tbe_sort", fields, **arguments.sort_macros(layout, lookups))()


def merge(first: Sorted, second: Sorted, source_shift: int, merged: Sorted) -> None:
    pages.for_result(merged.entries)
    fields = arguments.merge_fields(first, second, source_shift, merged)
    cpu.kernel("tbe/merge.cpp", "tbe_merge", fields, RAW=merged.raw)()


def update(layout: Layout, gradient: Gradient, target: Target, cache: Cache | None) -> None:
    macros = arguments.update_macros(layout, gradient, target, cache is not None)
    cpu.kernel("tbe/update.cpp", "tbe_update", arguments.update_fields(layout, gradient, target, cache), **macros)()
