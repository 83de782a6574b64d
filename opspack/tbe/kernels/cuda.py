"""Sizes the grids and workspaces of the CUDA embedding kernels, and launches them. Nothing here waits for the GPU."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from opspack.runtime import cuda
from opspack.runtime.integers import ceil_div, maximum, minimum
from opspack.runtime.sources import constants
from opspack.tbe.kernels import arguments, grids
from opspack.tbe.kernels.records import Cache, Gradient, Lookups, Sorted, Target
from opspack.tbe.layout import Layout

_LOOKUP = constants("tbe/forward_v2.cu")
_SORT, _UPDATE, _MERGE = constants("tbe/sort.cu"), constants("tbe/update.cu"), constants("tbe/merge.cu")
_WARP, _SLICE = _LOOKUP.kWarp, _LOOKUP.kSlice

_UPDATE_WANTED_CHUNKS = 8192  # Not scaled by the GPU's size, so that the order of sums is the same on every model.
_SMALL_SORT_TABLES = 1024  # Each of its blocks reads the offsets of every table.
_V2_STEPS = {2: 64, 4: 40}  # By the size of an element.
_V1_MOST_THREADS = 200_000


def _vector(*sizes: int) -> int:
    """The widest vector, in elements, that all of `sizes` are a multiple of."""
    return next(width for width in (8, 4, 1) if all(size % width == 0 for size in sizes))


class _Shape:
    """What the launchers need to know of a layout, worked out once."""

    def __init__(self, layout: Layout) -> None:
        dims = layout.feature_dims
        self.lanes = sum(map(arguments.group_lanes, dims))
        self.slices = sum(ceil_div(dim, _SLICE) for dim in dims)
        self.lanes_per_lookup = sum(arguments.group_lanes(dim) * ceil_div(dim, _SLICE) for dim in dims) / len(dims)
        self.widest = max(dims)
        self.smallest_chunk = max(16 // ceil_div(self.widest, _SLICE), 2)
        self.table_dims = sum(table.dim for table in layout.tables)
        sorted_tables = {layout.feature_tables[feature] for feature in layout.sorted_features}
        most_rows = max((layout.tables[table].rows for table in sorted_tables), default=1)
        self.sort_passes = ceil_div((most_rows - 1 | 1).bit_length(), _SORT.kDigitBits)
        # One block may get all lookups of a small sort, so both their sum and their mean count.
        self.small_sort = min(len(sorted_tables), 8) * _SORT.kTile if len(layout.tables) <= _SMALL_SORT_TABLES else -1
        self.row_vectors = frozenset(map(_vector, dims))
        self.output_vector = _vector(layout.width, *layout.columns)
        grad_vectors = [_vector(table.dim, layout.width) for table in layout.tables]
        for table, column in zip(layout.feature_tables, layout.columns, strict=True):
            grad_vectors[table] = _vector(grad_vectors[table], column)
        self.grad_vectors, self.widest_grad_vector = frozenset(grad_vectors), max(grad_vectors)


_shape = functools.cache(_Shape)


@functools.cache
def _vectors(wanted: frozenset[int], element_size: int, aligned: bool) -> int:
    """The `VECTORS` macro. `aligned` tells whether the tables and their states start at multiples of 16."""
    return sum({min(vector, 16 // element_size) for vector in wanted}) if aligned else 1


class Workspace:
    """One allocation, with a region of so many bytes for each name. Hold it until the launches are queued."""

    def __init__(self, like: Tensor, **sizes: int) -> None:
        self.memory = like.new_empty(sum(sizes.values()) + 128 * len(sizes), dtype=torch.uint8)
        start, self.regions = self.memory.data_ptr(), {}
        for name, size in sizes.items():
            self.regions[name] = start
            start = start + size + -size % 128


def choose_version(layout: Layout, batch: int, lookups: int) -> str:
    """The forward kernel that `kernel="auto"` takes.

    v2's set-up, a microsecond or two, pays unless bags are short and so few that v1 has them all in flight at once.
    """
    shape = _shape(layout)
    short = lookups <= 2 * batch * len(layout.feature_dims) and shape.widest <= _SLICE
    return "v1" if short and batch * shape.lanes <= _V1_MOST_THREADS else "v2"


def _read_rows(
    name: str,
    grid: grids.Grid,
    layout: Layout,
    lookups: Lookups,
    weight: Tensor,
    output: Tensor,
    cache: Cache | None,
    grad: Tensor | None = None,
) -> None:
    shape = _shape(layout)
    grids.launch(
        weight,
        f"tbe/{name}.cu",
        f"tbe_{name}",
        grid,
        arguments.reader_fields(layout, lookups, weight, output, grad, cache),
        WEIGHT=weight.dtype,
        OUTPUT=output.dtype,
        VECTORS=_vectors(shape.row_vectors, weight.element_size(), weight.data_ptr() % 16 == 0),
        CACHED=cache is not None,
        FRESH=lookups.located is not None,
        OUTPUT_VECTOR=shape.output_vector,
        **arguments.lookup_macros(layout, lookups),
    )


def _grid_by_bag(layout: Layout, batch: int) -> grids.Grid:
    tiles = ceil_div(batch, _WARP)
    return grids.Grid(ceil_div(tiles * _shape(layout).lanes, arguments.BAG_WARPS), tiles)


def _choose_forward(layout: Layout, weight: Tensor, count: int, batch: int, version: str) -> tuple[str, grids.Grid]:
    """The kernel and the grid for `count` lookups."""
    shape, features, device = _shape(layout), len(layout.feature_tables), weight.device
    if not layout.pooled:
        lanes = arguments.group_lanes(layout.width)
        return "forward_unpooled", grids.unpooled(device, count, batch * features, layout.width, lanes)
    if (choose_version(layout, batch, count) if version == "auto" else version) == "v1":
        return "forward_v1", _grid_by_bag(layout, batch)
    steps = _V2_STEPS[weight.element_size()]
    pooling = grids.Pooling(features, shape.slices, shape.lanes_per_lookup, _LOOKUP.kPooledBlocks, steps)
    return "forward_v2", grids.pooled(device, pooling, count, batch)


def forward(
    layout: Layout, lookups: Lookups, weight: Tensor, output: Tensor, version: str, cache: Cache | None
) -> None:
    count, batch = lookups.indices.numel(), arguments.batch_size(layout, lookups.offsets)
    _read_rows(*_choose_forward(layout, weight, count, batch, version), layout, lookups, weight, output, cache)


def weights_grad(
    layout: Layout, lookups: Lookups, weight: Tensor, output_grad: Tensor, result: Tensor, cache: Cache | None
) -> None:
    grid = _grid_by_bag(layout, output_grad.shape[0])
    _read_rows("weights_grad", grid, layout, lookups, weight, output_grad, cache, result)


def sorter(layout: Layout, lookups: Lookups, result: Sorted) -> Callable[[], None]:
    """Gets the kernels of a sort, and returns what queues them."""
    count, tables, threads = lookups.indices.numel(), len(layout.tables), _SORT.kThreads
    small = count <= _shape(layout).small_sort
    blocks, passes = count // _SORT.kTile + tables, _shape(layout).sort_passes
    bundle_bits = maximum(3, blocks.bit_length() // 2 + 1)
    bundles = (blocks >> bundle_bits) + tables + 1
    pass_bytes = 4 * _SORT.kBins * bundles
    counts = {
        "table_extents": 16 * tables,
        "extents": 16 * blocks,
        "tile_counts": 2 * _SORT.kBins * blocks,
        "bundle_counts": passes * pass_bytes,
    }
    spares = {"entries": result.entries.nbytes, "scales": result.scales.nbytes}
    workspace = Workspace(result.entries, **spares, **({} if small else counts))
    fields = {
        **arguments.lookup_fields(layout, lookups, reporting=False),
        "sorted": arguments.sorted_fields(result),
        "spare": {name: workspace.regions[name] for name in spares},
        **{name: workspace.regions.get(name) for name in counts},
        "bundle_bits": bundle_bits,
        "pass_number": 0,
        **arguments.source_fields(lookups),
    }
    macros = {"SMALL": small, **arguments.sort_macros(layout, lookups)}
    kernels = {
        name: cuda.kernel(result.entries.device, "tbe/sort.cu", f"tbe_sort_{name}", fields, **macros)
        for name in (["small"] if small else ["plan", "keys", "count", "move"])
    }

    def queue() -> None:
        if small:
            return kernels["small"](tables, threads)
        kernels["plan"](1 + bundles * passes, threads)
        for number in range(passes):
            own = workspace.regions["bundle_counts"] + pass_bytes * number
            for name in "count" if number else "keys", "move":
                kernels[name](blocks, threads, bundle_counts=own, pass_number=number)

    return queue


def sort(layout: Layout, lookups: Lookups, result: Sorted) -> None:
    sorter(layout, lookups, result)()


def merge(first: Sorted, second: Sorted, source_shift: int, merged: Sorted) -> None:
    fields = arguments.merge_fields(first, second, source_shift, merged)
    blocks = merged.entries.shape[0] // _MERGE.kTile + merged.segments.shape[0]
    cuda.kernel(merged.entries.device, "tbe/merge.cu", "tbe_merge", fields, RAW=merged.raw)(blocks, _MERGE.kThreads)


def _aligned(layout: Layout, grad: Tensor) -> Tensor:
    """The vector width sets the order of sums, so it must not depend on where the gradient happens to lie."""
    size = grad.element_size()
    if (grad.data_ptr() | grad.stride(0) * size) % min(16, _shape(layout).widest_grad_vector * size):
        return grad.new_empty(grad.shape).copy_(grad)
    return grad


def update(layout: Layout, gradient: Gradient, target: Target, cache: Cache | None) -> None:
    gradient = gradient._replace(output_grad=(grad := _aligned(layout, gradient.output_grad)))
    shape, tables, count = _shape(layout), len(layout.tables), gradient.lookups.entries.shape[0]
    element_size, addresses = grad.element_size(), 0
    if target.weight is not None:
        element_size, addresses = max(element_size, target.weight.element_size()), target.weight.data_ptr()
        for state in target.element_states:
            addresses |= state.data_ptr()
    macros = arguments.update_macros(layout, gradient, target, cache is not None)
    macros["VECTORS"] = _vectors(shape.grad_vectors, element_size, addresses % 16 == 0)
    macros["WIDE"] = shape.widest > _SLICE
    macros["PLACE"] = "u32" if grad.shape[0] * grad.stride(0) + layout.width < 2**32 else "u64"

    chunks = minimum(count // shape.smallest_chunk, _UPDATE_WANTED_CHUNKS + 2 * count // _UPDATE.kChunk) + tables
    # Floats for partial sums: two rows a chunk, but no more than 16 bytes a lookup once chunks fill the GPU.
    ample = maximum(2 * _SLICE * count // _UPDATE.kChunk + 1, 2 * _UPDATE_WANTED_CHUNKS * min(shape.widest, 1024))
    room = minimum(2 * shape.widest * chunks, ample)
    floats = room + 2 * shape.table_dims + 8 * tables
    workspace = Workspace(grad, step=64, chunks=16 * (tables + 1), tickets=4 * chunks, partials=4 * floats)
    fields = {
        "u": arguments.update_fields(layout, gradient, target, cache),
        **workspace.regions,
        "ticket_count": chunks,
        "wanted_chunks": _UPDATE_WANTED_CHUNKS,
        "partial_room": room,
    }
    begin = cuda.kernel(grad.device, "tbe/update.cu", "tbe_update_plan", fields, **macros)
    run = cuda.kernel(grad.device, "tbe/update.cu", "tbe_update", fields, **macros)
    begin(1 + minimum(ceil_div(chunks, 1024), 128), _UPDATE.kPlanThreads)
    run(ceil_div(chunks, _UPDATE.kThreads // _WARP), _UPDATE.kThreads)
