"""The backends of in-place row updates. The structs are those of `csrc/quantized/update.h`."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from opspack.quantized import faults
from opspack.quantized.kernels.codec import group_bits
from opspack.quantized.layout import BY_NUMBER, PackedLayout, as_bytes
from opspack.runtime import cpu, cuda
from opspack.runtime.dispatch import Backends
from opspack.runtime.faults import report, slot
from opspack.runtime.fields import Fields
from opspack.runtime.integers import ceil_div, maximum
from opspack.runtime.sources import constants

_C = constants("quantized/update.cu")


class Described(NamedTuple):
    """Updates of tables that are described as FBGEMM does. All is contiguous, in the dtypes of `update.h`."""

    dev_weights: Tensor
    uvm_weights: Tensor
    placements: Tensor
    offsets: Tensor
    formats: Tensor
    dim_offsets: Tensor
    table_rows: Tensor | None
    row_alignment: int
    tables: Tensor
    payload_offsets: Tensor
    cache: Tensor | None
    cache_locations: Tensor | None

    @property
    def home(self) -> int:
        """The placement that stands for `dev_weights`."""
        return _C.kOnHost if self.offsets.is_cpu else _C.kOnDevice


class OneTable(NamedTuple):
    """Updates of one table of a module. The payload has a row for each, in any dtype."""

    weight: Tensor
    layout: PackedLayout
    number: int


_NO_TABLES = {
    "buffers": [None, None],
    "buffer_bytes": [0, 0],
    **dict.fromkeys(["placements", "offsets", "formats", "dim_offsets", "rows", "count", "home", "row_alignment"]),
}
_NO_TARGET = dict.fromkeys(["data", "rows", "stride", "bytes", "cached"])


def _description_fields(where: Described) -> Fields:
    """`Description`."""
    return {
        "buffers": [where.dev_weights, where.uvm_weights],
        "buffer_bytes": [where.dev_weights.numel(), where.uvm_weights.numel()],
        "placements": where.placements,
        "offsets": where.offsets,
        "formats": where.formats,
        "dim_offsets": where.dim_offsets,
        "rows": where.table_rows,
        "count": where.offsets.shape[0],
        "home": where.home,
        "row_alignment": where.row_alignment,
    }


def _target_fields(where: OneTable) -> Fields:
    """`Target`."""
    weight, layout, number = where
    return {
        "data": weight.data_ptr() + layout.starts[number],
        "rows": layout.plain.tables[number].rows,
        "stride": layout.strides[number],
        "bytes": layout.row_bytes[number],
        "cached": False,
    }


def _fields(where: Described | OneTable, rows: Tensor, payload: Tensor) -> Fields:
    """`UpdateArgs`."""
    many, one = (where, None) if isinstance(where, Described) else (None, where)
    cache = many.cache if many else None
    return {
        "tables": _description_fields(many) if many else _NO_TABLES,
        "only": _target_fields(one) if one else _NO_TARGET,
        "table_numbers": many.tables if many else None,
        "rows": rows,
        "count": rows.shape[0],
        "payload": payload,
        "payload_bytes": payload.nbytes,
        "payload_stride": payload.shape[1] * payload.element_size() if one else 0,
        "payload_offsets": many.payload_offsets if many else None,
        "has_ends": many.payload_offsets.shape[0] - rows.shape[0] if many else 0,
        "cache": cache,
        "cache_rows": 0 if cache is None else cache.shape[0],
        "cache_stride": 0 if cache is None else cache.shape[1],
        "cache_locations": many.cache_locations if many else None,
        "faults": slot(rows.device),
        "first_code": faults.table_code(one.layout, one.number) if one else faults.DESCRIBED_CODE,
    }


def _macros(where: Described | OneTable, rows: Tensor) -> dict[str, torch.dtype]:
    return {"INDEX": rows.dtype, "TABLE": where.tables.dtype if isinstance(where, Described) else torch.int32}


def _on_cpu(where: Described | OneTable, rows: Tensor, payload: Tensor) -> None:
    cpu.kernel("quantized/update.cpp", "update_rows", _fields(where, rows, payload), **_macros(where, rows))()


def _on_cuda(where: Described | OneTable, rows: Tensor, payload: Tensor) -> None:
    count, tables = rows.shape[0], where.offsets.shape[0] if isinstance(where, Described) else 0
    slot_bits, bits = (2 * count - 1).bit_length(), group_bits(payload.nbytes // count)
    sizes = _C.kSlotBytes << slot_bits, _C.kMoveBytes * count, torch.int64.itemsize * count, _C.kTargetBytes * tables
    workspace = rows.new_empty(sum(sizes), dtype=torch.uint8)
    slots, moves, own_slots, targets, _ = accumulate(sizes, initial=workspace.data_ptr())
    fields = {
        "update": _fields(where, rows, payload),
        "targets": targets,
        "slots": slots,
        "slot_bits": slot_bits,
        "moves": moves,
        "own_slots": own_slots,
        "group_bits": bits,
    }
    lanes = {
        "update_prepare": maximum(1 << slot_bits, _C.kWarp * tables),
        "update_claim": count,
        "update_copy": count << bits,
    }
    kernels = [cuda.kernel(rows.device, "quantized/update.cu", name, fields, **_macros(where, rows)) for name in lanes]
    for kernel, own in zip(kernels, lanes.values(), strict=True):
        kernel(ceil_div(own, _C.kThreads), _C.kThreads)


def _refuse(bad: Tensor, code: int, values: Tensor) -> None:
    if bad.any():
        position = int(bad.nonzero()[0])
        report(code, position, int(values[position]))


def _last_of_each(keys: Tensor) -> Tensor:
    """The position of each key's last occurrence."""
    ordered, positions = keys.sort(stable=True)
    return positions[ordered.diff(append=ordered.new_full((1,), -1)) != 0]


def _measure_tables(where: Described) -> list[tuple[int, int, int, int]]:
    """For each table its buffer, its start, the bytes of a row, and its rows, which are -1 if it is badly described."""
    buffers = [int(placement != where.home) for placement in where.placements.tolist()]
    starts, ends = where.offsets.tolist(), (where.dev_weights.numel(), where.uvm_weights.numel())
    limits = [2**63] * len(starts) if where.table_rows is None else where.table_rows.tolist()
    pairs = pairwise(sorted(set(zip(buffers, starts, strict=True))))
    next_starts = {own: following[1] for own, following in pairs if following[0] == own[0]}
    tables = []
    for buffer, start, number, dim, limit in zip(
        buffers, starts, where.formats.tolist(), where.dim_offsets.diff().tolist(), limits, strict=True
    ):
        end = min(ends[buffer], next_starts.get((buffer, start), ends[buffer]))
        if number > _C.kFp8 or dim <= 0 or not 0 <= start <= end:
            tables.append((0, 0, 0, -1))
            continue
        size = dim if number == _C.kFp8 else BY_NUMBER[number].row_bytes(dim)
        size += -size % where.row_alignment
        tables.append((buffer, start, size, max(min((end - start) // size, limit), 0)))
    return tables


def _reference(where: Described | OneTable, rows: Tensor, payload: Tensor) -> None:
    rows = rows.long()
    if isinstance(where, OneTable):
        table, size = where.layout.view(where.weight, where.number), where.layout.row_bytes[where.number]
        _refuse((rows < 0) | (rows >= len(table)), faults.table_code(where.layout, where.number) + faults.BAD_ROW, rows)
        last = _last_of_each(rows)
        table[rows[last], :size] = as_bytes(payload)[last, :size]
        return
    code, tables, sources = faults.DESCRIBED_CODE, where.tables.long(), where.payload_offsets[: len(rows)]
    _refuse((tables < 0) | (tables >= len(where.offsets)), code + faults.BAD_TABLE, tables)
    buffers, starts, sizes, limits = rows.new_tensor(_measure_tables(where))[tables].unbind(1)
    _refuse(limits < 0, code + faults.BAD_DESCRIPTION, tables)
    _refuse((rows < 0) | (rows >= limits), code + faults.BAD_ROW, rows)
    _refuse((sources < 0) | (sources > len(payload) - sizes), code + faults.PAYLOAD_OUTSIDE, sources)
    if len(where.payload_offsets) > len(rows):
        _refuse(where.payload_offsets.diff() != sizes, code + faults.PAYLOAD_SIZE, sizes)
    targets = starts + rows * sizes
    writes = [(where.dev_weights, buffers == 0, targets), (where.uvm_weights, buffers == 1, targets)]
    if where.cache is not None and where.cache_locations is not None:
        locations, (height, width) = where.cache_locations.long(), where.cache.shape
        cached = (where.placements[tables] == _C.kManagedCaching) & (locations != -1)
        _refuse(
            cached & ((locations < 0) | (locations >= height) | (sizes > width)), code + faults.BAD_CACHE_ROW, locations
        )
        writes.append((where.cache.view(-1), cached, locations * width))
    last = _last_of_each(2 * targets + buffers)
    for buffer, wanted, starts in writes:
        own = last[wanted[last]]
        for size in sizes[own].unique().tolist():
            chosen = own[sizes[own] == size]
            columns = torch.arange(size, device=rows.device)
            buffer[starts[chosen, None] + columns] = payload[sources[chosen, None] + columns]


run = Backends(_on_cuda, _on_cpu, _reference)
