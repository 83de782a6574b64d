"""Sizes the grids and workspaces of the CUDA embedding kernels, and launches them. Nothing here waits for the GPU."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from opspack.runtime import cuda
from opspack.runtime.integers import ceil_div, maximum, minimum, scaled
from opspack.runtime.sources import constants
from opspack.tbe.kernels import arguments
from opspack.tbe.kernels.records import Cache, Gradient, Lookups, Sorted, Target
from opspack.tbe.layout import Layout

_LOOKUP, _PARTITION = constants("tbe/lookup.cuh"), constants("tbe/partition.cuh")
_SORT, _UPDATE, _MERGE = constants("tbe/sort.cu"), constants("tbe/update.cu"), constants("tbe/merge.cu")
_WARP, _SLICE = _LOOKUP.kWarp, _LOOKUP.kSlice

_UPDATE_WANTED_CHUNKS = 8192  # Not scaled by the GPU's size, so that the order of sums is the same on every model.
_V2_STEPS = 64
_V1_MOST_THREADS = 200_000

Grid = tuple[int, int, int]
"""Blocks, threads, and how the kernel splits the work."""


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
        self.small_sort = min(len(sorted_tables), 8) * _SORT.kTile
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
    grid: Grid,
    layout: Layout,
    lookups: Lookups,
    weight: Tensor,
    output: Tensor,
    cache: Cache | None,
    grad: Tensor | None = None,
) -> None:
    shape, (blocks, threads, split) = _shape(layout), grid
    cuda.kernel(
        weight.device,
        f"tbe/{name}.cu",
        f"tbe_{name}",
        arguments.reader_fields(layout, lookups, weight, output, grad, cache),
        WEIGHT=weight.dtype,
        OUTPUT=output.dtype,
        VECTORS=_vectors(shape.row_vectors, weight.element_size(), weight.data_ptr() % 16 == 0),
        CACHED=cache is not None,
        FRESH=lookups.located is not None,
        OUTPUT_VECTOR=shape.output_vector,
        **arguments.lookup_macros(layout, lookups),
    )(blocks, threads, split=split)


def _grid_by_bag(layout: Layout, batch: int) -> Grid:
    tiles = ceil_div(batch, _WARP)
    return ceil_div(tiles * _shape(layout).lanes, arguments.BAG_WARPS), _LOOKUP.kBagThreads, tiles


def shared_blocks(device: torch.device, lanes: int, slices: int, each: int) -> int:
    """The blocks that `partition.cuh` hands out by work, where all lookups and bags together take `lanes` lanes.

    A lane group gets about `each` of them, or as few as 4 until the GPU is full. With the block that each slice adds,
    the blocks make whole waves: a last wave of a few takes as long as a full one.
    """
    steps, wave = lanes // _PARTITION.kThreads, 1024 // _PARTITION.kThreads * cuda.multiprocessors(device)
    waves = maximum((steps // each + slices + wave // 2) // wave, ceil_div(2 * slices, wave))
    return maximum(1, minimum(steps // 4, waves * wave - slices))


def _choose_forward(layout: Layout, device: torch.device, count: int, batch: int, version: str) -> tuple[str, Grid]:
    """The kernel and the grid for `count` lookups."""
    shape, bags = _shape(layout), batch * len(layout.feature_tables)
    if not layout.pooled:
        multiprocessors, threads = cuda.multiprocessors(device), _LOOKUP.kBagThreads
        # A warp takes 32 rows, or fewer if they are wide or too few to fill the GPU.
        rows = minimum(_WARP, 8192 // layout.width, count // (16 * multiprocessors))
        rows = maximum(1, rows, int(_WARP // shape.lanes_per_lookup))
        blocks = maximum(ceil_div(count, arguments.BAG_WARPS * rows), minimum(ceil_div(bags, threads), multiprocessors))
        return "forward_unpooled", (blocks, threads, rows)
    if (choose_version(layout, batch, count) if version == "auto" else version) == "v1":
        return "forward_v1", _grid_by_bag(layout, batch)
    blocks = shared_blocks(device, scaled(count + bags, shape.lanes_per_lookup), shape.slices, _V2_STEPS)
    return "forward_v2", (blocks + shape.slices if batch else 0, _PARTITION.kThreads, blocks)


def forward(
    layout: Layout, lookups: Lookups, weight: Tensor, output: Tensor, version: str, cache: Cache | None
) -> None:
    count, batch = lookups.indices.numel(), arguments.batch_size(layout, lookups.offsets)
    _read_rows(*_choose_forward(layout, weight.device, count, batch, version), layout, lookups, weight, output, cache)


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
    counts = {"extents": 16 * blocks, "tile_counts": 2 * _SORT.kBins * blocks, "bundle_counts": passes * pass_bytes}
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
        for name in (["small"] if small else ["clear", "keys", "count", "move"])
    }

    def queue() -> None:
        if small:
            return kernels["small"](tables, threads)
        kernels["clear"](bundles * passes, threads)
        for number in range(passes):
            own = workspace.regions["bundle_counts"] + pass_bytes * number
            for name in "count" if number else "keys", "move":
                kernels[name](blocks, threads, bundle_counts=own, pass_number=number)

    return queue


def sort(layout: Layout, lookups: Lookups, result: Sorted) -> None:
    sorter(layout, lookups, result)()


def merge(first: Sorted, second: Sorted, source_shift: int, merged: Sorted) -> None:
    fields = arguments.merge_fields(first, second, source_shift, merged)
    blocks = ceil_div(merged.entries.shape[0] + merged.segments.shape[0], _MERGE.kThreads)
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
