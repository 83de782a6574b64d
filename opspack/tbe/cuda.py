"""Sizes the grids and workspaces of the CUDA embedding kernels, and launches them. Nothing here waits for the GPU."""

import functools

import torch
from torch import Tensor

from opspack.runtime import cuda
from opspack.runtime.dispatch import address
from opspack.tbe import arguments
from opspack.tbe.layout import Layout
from opspack.tbe.records import Cache, Gradient, Lookups, Sorted, Target

# These mirror constants of the kernels.
_SLICE = 256
_V2_THREADS = 128
_SORT_THREADS, _SORT_TILE, _SORT_DIGIT_BITS = 256, 4096, 10
_UPDATE_WARPS, _UPDATE_CHUNK = 2, 128

_UPDATE_WANTED_CHUNKS = 8192  # Not scaled by the GPU's size, so that the order of sums is the same on every model.
_V2_STEPS = 64
_V1_MOST_THREADS = 200_000

Grid = tuple[int, int, int]
"""Blocks, threads, and how the kernel splits the work."""


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _vector(*sizes: int) -> int:
    """The widest vector, in elements, that all of `sizes` are a multiple of."""
    return next(width for width in (8, 4, 1) if all(size % width == 0 for size in sizes))


class _Shape:
    """What the launchers need to know of a layout, worked out once."""

    def __init__(self, layout: Layout) -> None:
        dims = layout.feature_dims
        self.lanes = sum(map(arguments.group_lanes, dims))
        self.slices = sum(_ceil_div(dim, _SLICE) for dim in dims)
        self.lanes_per_lookup = sum(arguments.group_lanes(dim) * _ceil_div(dim, _SLICE) for dim in dims) / len(dims)
        self.widest = max(dims)
        self.smallest_chunk = max(16 // _ceil_div(self.widest, _SLICE), 2)
        self.table_dims = sum(table.dim for table in layout.tables)
        self.sort_passes = max(
            _ceil_div((table.rows - 1 | 1).bit_length(), _SORT_DIGIT_BITS) for table in layout.tables
        )
        self.row_vectors = frozenset(map(_vector, dims))
        self.output_vector = _vector(layout.width, *layout.columns)
        grad_vectors = [_vector(table.dim, layout.width) for table in layout.tables]
        for table, column in zip(layout.feature_tables, layout.columns, strict=True):
            grad_vectors[table] = _vector(grad_vectors[table], column)
        self.grad_vectors, self.widest_grad_vector = frozenset(grad_vectors), max(grad_vectors)


_shape = functools.cache(_Shape)


@functools.cache
def _vectors(wanted: frozenset[int], element_size: int, misalignment: int) -> int:
    """The `VECTORS` macro. `misalignment` is not 0 unless the tables and their states start at multiples of 16."""
    return 1 if misalignment else sum({min(vector, 16 // element_size) for vector in wanted})


def _workspace(device: torch.device, *sizes: int) -> tuple[Tensor, list[int]]:
    """One allocation, to be held until the launches are queued, and the addresses of regions of `sizes` bytes."""
    memory = torch.empty(sum(sizes) + 128 * len(sizes), dtype=torch.uint8, device=device)
    start, starts = memory.data_ptr(), []
    for size in sizes:
        starts.append(start)
        start += size + -size % 128
    return memory, starts


def choose_version(layout: Layout, batch: int, lookups: int) -> str:
    """The forward kernel that `kernel="auto"` takes.

    v2's set-up, a microsecond or two, pays unless bags are short and so few that v1 has them all in flight at once.
    """
    shape = _shape(layout)
    short = lookups <= 2 * batch * len(layout.feature_dims) and shape.widest <= _SLICE
    return "v1" if short and batch * shape.lanes <= _V1_MOST_THREADS else "v2"


def compile_reader(
    name: str, layout: Layout, lookups: Lookups, weight: Tensor, output_dtype: torch.dtype, cached: bool
) -> cuda.Kernel:
    shape = _shape(layout)
    return cuda.kernel(
        weight.device,
        f"tbe/{name}.cu",
        f"tbe_{name}",
        WEIGHT=weight.dtype,
        OUTPUT=output_dtype,
        VECTORS=_vectors(shape.row_vectors, weight.element_size(), weight.data_ptr() % 16),
        CACHED=cached,
        OUTPUT_VECTOR=shape.output_vector,
        **arguments.lookup_macros(layout, lookups),
    )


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
    kernel = compile_reader(name, layout, lookups, weight, output.dtype, cache is not None)
    blocks, threads, split = grid
    fields = *arguments.lookup_fields(layout, lookups, grad is None), weight.data_ptr(), output.data_ptr()
    kernel(blocks, threads, *fields, address(grad), split, *(cache.fields() if cache else ()))


def _grid_by_bag(layout: Layout, batch: int) -> Grid:
    tiles = _ceil_div(batch, 32)
    return _ceil_div(tiles * _shape(layout).lanes, arguments.V1_WARPS), 32 * arguments.V1_WARPS, tiles


def shared_blocks(device: torch.device, lanes: float, slices: int, each: int) -> int:
    """The blocks that `share.cuh` hands out by work, where all lookups and bags together take `lanes` lanes.

    A lane group gets about `each` of them, or as few as 4 until the GPU is full. With the block that each slice adds,
    the blocks make whole waves: a last wave of a few takes as long as a full one.
    """
    steps, wave = int(lanes) // _V2_THREADS, 1024 // _V2_THREADS * cuda.multiprocessors(device)
    waves = max((steps // each + slices + wave // 2) // wave, _ceil_div(2 * slices, wave))
    return max(1, min(steps // 4, waves * wave - slices))


def plan_forward(layout: Layout, device: torch.device, count: int, batch: int, version: str) -> tuple[str, Grid]:
    """The kernel and the grid for `count` lookups."""
    shape, bags = _shape(layout), batch * len(layout.feature_tables)
    if not layout.pooled:
        multiprocessors = cuda.multiprocessors(device)
        # A warp takes 32 rows, or fewer if they are wide or too few to fill the GPU.
        rows = max(1, min(32, 8192 // layout.width, count // (16 * multiprocessors)), 32 // shape.lanes_per_lookup)
        blocks = max(_ceil_div(count, 4 * int(rows)), min(_ceil_div(bags, 128), multiprocessors))
        return "forward_unpooled", (blocks, 128, int(rows))
    if (choose_version(layout, batch, count) if version == "auto" else version) == "v1":
        return "forward_v1", _grid_by_bag(layout, batch)
    blocks = shared_blocks(device, (count + bags) * shape.lanes_per_lookup, shape.slices, _V2_STEPS)
    return "forward_v2", (blocks + shape.slices if batch else 0, _V2_THREADS, blocks)


def forward(
    layout: Layout, lookups: Lookups, weight: Tensor, output: Tensor, version: str, cache: Cache | None
) -> None:
    count, batch = lookups.indices.numel(), arguments.batch_size(layout, lookups.offsets)
    _read_rows(*plan_forward(layout, weight.device, count, batch, version), layout, lookups, weight, output, cache)


def weights_grad(
    layout: Layout, lookups: Lookups, weight: Tensor, output_grad: Tensor, result: Tensor, cache: Cache | None
) -> None:
    _read_rows(
        "weights_grad", _grid_by_bag(layout, len(output_grad)), layout, lookups, weight, output_grad, cache, result
    )


def small_batch(layout: Layout) -> int:
    """The most lookups that one kernel sorts. One block may get them all, so both the sum and the mean count."""
    return min(len(layout.tables), 8) * _SORT_TILE


def compile_sort(layout: Layout, lookups: Lookups) -> list[cuda.Kernel]:
    """The one kernel that sorts this batch if it is small, or else those that clear, make keys, count and move."""
    small = lookups.indices.numel() <= small_batch(layout)
    macros = {"SMALL": small, "POOLED": layout.pooled, **arguments.lookup_macros(layout, lookups)}
    names = ["small"] if small else ["clear", "keys", "count", "move"]
    return [cuda.kernel(lookups.indices.device, "tbe/sort.cu", f"tbe_sort_{name}", **macros) for name in names]


def sort_small(kernel: cuda.Kernel, tables: int, fields: tuple[int, ...], entries: Tensor, scales: Tensor) -> None:
    size = entries.nbytes
    spares = entries.new_empty((size + scales.nbytes) // 4)  # For the entries, and then their scales.
    kernel(tables, _SORT_THREADS, *fields, spares.data_ptr(), spares.data_ptr() + size, 0, 0, 0, 0, 0)


def sort(layout: Layout, lookups: Lookups, result: Sorted) -> None:
    kernels, device, tables = compile_sort(layout, lookups), lookups.indices.device, len(layout.tables)
    fields = *arguments.lookup_fields(layout, lookups, reporting=False), *arguments.sorted_fields(result)
    if len(kernels) == 1:
        return sort_small(kernels[0], tables, fields, result.entries, result.scales)
    spare_sizes = result.entries.nbytes, result.scales.nbytes
    (clear, make_keys, count_digits, move), count = kernels, lookups.indices.numel()
    blocks, bins, passes = count // _SORT_TILE + tables, 1 << _SORT_DIGIT_BITS, _shape(layout).sort_passes
    bundle_bits = max(3, blocks.bit_length() // 2 + 1)
    bundles = (blocks >> bundle_bits) + tables + 1
    _held, (*regions, counts) = _workspace(
        device, *spare_sizes, 16 * blocks, 2 * bins * blocks, 4 * bins * bundles * passes
    )
    clear(bundles * passes, _SORT_THREADS, *fields, *regions, counts, 0, 0)
    for number in range(passes):
        own = *fields, *regions, counts + 4 * bins * bundles * number, bundle_bits, number
        (count_digits if number else make_keys)(blocks, _SORT_THREADS, *own)
        move(blocks, _SORT_THREADS, *own)


def merge(first: Sorted, second: Sorted, source_shift: int, merged: Sorted) -> None:
    kernel = cuda.kernel(merged.entries.device, "tbe/merge.cu", "tbe_merge")
    blocks = _ceil_div(len(merged.entries) + len(merged.segments), 256)
    kernel(blocks, 256, *arguments.merge_fields(first, second, source_shift, merged))


class Updater:
    """The update's kernels for gradients and targets like the given ones, with any number of lookups."""

    def __init__(self, layout: Layout, gradient: Gradient, target: Target, cached: bool) -> None:
        self._shape, self._tables, grad = _shape(layout), len(layout.tables), gradient.output_grad
        self._device, element_size, addresses = grad.device, grad.element_size(), 0
        if target.weight is not None:
            element_size, addresses = max(element_size, target.weight.element_size()), target.weight.data_ptr()
            for state in target.element_states:
                addresses |= state.data_ptr()
        macros = arguments.update_macros(layout, gradient, target, cached)
        macros["VECTORS"] = _vectors(self._shape.grad_vectors, element_size, addresses % 16)
        macros["WIDE"] = self._shape.widest > _SLICE
        macros["PLACE"] = "u32" if is_near(layout, grad) else "u64"
        self._plan = cuda.kernel(self._device, "tbe/update.cu", "tbe_update_plan", **macros)
        self._run = cuda.kernel(self._device, "tbe/update.cu", "tbe_update", **macros)

    def __call__(self, count: int, fields: tuple[int, ...]) -> None:
        """`fields` are those of `Update`."""
        shape, tables = self._shape, self._tables
        chunks = min(count // shape.smallest_chunk, _UPDATE_WANTED_CHUNKS + 2 * count // _UPDATE_CHUNK) + tables
        # Floats for partial sums: two rows a chunk, but no more than 16 bytes a lookup once chunks fill the GPU.
        ample = max(2 * _SLICE * count // _UPDATE_CHUNK + 1, 2 * _UPDATE_WANTED_CHUNKS * min(shape.widest, 1024))
        room = min(2 * shape.widest * chunks, ample)
        floats = room + 2 * shape.table_dims + 8 * tables
        _held, regions = _workspace(self._device, 64, 16 * (tables + 1), 4 * chunks, 4 * floats)
        fields = *fields, *regions, chunks, _UPDATE_WANTED_CHUNKS, room
        self._plan(1 + min(_ceil_div(chunks, 1024), 128), 256, *fields)
        self._run(_ceil_div(chunks, _UPDATE_WARPS), 32 * _UPDATE_WARPS, *fields)


def is_near(layout: Layout, grad: Tensor) -> bool:
    """Whether 32 bits can index the output's gradient."""
    return grad.shape[0] * grad.stride(0) + layout.width < 2**32


def is_aligned(layout: Layout, grad: Tensor) -> bool:
    size = grad.element_size()
    return not (grad.data_ptr() | grad.stride(0) * size) % min(16, _shape(layout).widest_grad_vector * size)


def update(layout: Layout, gradient: Gradient, target: Target, cache: Cache | None) -> None:
    # The vector width sets the order of sums, so it must not depend on where the gradient happens to lie.
    if not is_aligned(layout, gradient.output_grad):
        gradient = gradient._replace(output_grad=gradient.output_grad.clone(memory_format=torch.contiguous_format))
    fields = *arguments.update_fields(layout, gradient, target), *(cache.fields() if cache else ())
    Updater(layout, gradient, target, cache is not None)(gradient.lookups.entries.shape[0], fields)
