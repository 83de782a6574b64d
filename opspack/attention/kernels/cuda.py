"""Launches `csrc/attention/list_tiles.cu`, and then the Triton kernels of `flash.py`."""

import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from opspack.attention.kernels import reference, tilings
from opspack.attention.kernels.problem import Grads, Problem, batch_fields
from opspack.attention.kernels.tilings import Tiling
from opspack.jagged.kernels import matmul
from opspack.jagged.kernels.offsets import Offsets
from opspack.meta.attention import MAX_ROW
from opspack.runtime import cuda, triton_kernels
from opspack.runtime.integers import ceil_div, maximum, minimum, pin
from opspack.runtime.plans.recorder import planned
from opspack.runtime.plans.tape import refuse
from opspack.runtime.sources import CompilerMissingError, constants

_C = constants("attention/list_tiles.cu")
_LISTING_BLOCKS = 64  # Each of them reads all the offsets.
_DELTA_ROWS = 32


class _TritonMissingError(CompilerMissingError):
    ops = "attention"


_fitted: dict[tuple[Any, ...], Tiling] = {}
"""What stands in for a tiling that is too large for a GPU."""
_flaws: dict[tuple[torch.device, torch.dtype], str] = {}
"""Why Triton cannot serve."""


@functools.cache
def _flash() -> ModuleType:
    from opspack.attention.kernels import flash

    return flash


@functools.cache
def _architecture(device: torch.device) -> int:
    return cuda.architecture(device.index)


@planned
def _list_tiles(
    keys: Sequence[Any], queries: Sequence[Any], targets: Tensor | None, context: int, rows: int, tile: int, both: bool
) -> Tensor:
    """Checks the batch. Tiles cover the queries, or `both` those and the keys, and have at most `rows` rows."""
    own = Offsets(*keys)
    # The number of tiles has a record, and the rows before and after the sequences may each end in a partial tile.
    records = rows // tile + minimum(own.segments, rows) + 3
    tiles = own.entries.new_empty((records, _C.kTileWords), dtype=torch.int32)
    fields = {
        "tiles": tiles,
        "shift": pin(tile).bit_length() - 1,
        "with_keys": both,
        "batch": batch_fields(own, Offsets(*queries), targets, context),
    }
    blocks = maximum(minimum(ceil_div(own.segments, _C.kThreads), _LISTING_BLOCKS), 1)
    cuda.kernel(tiles.device, "attention/list_tiles.cu", "list_tiles", fields)(blocks, _C.kThreads)
    return tiles


def _tiles_and_grid(problem: Problem, tiling: Tiling, backward: bool) -> tuple[Tensor, tuple[int]]:
    keys, queries, heads = problem.keys, problem.queries, problem.q.shape[1]
    rows = queries.limit + (keys.limit if backward and queries is not keys else 0)
    tiles = _list_tiles(tuple(keys), tuple(queries), problem.targets, problem.context, rows, tiling.tile, backward)
    # Only the device knows the number of tiles. The grid has about the least that it can be, or the most.
    least = maximum(ceil_div(rows, tiling.tile), minimum(keys.segments, rows))
    slots = least if tiling.repeats else tiles.shape[0] - 1
    return tiles, (slots * heads if rows else 0,)


def _constants(problem: Problem) -> dict[str, Any]:
    q, v = problem.q, problem.v
    exact = q.dtype == torch.float32
    may_round = not exact or torch.backends.cuda.matmul.fp32_precision == "tf32"
    architecture = _architecture(q.device)
    return {
        "QK": q.shape[2],
        "V": v.shape[2],
        "PACK": math.gcd(16 // q.element_size(), q.shape[2], v.shape[2]),
        "SOFTMAX": problem.softmax,
        "MARKED": problem.targets is not None or problem.context > 0,
        "TANH": not (exact or problem.softmax) and architecture >= 75,
        "PRECISION": "tf32" if may_round else "tf32x3" if architecture >= 80 else "ieee",
    }


def _strided(tensors: Sequence[Tensor], pack: int) -> list[Any]:
    """For each tensor: itself or a copy, its row stride, and its head stride in packs of `pack` elements."""
    arguments: list[Any] = []
    for tensor in tensors:
        row, head, column = tensor.stride()
        if column != 1 or row % pack or head % pack or row > MAX_ROW or tensor.data_ptr() % (pack * tensor.itemsize):
            tensor = tensor.new_empty(tensor.shape).copy_(tensor)
            row, head, _ = tensor.stride()
        arguments += tensor, row, head // pack
    return arguments


def _launch(problem: Problem, backward: bool, inputs: Sequence[Tensor], outputs: Callable[[], Sequence[Any]]) -> None:
    """Runs a kernel on the largest tiling, up to the table's, for which the GPU has the shared memory."""
    q, options = problem.q, _constants(problem)
    if flaw := _flaws.get((q.device, q.dtype)):
        raise _TritonMissingError(flaw)
    rows, segments = problem.queries.limit, problem.keys.segments
    longest = problem.max_length if problem.queries is problem.keys else None
    kind = tilings.kind_of(rows, segments, longest, q.element_size(), _architecture(q.device))
    wanted = tilings.choose(kind, max(options["QK"], options["V"]), backward)
    key = q.device, q.dtype, backward, wanted, *options.values()
    strided = _strided(inputs, options["PACK"])
    scalars = q.shape[1], rows, problem.behind, problem.ahead, problem.context, problem.scale, 1 / problem.divisor
    while True:
        tiling = _fitted.get(key, wanted)
        tiles, grid = _tiles_and_grid(problem, tiling, backward)
        if not grid[0]:
            return
        sizes = {"TILE": tiling.tile, "STEP": tiling.step, "REPEATS": tiling.repeats}
        resources = {"num_warps": tiling.warps, "num_stages": tiling.stages, "maxnreg": tiling.registers}
        try:
            kernel = _flash().differentiate if backward else _flash().attend
            args = *strided, *outputs(), tiles, *scalars
            return triton_kernels.launch(kernel, *grid, q, *args, **options, **sizes, **resources)
        except Exception as error:
            if type(error).__name__ != "OutOfResources" or not (smaller := tilings.smaller(tiling)):
                _check_triton(q)  # If that runs, the fault is the kernel's.
                raise
            _fitted[key] = smaller


def _check_triton(like: Tensor) -> None:
    try:
        matmul.check_triton(like.device, like.dtype)
    except CompilerMissingError as error:
        _flaws[like.device, like.dtype] = str(error)
        raise _TritonMissingError(str(error)) from None


def attend(problem: Problem, out: Tensor, log_sums: Tensor) -> None:
    triton_kernels.decline_plans()
    if out.dtype == torch.float64:
        return reference.attend(problem, out, log_sums)
    _launch(problem, False, (problem.q, problem.k, problem.v), lambda: (out, log_sums if problem.softmax else None))


def differentiate(problem: Problem, grad: Tensor, out: Tensor | None, log_sums: Tensor, grads: Grads) -> None:
    refuse("Triton, or for fp64 the reference")
    if grad.dtype == torch.float64:
        return reference.differentiate(problem, grad, out, log_sums, grads)
    grad, *strides = _strided([grad], pack := _constants(problem)["PACK"])

    def outputs() -> Sequence[Any]:
        if not problem.softmax:
            return *grads, None, None
        rows, heads, width = grad.shape
        deltas = log_sums.new_empty(log_sums.shape)
        if rows:
            kernel = _flash().sum_deltas[(ceil_div(rows, _DELTA_ROWS) * heads,)]
            kernel(grad, *strides, out, deltas, heads, rows, problem.divisor, V=width, PACK=pack, ROWS=_DELTA_ROWS)
        return *grads, log_sums, deltas

    _launch(problem, True, (problem.q, problem.k, problem.v, grad), outputs)
