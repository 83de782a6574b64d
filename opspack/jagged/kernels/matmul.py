"""The two jagged matrix products: Triton on CUDA (`tiles.py`), and `csrc/jagged/products.cpp` on the CPU."""

import functools
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opspack.jagged.kernels import segments
from opspack.jagged.kernels.offsets import Offsets
from opspack.jagged.kernels.split_segments import SHORT, THREADS, Cut, Lanes, ceil_log2, computed, mean_length
from opspack.runtime import cpu, cuda, faults, pages, triton_kernels
from opspack.runtime.dispatch import Backends
from opspack.runtime.fields import Fields
from opspack.runtime.integers import gcd, pin
from opspack.runtime.plans.recorder import planned
from opspack.runtime.plans.tape import current
from opspack.runtime.sources import CompilerMissingError

_CPU_SHIFT = 10


class Tiling(NamedTuple):
    shift: int  # A chunk has 2^shift rows.
    rows: int
    left: int
    right: int
    warps: int
    stages: int


def _side(size: int, most: int) -> int:
    return min(max(1 << ceil_log2(size), 16), most)


def dense_tiling(mean: int, left: int, right: int, itemsize: int) -> Tiling:
    most = 256 // itemsize
    inner = _side(left, most) if left <= most else most // 2
    right, stages = _side(right, most), 1 if left <= most else 3  # Only a loop over `left` gains from a pipeline.
    if mean <= SHORT:
        return Tiling(10, 16, inner, right, 2 if inner * right <= 4096 else 4, stages)
    return Tiling(8, 64, inner, right, 4, stages)


def jagged_tiling(mean: int, left: int, right: int, itemsize: int) -> Tiling:
    most = 256 // itemsize
    left, right = _side(left, most), _side(right, most)
    # A partial result is as large as many rows, so chunks are long.
    return Tiling(11, 16, left, right, 4, 2) if mean <= SHORT else Tiling(11, 32, left, right, 4, 4)


def _smaller(tiling: Tiling) -> Tiling | None:
    """One that takes less shared memory, over the same chunks."""
    if tiling.stages > 2:
        return tiling._replace(stages=tiling.stages - 1)
    if max(tiling.left, tiling.right, tiling.rows) == 16:
        return None
    if tiling.rows > max(tiling.left, tiling.right):
        return tiling._replace(rows=tiling.rows // 2)
    if tiling.left > tiling.right:
        return tiling._replace(left=tiling.left // 2)
    return tiling._replace(right=tiling.right // 2)


class _TritonMissingError(CompilerMissingError):
    ops = "the jagged matrix products"


_fitted: dict[tuple[str, torch.device, torch.dtype, Tiling], Tiling] = {}
"""What stands in for a tiling that is too large for a GPU."""
_flaws: dict[tuple[torch.device, torch.dtype], str] = {}
"""Why Triton cannot serve."""


@functools.cache
def _tiles() -> ModuleType:
    from opspack.jagged.kernels import tiles

    return tiles


def check_triton(device: torch.device, dtype: torch.dtype) -> None:
    """Raises `CompilerMissingError` unless Triton can run a test program."""
    if current.tape is not None:  # Packaging has no reference to fall back on, so it keeps the first error.
        return
    if (device, dtype) not in _flaws:
        square = torch.zeros(16, 16, dtype=dtype, device=device)
        try:
            with torch.cuda.device_of(square):
                _tiles().probe[(1,)](square)
            return
        except ImportError as error:
            _flaws[device, dtype] = f"Triton could not be imported ({error}); install torch's release of it"
        except Exception as error:
            cause = (str(error).strip() or repr(error)).splitlines()[-1]
            _flaws[device, dtype] = (
                f"Triton cannot run a test program in {dtype} ({cause}); "
                "it needs a C compiler, Python's headers and a GPU that it supports"
            )
    raise _TritonMissingError(_flaws[device, dtype])


def _launch(name: str, out: Tensor, tiling: Tiling, launch: Callable[[ModuleType, Tiling], None]) -> None:
    """Calls `launch` with the largest tiling, up to this one, for which the GPU has the shared memory."""
    key = name, out.device, out.dtype, tiling
    while True:
        try:
            return launch(_tiles(), _fitted.get(key, tiling))
        except Exception as error:
            if type(error).__name__ != "OutOfResources" or not (smaller := _smaller(_fitted.get(key, tiling))):
                check_triton(out.device, out.dtype)  # If that runs, the fault is the kernel's.
                raise
            _fitted[key] = smaller


def _options(tiling: Tiling, dtype: torch.dtype) -> dict[str, int | str]:
    tf32 = dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    sizes = {"ROWS": tiling.rows, "LEFT": tiling.left, "RIGHT": tiling.right}
    return {**sizes, "PRECISION": "tf32" if tf32 else "ieee", "num_warps": tiling.warps, "num_stages": tiling.stages}


def _require_triton(out: Tensor) -> None:
    if _flaws and (flaw := _flaws.get((out.device, out.dtype))):
        raise _TritonMissingError(flaw)


@planned
def _list_pieces(
    out: Tensor, partials: Tensor | None, offsets: Sequence[Any], max_length: int, shift: int, writes_rows: bool
) -> Tensor:
    """Checks the offsets, lists each worker's piece, and if `out` has rows, zeroes those that no piece covers."""
    cut = Cut.of(Offsets(*offsets), max_length, shift, writes_rows)
    row_bytes = out.shape[1] * out.element_size() if writes_rows else 0
    pack_bytes = pin(gcd(16, row_bytes))
    # A segment gets one thread, or four if it may have rows to zero.
    lanes = Lanes(0, 2 if max_length < cut.offsets.limit else 0, 1)
    pieces = out.new_empty((3, cut.chunks + cut.offsets.segments), dtype=torch.int64)
    fields = segments.column_fields(
        cut,
        lanes,
        out=out if writes_rows else None,
        owners=pieces,
        width=row_bytes // pack_bytes,
        fault=faults.slot(out.device),
        results=[segments.region(out), segments.region(partials)],
    )
    kernel = cuda.kernel(
        out.device,
        "jagged/list_pieces.cu",
        "list_pieces",
        fields,
        DTYPE=torch.float16,
        PACK=pack_bytes // 2,
        WEIGHTED=0,
    )
    kernel(lanes.blocks(cut), THREADS)
    return pieces


@planned
def _sum_partials(
    out: Tensor, partials: Tensor, pieces: Tensor, offsets: Sequence[Any], max_length: int, shift: int
) -> None:
    cut, size = Cut.of(Offsets(*offsets), max_length, shift, False), partials.shape[1]
    pack = pin(gcd(16 // out.element_size(), size))
    lanes = Lanes.of(size // pack, 32)
    fields = segments.column_fields(cut, lanes, out=out, partials=partials, owners=pieces, width=size // pack)
    segments.merge_pieces(out, cut, lanes, fields, "Sum", pack, False)


def _dense_cuda(out: Tensor, x: Tensor, offsets: Offsets, y: Tensor, max_length: int) -> None:
    triton_kernels.decline_plans()
    if out.dtype == torch.float64:
        return _dense_reference(out, x, offsets, y, max_length)
    _require_triton(out)
    _, left, right = y.shape
    tiling = dense_tiling(mean_length(offsets, max_length), left, right, out.element_size())
    pieces = _list_pieces(out, None, tuple(offsets), max_length, tiling.shift, True)

    def launch(tiles: ModuleType, tiling: Tiling) -> None:
        workers, options = pieces.shape[1], _options(tiling, out.dtype)
        programs, args = workers * -(-right // tiling.right), (out, x, y, pieces, workers, left, right, *y.stride())
        triton_kernels.launch(tiles.multiply_dense, programs, out, *args, LEFT_FITS=left <= tiling.left, **options)

    if out.numel() and offsets.segments:
        _launch("dense", out, tiling, launch)


def _jagged_cuda(out: Tensor, x: Tensor, y: Tensor, offsets: Offsets, max_length: int) -> None:
    triton_kernels.decline_plans()
    if out.dtype == torch.float64:
        return _jagged_reference(out, x, y, offsets, max_length)
    _require_triton(out)
    _, left, right = out.shape
    tiling = jagged_tiling(mean_length(offsets, max_length), left, right, out.element_size())
    cut = Cut.of(offsets, max_length, tiling.shift, False)
    partials = cut.partials(out, left * right)
    pieces = _list_pieces(out, partials, tuple(offsets), max_length, tiling.shift, False)
    if not out.numel():
        return

    def launch(tiles: ModuleType, tiling: Tiling) -> None:
        workers, options = pieces.shape[1], _options(tiling, out.dtype)
        programs = workers * -(-left // tiling.left) * -(-right // tiling.right)
        args = out, x, y, pieces, workers, left, right, out if partials is None else partials, cut.chunks
        triton_kernels.launch(tiles.multiply_jagged, programs, out, *args, HAS_PARTIALS=partials is not None, **options)

    _launch("jagged", out, tiling, launch)
    if partials is not None:
        _sum_partials(out, partials, pieces, tuple(offsets), max_length, tiling.shift)


def _cpu_fields(out: Tensor, x: Tensor, y: Tensor, cut: Cut) -> Fields:
    return {
        "out": pages.for_result(out),
        "x": x,
        "y": y,
        "partials": None,
        "owners": None,
        "left": x.shape[1],
        "right": y.shape[-1],
        "transposed": not y.is_contiguous(),
        "fault": faults.slot(out.device),
        "cut": cut.fields(),
    }


def _dense_cpu(out: Tensor, x: Tensor, offsets: Offsets, y: Tensor, max_length: int) -> None:
    fields = _cpu_fields(out, x, y, Cut.of(offsets, max_length, _CPU_SHIFT, True))
    cpu.kernel("jagged/products.cpp", "multiply_dense", fields, DTYPE=out.dtype)()


def _jagged_cpu(out: Tensor, x: Tensor, y: Tensor, offsets: Offsets, max_length: int) -> None:
    cut = Cut.of(offsets, max_length, _CPU_SHIFT, False)
    kernel = cpu.kernel("jagged/products.cpp", "multiply_jagged", _cpu_fields(out, x, y, cut), DTYPE=out.dtype)
    kernel(partials=cut.partials(out, x.shape[1] * y.shape[1]), owners=cut.owners(out))


def _live_slices(offsets: Offsets, max_length: int) -> list[slice]:
    bounds = itertools.pairwise(offsets.checked().tolist())
    return [slice(begin, min(end, begin + max_length)) for begin, end in bounds]


def _dense_reference(out: Tensor, x: Tensor, offsets: Offsets, y: Tensor, max_length: int) -> None:
    out.zero_()
    for matrix, rows in zip(y, _live_slices(offsets, max_length), strict=True):
        out[rows] = x[rows].to(computed(x.dtype)) @ matrix.to(computed(x.dtype))


def _jagged_reference(out: Tensor, x: Tensor, y: Tensor, offsets: Offsets, max_length: int) -> None:
    for segment, rows in enumerate(_live_slices(offsets, max_length)):
        out[segment] = x[rows].T.to(computed(x.dtype)) @ y[rows].to(computed(x.dtype))


multiply_dense = Backends(_dense_cuda, _dense_cpu, _dense_reference)
"""`multiply_dense(device, out, x, offsets, y, max_length)`. Either `y` or `y.mT` is contiguous."""

multiply_jagged = Backends(_jagged_cuda, _jagged_cpu, _jagged_reference)
"""`multiply_jagged(device, out, x, y, offsets, max_length)`"""
