"""Packs layouts and tensors into the structs of `csrc/tbe`, for the CPU and CUDA kernels alike."""

import ctypes
import functools
import struct
from itertools import accumulate

import torch
from torch import Tensor

from opspack.runtime import driver
from opspack.runtime.dispatch import address
from opspack.runtime.faults import slot
from opspack.runtime.sources import Define
from opspack.tbe.faults import first_code
from opspack.tbe.layout import Layout
from opspack.tbe.records import Gradient, Lookups, Sorted, Target

V1_WARPS = 4  # In a block of v1.


def group_lanes(dim: int) -> int:
    """The lanes that share a row on CUDA, as in `csrc/tbe/lanes.cuh`."""
    return 1 << min(((dim - 1) // 8).bit_length(), 5)


@functools.cache
def _layout_arrays(layout: Layout) -> list[bytes]:
    feature_tables = layout.feature_tables
    by_table = sorted(range(len(feature_tables)), key=feature_tables.__getitem__)
    ends = {feature_tables[feature]: place + 1 for place, feature in enumerate(by_table)}
    tables = [
        struct.pack(
            "qqIiii", layout.starts[t], layout.first_rows[t], table.rows, table.dim, ends.get(t - 1, 0), ends[t]
        )
        for t, table in enumerate(layout.tables)
    ]
    lanes = [group_lanes(dim) for dim in layout.feature_dims]
    features = [
        struct.pack("qIiiiii", layout.starts[t], layout.tables[t].rows, layout.tables[t].dim, column, t, first_task, 0)
        for t, column, first_task in zip(feature_tables, layout.columns, accumulate(lanes, initial=0), strict=False)
    ]
    # The last block of v1 may have warps to spare, which find their samples past the batch.
    tasks = [feature for feature, count in enumerate(lanes) for _ in range(count)] + [len(lanes) - 1] * V1_WARPS
    return [b"".join(tables), b"".join(features), *(struct.pack(f"{len(ints)}i", *ints) for ints in (by_table, tasks))]


@functools.cache
def _host_constant(data: bytes) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(
        data, len(data) + 16
    )  # The margin keeps it off ctypes' small, unaligned storage.


@functools.cache
def layout_fields(layout: Layout, device: torch.device) -> tuple[int, ...]:
    """`Layout` of `layout.h`."""
    arrays = [
        driver.constant(device, data) if device.type == "cuda" else ctypes.addressof(_host_constant(data))
        for data in _layout_arrays(layout)
    ]
    return *arrays, len(layout.tables), len(layout.feature_tables), layout.width


def batch_size(layout: Layout, offsets: Tensor) -> int:
    return (offsets.numel() - 1) // len(layout.feature_tables)


def fault_fields(layout: Layout, device: torch.device) -> tuple[int, int, int]:
    """The end of `Lookups` of `layout.h`: where bad offsets and bad ids are reported, and the first code."""
    errors, bounds = slot(device), layout.bounds
    return errors, errors if bounds == "raise" else slot(device, True) if bounds == "warn" else 0, first_code(layout)


def lookup_fields(layout: Layout, lookups: Lookups, reporting: bool) -> tuple[int, ...]:
    """`Layout` and `Lookups` of `layout.h`. Only the forward is `reporting`, so that a fault surfaces once."""
    indices, offsets, weights = lookups
    device = indices.device
    batch = (indices.data_ptr(), offsets.data_ptr(), address(weights), indices.numel(), batch_size(layout, offsets))
    return *layout_fields(layout, device), *batch, *(fault_fields(layout, device) if reporting else (0, 0, 0))


def lookup_macros(layout: Layout, lookups: Lookups) -> dict[str, Define]:
    return {
        "INDEX": lookups.indices.dtype,
        "OFFSET": lookups.offsets.dtype,
        "MEAN": layout.pooling == "mean",
        "WEIGHTED": lookups.weights is not None,
    }


def sorted_fields(lookups: Sorted) -> tuple[int, ...]:
    """`Sorted` of `sorted.h`."""
    entries, scales, segments = lookups
    return entries.data_ptr(), scales.data_ptr() if scales.numel() else 0, segments.data_ptr()


def merge_fields(first: Sorted, second: Sorted, source_shift: int, merged: Sorted) -> tuple[int, ...]:
    """`MergeArgs` of `merge.h`."""
    sizes = len(first.entries), len(second.entries), len(merged.segments)
    return *sorted_fields(first), *sorted_fields(second), *sorted_fields(merged), *sizes, source_shift


def target_fields(target: Target) -> tuple[int, ...]:
    """The end of `Update` of `update.h`."""
    first, second = (*target.element_states, None, None)[:2]
    return tuple(map(address, (target.weight, first, second, target.row_state, target.settings, target.counters)))


def update_fields(layout: Layout, gradient: Gradient, target: Target) -> tuple[int, ...]:
    """`Update` of `update.h`."""
    grad = gradient.output_grad
    return (
        *layout_fields(layout, grad.device),
        *sorted_fields(gradient.lookups),
        *(grad.data_ptr(), grad.stride(0), address(gradient.factor)),
        *target_fields(target),
    )


def update_macros(layout: Layout, gradient: Gradient, target: Target, cached: bool) -> dict[str, Define]:
    weight_dtype = (gradient.output_grad if target.weight is None else target.weight).dtype
    return {
        "WEIGHT": weight_dtype,
        "GRAD": gradient.output_grad.dtype,
        "RULE": target.rule,
        "POOLED": layout.pooled,
        "CACHED": cached,
        "SCALED": gradient.lookups.scales.numel() > 0,
        "STOCHASTIC": target.stochastic and weight_dtype != torch.float32,
    }
