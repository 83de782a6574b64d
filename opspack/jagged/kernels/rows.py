"""Moves rows through a map: padding, unpadding, the elementwise ops and the selections. See `csrc/jagged/rows.h`."""

import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.types import Number

from opspack.jagged.kernels import maps
from opspack.jagged.kernels.offsets import Offsets, ints_fields, take
from opspack.runtime import cpu, cuda, faults, pages, private
from opspack.runtime.dispatch import Backends
from opspack.runtime.fields import Fields
from opspack.runtime.integers import ceil_div, gcd, minimum, pin
from opspack.runtime.plans.recorder import planned
from opspack.runtime.plans.tape import refuse
from opspack.runtime.sources import Define, constants

_THREADS = constants("jagged/resolve_rows.cuh").kThreads
_LINK_THREADS = constants("jagged/link.cu").kThreads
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
        with private.hidden_from_modes():  # A recording refuses real tensors.
            pattern = torch.full((16 // dtype.itemsize,), fill, dtype=dtype, device="cpu").view(torch.uint8).tolist()
    except (RuntimeError, OverflowError) as error:
        raise ValueError(f"padding_value is {fill}, which {dtype} cannot hold; pass a value in its range") from error
    return struct.unpack("2q", bytes(pattern))


def _macros(out: Tensor, mapping: maps.Map | maps.Unpick, operands: Operands) -> tuple[torch.dtype, dict[str, Define]]:
    """The element type that the kernel sees, and its other macros. It sums complex numbers as pairs of real ones."""
    name = type(mapping).__name__
    other = operands.other is not None and name != "Concat"
    factor, addend = operands.factor is not None, operands.addend is not None
    dtype = out.dtype.to_real() if other or factor or addend or name == "Unpick" else torch.uint8
    return dtype, {"MAP": name, "LEVELS": _levels(mapping), "OTHER": other, "FACTOR": factor, "ADDEND": addend}


def _levels(mapping: maps.Map | maps.Unpick) -> int:
    return len(mapping.levels) if isinstance(mapping, maps.Nesting) else 1


def _checkers(mapping: maps.Map | maps.Unpick) -> int:
    """The blocks that check the offsets."""
    return minimum(sum(level.segments for level in mapping.levels) // _THREADS + 1, 1024)


def _tile(count: int, most: int, device: torch.device) -> int:
    """Smaller than `most` where there would be too few blocks to fill the GPU."""
    return minimum(most, (count // (4 * _THREADS * cuda.multiprocessors(device)) + 1) * _THREADS)


def _move_fields(
    out: Tensor, rows: int, mapping: maps.Map | maps.Unpick, operands: Operands, width: int, tile: int, checkers: int
) -> Fields:
    fill = pin(operands.fill)
    return {
        "out": out,
        "values": operands.values,
        "other": operands.other,
        "factor": operands.factor,
        "addend": operands.addend,
        "rows": rows,
        "width": width,
        "tile": tile,
        "fill": _fill_words(out.dtype, fill, repr(fill)),
        "fault": faults.slot(out.device),
        "map": mapping.fields(),
        "checkers": checkers,
    }


def _move_cuda(out: Tensor, rows: int, mapping: maps.Map | maps.Unpick, operands: Operands) -> None:
    dtype, macros = _macros(out, mapping, operands)
    row_bytes = out.nbytes // rows if rows else 0
    pack_bytes = pin(gcd(16, row_bytes, *(own.data_ptr() for own in (out, *operands[:4]) if own is not None)))
    width = row_bytes // pack_bytes
    packs = rows * width
    tuning = _COMPUTING if dtype != torch.uint8 else _COPYING if pack_bytes == 16 else _COPYING_NARROW
    tile, checkers = _tile(packs, tuning.tile, out.device), _checkers(mapping)
    macros |= {"DTYPE": dtype, "PACK": pack_bytes // dtype.itemsize, "UNROLL": tuning.unroll, "BLOCKS": tuning.blocks}
    macros["TILE_ROWS"] = _TILE_ROWS if width < 8 else _TILE_ROWS // 8  # Shared memory is taken from the L1 cache.
    fields = _move_fields(out, rows, mapping, operands, width, tile, checkers)
    cuda.kernel(out.device, "jagged/rows.cu", "move_rows", fields, **macros)(checkers + ceil_div(packs, tile), _THREADS)


def _move_cpu(out: Tensor, rows: int, mapping: maps.Map | maps.Unpick, operands: Operands) -> None:
    dtype, macros = _macros(out, mapping, operands)
    width = out.nbytes // rows // dtype.itemsize if rows else 0
    fields = _move_fields(pages.for_result(out), rows, mapping, operands, width, _TASK_BYTES // dtype.itemsize, 0)
    cpu.kernel("jagged/rows.cpp", "move_rows", fields, DTYPE=dtype, COMPUTES=dtype != torch.uint8, **macros)()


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


def _sources_fields(out: Tensor, mapping: maps.Map, missing: int, tile: int, checkers: int) -> Fields:
    return {
        "out": out,
        "rows": out.shape[0],
        "tile": tile,
        "missing": missing,
        "fault": faults.slot(out.device),
        "map": mapping.fields(),
        "checkers": checkers,
    }


def _sources_macros(out: Tensor, mapping: maps.Map) -> dict[str, Define]:
    return {"DTYPE": out.dtype, "MAP": type(mapping).__name__, "LEVELS": _levels(mapping)}


def _sources_cuda(out: Tensor, mapping: maps.Map, missing: int) -> None:
    tile, checkers = _tile(out.shape[0], _TILE_ROWS, out.device), _checkers(mapping)
    fields, macros = _sources_fields(out, mapping, missing, tile, checkers), _sources_macros(out, mapping)
    kernel = cuda.kernel(out.device, "jagged/sources.cu", "write_sources", fields, TILE_ROWS=_TILE_ROWS, **macros)
    kernel(checkers + ceil_div(out.shape[0], tile), _THREADS)


def _sources_cpu(out: Tensor, mapping: maps.Map, missing: int) -> None:
    fields = _sources_fields(out, mapping, missing, _TASK_BYTES // 8, 0)
    cpu.kernel("jagged/sources.cpp", "write_sources", fields, **_sources_macros(out, mapping))()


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


def _link_fields(source: Offsets, target: Offsets, picks: Tensor) -> Fields:
    """With lists that are still empty."""
    heads = picks.new_full((target.segments,), -1, dtype=torch.int64)
    return {
        "heads": heads,
        "nexts": heads.new_empty(source.segments),
        "picks": ints_fields(picks),
        "count": source.segments,
        "segments": target.segments,
    }


@planned
def _unpick_in_any_order(out: Tensor, values: Tensor, sides: Sequence[Any], picks: Tensor) -> None:
    """`sides` has the parts of the source's `Offsets`, and then those of the target's."""
    source, target = Offsets(*sides[:4]), Offsets(*sides[4:])
    links = _link_fields(source, target, picks)
    kernel = cuda.kernel(out.device, "jagged/link.cu", "link_picks", links)
    kernel(ceil_div(source.segments, _LINK_THREADS), _LINK_THREADS)
    _move_cuda(out, out.shape[0], maps.Unpick(target, source, links["heads"], links["nexts"]), Operands(values))


def _unpick_cuda(out: Tensor, values: Tensor, source: Offsets, target: Offsets, picks: Tensor) -> None:
    refuse("deterministic mode, which may change")
    if torch.are_deterministic_algorithms_enabled():
        mapping = maps.Unpick(target, source, *_link_in_order(picks, target.segments))
        _move_cuda(out, out.shape[0], mapping, Operands(values))
    else:
        _unpick_in_any_order(out, values, (*source, *target), picks)


def _unpick_cpu(out: Tensor, values: Tensor, source: Offsets, target: Offsets, picks: Tensor) -> None:
    links = _link_fields(source, target, picks)
    cpu.kernel("jagged/link.cpp", "link_picks", links)()
    _move_cpu(out, out.shape[0], maps.Unpick(target, source, links["heads"], links["nexts"]), Operands(values))


def _unpick_reference(out: Tensor, values: Tensor, source: Offsets, target: Offsets, picks: Tensor) -> None:
    if out.is_complex():
        out, values = torch.view_as_real(out), torch.view_as_real(values)
    rows = maps.Pick(source, target, picks, None, 0).sources(torch.arange(len(values), device=out.device))
    sums = torch.zeros_like(out, dtype=torch.promote_types(out.dtype, torch.float32))
    out.copy_(sums.index_add_(0, rows[rows >= 0], values[rows >= 0].to(sums.dtype)))


unpick = Backends(_unpick_cuda, _unpick_cpu, _unpick_reference)
"""`unpick(device, out, values, source, target, picks)` adds source segment i into target segment `picks[i]`."""
