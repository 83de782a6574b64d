"""A module's maps: making them, keeping them beside the weight, and reading them out."""

import torch
from torch import Tensor

from opspack.runtime import pages
from opspack.tbe.dynamic import ops
from opspack.tbe.dynamic.layout import C, Map, MapLayout
from opspack.tbe.layout import Layout

MAPS_ATTRIBUTE = "_opspack_maps"
"""Set on the weight, since an optimizer gets only that, and modules that share it must share these."""

_STATS = {
    "steps": C.kClock,
    "hits": C.kHits,
    "misses": C.kMisses,
    "admissions": C.kAdmissions,
    "evictions": C.kEvictions,
    "refusals": C.kRefusals,
}


def view(maps: Tensor, layout: Layout, number: int) -> Map:
    return MapLayout.of(layout).view(maps, number)


@torch.inference_mode(False)
def placed(maps: Tensor | None, layout: Layout, device: torch.device) -> Tensor:
    """`maps` on `device`, or empty ones if they hold nothing."""
    if maps is None or (maps.is_meta and device.type != "meta"):
        return clear_(pages.zeros((MapLayout.of(layout).size,), torch.int64, device), layout)
    if maps.device != device or maps.is_inference():
        ops.follow_writes(maps, layout)
        maps = pages.prefer_huge(torch.empty_like(maps, device=device)).copy_(maps)
        ops.note_indexed(maps)
    return maps


def clear_(maps: Tensor, layout: Layout) -> Tensor:
    maps.zero_()
    for number in layout.dynamic:
        view(maps, layout, number).records[:, 0] = -1
    ops.note_indexed(maps)
    return maps


def residents(own: Map) -> tuple[Tensor, Tensor]:
    """The live ids, ascending, and the numbers of their rows."""
    rows = own.live().nonzero()[:, 0]
    ids, order = own.records[rows, 0].sort()
    return ids, rows[order]


def stats(maps: Tensor, layout: Layout, name: str) -> dict[str, int]:
    if (number := layout.number(name)) not in layout.dynamic:
        raise ValueError(f"table {name!r} is no DynamicTable, so it admits no ids; name a dynamic table")
    own = view(maps, layout, number)
    counters = own.counters.tolist()
    return {"rows": int(own.live().sum()), **{key: counters[place] for key, place in _STATS.items()}}
