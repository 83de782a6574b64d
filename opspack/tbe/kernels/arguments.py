"""Layouts and tensors as the structs of `csrc/tbe`, for the CPU and CUDA kernels alike."""

import functools
from array import array
from collections import Counter
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from opspack.runtime import descriptors
from opspack.runtime.faults import slot
from opspack.runtime.fields import Fields
from opspack.runtime.sources import Define, constants
from opspack.tbe.dynamic.layout import MapLayout
from opspack.tbe.faults import first_code
from opspack.tbe.kernels.records import Cache, Gradient, Lookups, Sorted, Target
from opspack.tbe.layout import Layout

_C = constants("tbe/lookup.cuh")
BAG_WARPS = _C.kThreads // _C.kWarp
"""In a block of the CUDA kernels that give each bag its own lanes."""

NO_GRID = {"split": 0, "first_blocks": None}
"""The fields that `grids.launch` fills in, and that the CPU leaves unused."""

_TABLE = descriptors.Record(
    "tbe/layout.h", "Table", start="q", first_row="q", rows="I", dim="i", first_feature="i", end_feature="i"
)
_FEATURE = descriptors.Record(
    "tbe/layout.h", "Feature", start="q", rows="I", dim="i", column="i", table="i", first_task="i", padding="i"
)


def group_lanes(dim: int) -> int:
    """The lanes that share a row on CUDA, as in `csrc/tbe/lanes.cuh`."""
    return min(1 << ((dim - 1) // _C.kPerLane).bit_length(), _C.kWarp)


@functools.cache
def _layout_arrays(layout: Layout) -> dict[str, bytes]:
    feature_tables, by_table = layout.feature_tables, layout.sorted_features
    counts = Counter(feature_tables[feature] for feature in by_table)
    edges = [0, *accumulate(counts[t] for t in range(len(layout.tables)))]
    shapes = [{"start": layout.starts[t], "rows": own.rows, "dim": own.dim} for t, own in enumerate(layout.tables)]
    tables = [
        _TABLE.pack(**shape, first_row=layout.first_rows[t], first_feature=edges[t], end_feature=edges[t + 1])
        for t, shape in enumerate(shapes)
    ]
    lanes = [group_lanes(dim) for dim in layout.feature_dims]
    paddings, first_tasks = [use.padding for use in layout.uses] or [-1] * len(lanes), [0, *accumulate(lanes)]
    features = [
        _FEATURE.pack(**shapes[t], column=layout.columns[f], table=t, first_task=first_tasks[f], padding=paddings[f])
        for f, t in enumerate(feature_tables)
    ]
    # The last block of v1 may have warps to spare, which find their samples past the batch.
    tasks = [feature for feature, count in enumerate(lanes) for _ in range(count)] + [len(lanes) - 1] * BAG_WARPS
    return {
        "tables": b"".join(tables),
        "features": b"".join(features),
        "by_table": array("i", by_table or [0]).tobytes(),
        "task_features": array("i", tasks).tobytes(),
    }


@functools.cache
def layout_fields(layout: Layout, device: torch.device) -> Fields:
    """`Layout` of `layout.h`."""
    arrays = {name: descriptors.address(device, data) for name, data in _layout_arrays(layout).items()}
    return {
        **arrays,
        "table_count": len(layout.tables),
        "feature_count": len(layout.feature_tables),
        "width": layout.width,
    }


def batch_size(layout: Layout, offsets: Tensor) -> int:
    return (offsets.numel() - 1) // len(layout.feature_tables)


def lookup_fields(layout: Layout, lookups: Lookups, reporting: bool) -> dict[str, Fields]:
    """`layout` and `lookups`, with which most structs begin. Only the forward is `reporting`, so a fault shows once."""
    indices, offsets, weights = lookups[:3]
    reporting = reporting and not layout.uses  # Packing has checked those.
    device, checks_ids = indices.device, reporting and layout.bounds != "ignore"
    return {
        "layout": layout_fields(layout, device),
        "lookups": {
            "ids": indices,
            "offsets": offsets,
            "weights": weights,
            "count": indices.numel(),
            "batch": batch_size(layout, offsets),
            "offset_faults": slot(device) if reporting else None,
            "id_faults": slot(device, warning=layout.bounds == "warn") if checks_ids else None,
            "first_code": first_code(layout) if reporting else 0,
        },
    }


def lookup_macros(layout: Layout, lookups: Lookups) -> dict[str, Define]:
    return {
        "INDEX": lookups.indices.dtype,
        "OFFSET": lookups.offsets.dtype,
        "MEAN": layout.pooling == "mean",
        "WEIGHTED": lookups.weights is not None,
    }


def sort_macros(layout: Layout, lookups: Lookups) -> dict[str, Define]:
    return {
        "POOLED": layout.pooled,
        "PADDED": layout.reads_padding,
        "UNIT": layout.unit,
        "SOURCED": lookups.sources is not None,
        **lookup_macros(layout, lookups),
    }


@functools.cache
def _lr_scales(layout: Layout) -> bytes:
    """Empty if all are 1."""
    scales = [table.lr_scale for table in layout.tables]
    return b"" if set(scales) == {1} else array("f", scales).tobytes()


def cache_fields(cache: Cache | None) -> Fields:
    return {} if cache is None else {"cache": cache.fields()}


def reader_fields(
    layout: Layout, lookups: Lookups, weight: Tensor, output: Tensor, grad: Tensor | None, cache: Cache | None
) -> Fields:
    """`LookupArgs` of `lookup.h`."""
    fields = lookup_fields(layout, lookups, reporting=grad is None)
    own = {"weight": weight, "output": output, "weights_grad": grad, **NO_GRID, **cache_fields(cache)}
    return {**fields, **own, **({} if lookups.located is None else {"shapes": shapes_address(layout, weight.device)})}


def shapes_address(layout: Layout, device: torch.device) -> int:
    """Of each table's `MapShape`."""
    return descriptors.address(device, MapLayout.of(layout).shapes)


def source_fields(lookups: Lookups) -> Fields:
    """What a sort's struct ends with."""
    return {} if lookups.sources is None else {"sources": lookups.sources}


def sorted_fields(lookups: Sorted) -> Fields:
    """`Sorted` of `sorted.h`."""
    entries, scales, segments = lookups
    return {"entries": entries, "scales": scales if scales.numel() else None, "segments": segments}


def merge_fields(first: Sorted, second: Sorted, source_shift: int, merged: Sorted) -> Fields:
    """`MergeArgs` of `merge.h`."""
    return {
        "first": sorted_fields(first),
        "second": sorted_fields(second),
        "merged": sorted_fields(merged),
        "first_size": first.entries.shape[0],
        "second_size": second.entries.shape[0],
        "table_count": merged.segments.shape[0],
        "source_shift": source_shift,
    }


def pair(states: list[Any]) -> list[Any]:
    """The kernels have room for two states for each element."""
    return [*states, None, None][:2]


def update_fields(layout: Layout, gradient: Gradient, target: Target, cache: Cache | None) -> Fields:
    """`Update` of `update.h`."""
    grad = gradient.output_grad
    return {
        "layout": layout_fields(layout, grad.device),
        "sorted": sorted_fields(gradient.lookups),
        "grad": grad,
        "grad_stride": grad.stride(0),
        "factor": gradient.factor,
        "weight": target.weight,
        "states": pair(target.element_states),
        "row_state": target.row_state,
        "settings": target.settings,
        "counters": target.counters,
        "lr_scales": descriptors.address(grad.device, _lr_scales(layout)) if _lr_scales(layout) else None,
        **cache_fields(cache),
    }


def update_macros(layout: Layout, gradient: Gradient, target: Target, cached: bool) -> dict[str, Define]:
    weight_dtype = (gradient.output_grad if target.weight is None else target.weight).dtype
    return {
        "WEIGHT": weight_dtype,
        "GRAD": gradient.output_grad.dtype,
        "RULE": target.rule,
        "POOLED": layout.pooled,
        "CACHED": cached,
        "LR_SCALED": bool(_lr_scales(layout)),
        "SCALED": gradient.lookups.scales.numel() > 0,
        "STOCHASTIC": target.stochastic and weight_dtype != torch.float32,
    }
