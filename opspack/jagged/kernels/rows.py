"""Moves rows through a map: padding, unpadding, the elementwise ops and the selections. See `csrc/jagged/rows.h`."""

import functools
import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor
from torch.types import Number

from opspack.jagged.kernels import maps
from opspack.jagged.kernels.offsets import Offsets, ints_fields, take
from opspack.runtime import cpu, cuda, faults, pages
from opspack.runtime.dispatch import Backends, address

_THREADS = 256
_TILE_ROWS = 2048  # The most in any tile.
_TASK_BYTES = 1 << 18


class _Tuning(NamedTuple):
    tile: int  # The packs that a block writes.
    unroll: int  # Those that a thread has in flight.
    blocks: int  # Resident on a multiprocessor, which sets the registers of a thread.


_COPYING, _COPYING_NARROW, _COMPUTING = _Tuning(1024, 4, 6), _Tuning(2048, 4, 6), _Tuning(1024, 2, 6)


class Operands(NamedTuple):
    """out = (source found ? (values + other) * factor : fill) + addend"""

    values: Tensor
    other: Tensor | None = None
    factor: Tensor | None = None
    addend: Tensor | None = None
    fill: Number = 0


@functools.lru_cache(maxsize=64)
def _fill_words(dtype: torch.dtype, fill: Number, spelling: str) -> tuple[int, ...]:
    """16 bytes of `fill`. `spelling` tells apart numbers that compare equal, such as 0.0 and -0.0."""
    try:
        pattern = torch.full((16 // dtype.itemsize,), fill, dtype=dtype, device="cpu")
    except (RuntimeError, OverflowError) as error:
        raise ValueError(f"padding_value is {fill}, which {dtype} cannot hold; pass a value in its range") from error
    return struct.unpack("2q", bytes(pattern.view(torch.uint8).tolist()))


def _defines(out: Tensor, mapping: maps.Map | maps.Unpick, operands: Operands) -> tuple[torch.dtype, dict]:
    """The element type that the kernel sees, and its other macros."""
    name = type(mapping).__name__
    other = operands.other is not None and name != "Concat"
    factor, addend = operands.factor is not None, operands.addend is not None
    dtype = out.dtype if other or factor or addend or name == "Unpick" else torch.uint8
    return dtype, {"MAP": name, "LEVELS": _levels(mapping), "OTHER": other, "FACTOR": factor, "ADDEND": addend}


def _levels(mapping: maps.Map | maps.Unpick) -> int:
    return len(mapping.levels) if isinstance(mapping, maps.Nesting) else 1


def _checkers(mapping: maps.Map | maps.Unpick) -> int:
    """The blocks that check the offsets."""
    entries = 0
    for level in mapping.levels:
        entries += level.segments
    return min(entries // _THREADS + 1, 1024)


def _tile(count: int, most: int, device: torch.device) -> int:
    """Smaller than `most` where there would be too few blocks to fill the GPU."""
    return min(most, (count // (4 * _THREADS * cuda.multiprocessors(device)) + 1) * _THREADS)


def _move_cuda(out: Tensor, rows: int, mapping: maps.Map | maps.Unpick, operands: Operands) -> None:
    device = out.device
    dtype, defines = _defines(out, mapping, operands)
    pointers = [out.data_ptr(), *map(address, operands[:4])]
    row_bytes = out.nbytes // rows if rows else 0
    pack_bytes = math.gcd(16, row_bytes, *pointers)
    width = row_bytes // pack_bytes
    packs = rows * width
    tuning = _COMPUTING if dtype != torch.uint8 else _COPYING if pack_bytes == 16 else _COPYING_NARROW
    tile = _tile(packs, tuning.tile, device)
    defines["UNROLL"], defines["BLOCKS"] = tuning.unroll, tuning.blocks
    defines["TILE_ROWS"] = _TILE_ROWS if width < 8 else _TILE_ROWS // 8  # Shared memory is taken from the L1 cache.
    kernel = cuda.kernel(
        device, "jagged/rows.cu", "move_rows", DTYPE=dtype, PACK=pack_bytes // dtype.itemsize, **defines
    )
    fill = _fill_words(out.dtype, operands.fill, repr(operands.fill))
    checkers = _checkers(mapping)
    fields = (*pointers, rows, width, tile, *fill, faults.slot(device), *mapping.fields(), checkers)
    kernel(checkers + -(-packs // tile), _THREADS, *fields)


def _move_cpu(out: Tensor, rows: int, mapping: maps.Map | maps.Unpick, operands: Operands) -> None:
    dtype, defines = _defines(out, mapping, operands)
    kernel = cpu.kernel("jagged/rows.cpp", "move_rows", DTYPE=dtype, COMPUTES=dtype != torch.uint8, **defines)
    pointers = [pages.prefer_huge(out).data_ptr(), *map(address, operands[:4])]
    width = out.nbytes // rows // dtype.itemsize if rows else 0
    fill = _fill_words(out.dtype, operands.fill, repr(operands.fill))
    kernel(*pointers, rows, width, _TASK_BYTES // dtype.itemsize, *fill, faults.slot(out.device), *mapping.fields())


def combine(sources: Tensor, operands: Operands, jagged_source: bool) -> Tensor:
    """The kernel's formula in ATen ops. Operands that are read at the source have their rows in dimension 0."""
    values, other, factor, addend, fill = operands
    found = (sources >= 0)[(..., *[None] * (values.dim() - 1))]
    result = take(values, sources)
    if values.dtype in (torch.float16, torch.bfloat16):
        result = result.float()
    if other is not None:
        result = result + take(other, sources)
    if factor is not None:
        result = result * (take(factor, sources) if jagged_source else factor)
    result = torch.where(found, result, torch.full((), fill, dtype=values.dtype, device=values.device))
    return (result if addend is None else result + addend).to(values.dtype)


def _move_reference(out: Tensor, rows: int, mapping: maps.Map | maps.Unpick, operands: Operands) -> None:
    assert not isinstance(mapping, maps.Unpick)
    values, other, factor, addend, fill = operands
    if isinstance(mapping, maps.Concat):
        assert other is not None
        values, other = torch.cat([values, other]), None
    elif isinstance(mapping, maps.Unpad):
        values = values.flatten(0, len(mapping.levels))
        other = None if other is None else other.flatten(0, len(mapping.levels))
    elif isinstance(mapping, maps.Pad):
        out = out.flatten(0, len(mapping.levels))
        addend = None if addend is None else addend.view(out.shape)
    sources = mapping.sources(torch.arange(rows, device=out.device))
    out.copy_(combine(sources, Operands(values, other, factor, addend, fill), isinstance(mapping, maps.Pad)))


move = Backends(_move_cuda, _move_cpu, _move_reference)
"""`move(device, out, rows, map, operands)`. A row is `out.numel() / rows` elements."""


def _sources_cuda(out: Tensor, mapping: maps.Map, missing: int) -> None:
    device, rows = out.device, out.shape[0]
    defines: dict = {"MAP": type(mapping).__name__, "LEVELS": _levels(mapping), "TILE_ROWS": _TILE_ROWS}
    kernel = cuda.kernel(device, "jagged/sources.cu", "write_sources", DTYPE=out.dtype, **defines)
    tile, checkers = _tile(rows, _TILE_ROWS, device), _checkers(mapping)
    fields = (out.data_ptr(), rows, tile, missing, faults.slot(device), *mapping.fields(), checkers)
    kernel(checkers + -(-rows // tile), _THREADS, *fields)


def _sources_cpu(out: Tensor, mapping: maps.Map, missing: int) -> None:
    name = type(mapping).__name__
    kernel = cpu.kernel("jagged/sources.cpp", "write_sources", DTYPE=out.dtype, MAP=name, LEVELS=_levels(mapping))
    kernel(out.data_ptr(), out.shape[0], _TASK_BYTES // 8, missing, faults.slot(out.device), *mapping.fields())


def _sources_reference(out: Tensor, mapping: maps.Map, missing: int) -> None:
    sources = mapping.sources(torch.arange(out.shape[0], device=out.device))
    out.copy_(sources.masked_fill(sources < 0, missing))


write_sources = Backends(_sources_cuda, _sources_cpu, _sources_reference)
"""`write_sources(device, out, map, missing)` writes the map itself."""


def _link_in_order(picks: Tensor, segments: int) -> tuple[Tensor, Tensor]:
    """The first pick of each segment, and the next of each pick; -1 ends a list. It does not wait for the device."""
    count = picks.shape[0]
    keys, order = torch.where(picks < 0, segments, picks.long().clamp(max=segments)).sort(stable=True)
    nexts = torch.full_like(order, -1)
    nexts[order[:-1]] = torch.where(keys[1:] == keys[:-1], order[1:], -1)
    at = torch.searchsorted(keys, torch.arange(segments + 1, device=picks.device))
    return take(order, torch.where(at[1:] > at[:-1], at[:-1], -1), -1) if count else at[1:] - 1, nexts


def _unpick_cuda(out: Tensor, values: Tensor, source: Offsets, target: Offsets, picks: Tensor) -> None:
    if torch.are_deterministic_algorithms_enabled():
        heads, nexts = _link_in_order(picks, target.segments)
    else:
        links = picks.new_full((target.segments + source.segments,), -1, dtype=torch.int64)
        heads, nexts = links.split_with_sizes([target.segments, source.segments])
        fields = (heads.data_ptr(), nexts.data_ptr(), *ints_fields(picks), source.segments, target.segments)
        cuda.kernel(out.device, "jagged/link.cu", "link_picks")(-(-source.segments // _THREADS), _THREADS, *fields)
    _move_cuda(out, out.shape[0], maps.Unpick(target, source, heads, nexts), Operands(values))


def _unpick_cpu(out: Tensor, values: Tensor, source: Offsets, target: Offsets, picks: Tensor) -> None:
    heads, nexts = _link_in_order(picks, target.segments)
    _move_cpu(out, out.shape[0], maps.Unpick(target, source, heads, nexts), Operands(values))


def _unpick_reference(out: Tensor, values: Tensor, source: Offsets, target: Offsets, picks: Tensor) -> None:
    rows = maps.Pick(source, target, picks, None, 0).sources(torch.arange(len(values), device=out.device))
    sums = torch.zeros_like(out, dtype=torch.promote_types(out.dtype, torch.float32))
    out.copy_(sums.index_add_(0, rows[rows >= 0], values[rows >= 0].to(sums.dtype)))


unpick = Backends(_unpick_cuda, _unpick_cpu, _unpick_reference)
"""`unpick(device, out, values, source, target, picks)` adds source segment i into target segment `picks[i]`."""
