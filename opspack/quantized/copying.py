"""The backends of in-place row updates. The structs are those of `csrc/quantized/update.h`."""

import functools
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from opspack.quantized.layout import BY_NUMBER, PackedLayout
from opspack.runtime import cpu, cuda, faults
from opspack.runtime.dispatch import Backends, address

_BAD_TABLE, _BAD_DESCRIPTION, _BAD_ROW, _PAYLOAD_OUTSIDE, _PAYLOAD_SIZE, _BAD_CACHE_ROW = range(6)
_DEVICE, _MANAGED_CACHING, _HOST = 0, 2, 3  # FBGEMM's placements.
_FP8 = 6  # A format that only FBGEMM reads. Its rows can be copied all the same.
_THREADS = 256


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
        return _HOST if self.offsets.is_cpu else _DEVICE


class OneTable(NamedTuple):
    """Updates of one table of a module. The payload has a row for each."""

    weight: Tensor
    layout: PackedLayout
    number: int


_MESSAGES = {
    _BAD_TABLE: "update_table_indices[{0}] = {1} is no table; use a number below len(weights_offsets).",
    _BAD_DESCRIPTION: "update {0} is for table {1}, whose entry in weights_tys, D_offsets or weights_offsets is bad; "
    "give it a format from 0 to 6, a positive width, and an offset inside the buffer that its placement names.",
    _BAD_ROW: "update_row_indices[{0}] = {1} is no row of table update_table_indices[{0}]; "
    "use a number from 0 to one below that table's rows.",
    _PAYLOAD_OUTSIDE: "update_offsets[{0}] = {1} leaves no room for a whole row in update_weights; "
    "pass whole rows, padded to row_alignment.",
    _PAYLOAD_SIZE: "update_offsets does not give update {0} the {1} bytes of a row of its table; "
    "pack each row in its table's format, padded to row_alignment.",
    _BAD_CACHE_ROW: "lxu_cache_locations[{0}] = {1} is no row of lxu_cache_weights that is wide enough; "
    "use -1 for a row that is not cached.",
}


def _describe(code: int, position: int, value: int) -> Exception:
    kind = IndexError if code in (_BAD_TABLE, _BAD_ROW, _BAD_CACHE_ROW) else ValueError
    return kind("emb_inplace_update: " + _MESSAGES[code].format(position, value))


_DESCRIBED_CODE = faults.register(len(_MESSAGES), _describe)


@functools.cache
def _table_code(layout: PackedLayout, number: int) -> int:
    table = layout.plain.tables[number]

    def describe(code: int, position: int, value: int) -> Exception:
        return IndexError(
            f"QuantizedTableBatchedEmbedding: rows[{position}] = {value} is no row of table {table.name!r}; "
            f"use numbers from 0 to {table.rows - 1}."
        )

    return faults.register(_BAD_ROW + 1, describe)


def _fields(where: Described | OneTable, rows: Tensor, payload: Tensor) -> tuple[int, ...]:
    """`UpdateArgs`."""
    updates = rows.data_ptr(), rows.shape[0], payload.data_ptr(), payload.numel()
    if isinstance(where, OneTable):
        weight, layout, n = where
        only = weight.data_ptr() + layout.starts[n], layout.plain.tables[n].rows, layout.strides[n], layout.row_bytes[n]
        ending = faults.slot(rows.device), _table_code(layout, n)
        return *(0,) * 12, *only, 0, 0, *updates, payload.shape[1], *(0,) * 6, *ending
    cache = (0, 0, 0) if where.cache is None else (where.cache.data_ptr(), *where.cache.shape)
    return (
        *(
            where.dev_weights.data_ptr(),
            where.uvm_weights.data_ptr(),
            where.dev_weights.numel(),
            where.uvm_weights.numel(),
        ),
        *map(address, (where.placements, where.offsets, where.formats, where.dim_offsets, where.table_rows)),
        *(where.offsets.shape[0], where.home, where.row_alignment, *(0,) * 5),
        *(where.tables.data_ptr(), *updates, 0),
        *(where.payload_offsets.data_ptr(), where.payload_offsets.shape[0] > rows.shape[0]),
        *(*cache, address(where.cache_locations), faults.slot(rows.device), _DESCRIBED_CODE),
    )


def _macros(where: Described | OneTable, rows: Tensor) -> dict[str, torch.dtype]:
    return {"INDEX": rows.dtype, "TABLE": where.tables.dtype if isinstance(where, Described) else torch.int32}


def _on_cpu(where: Described | OneTable, rows: Tensor, payload: Tensor) -> None:
    cpu.kernel("quantized/update.cpp", "update_rows", **_macros(where, rows))(*_fields(where, rows, payload))


def _on_cuda(where: Described | OneTable, rows: Tensor, payload: Tensor) -> None:
    prepare, claim, copy = (
        cuda.kernel(rows.device, "quantized/update.cu", name, **_macros(where, rows))
        for name in ("update_prepare", "update_claim", "update_copy")
    )
    count, tables = rows.shape[0], where.offsets.shape[0] if isinstance(where, Described) else 0
    slot_bits = (2 * count - 1).bit_length()
    group_bits = min((max(payload.numel() // count - 1, 0) // 16).bit_length(), 5)
    workspace = rows.new_empty((16 << slot_bits) + 40 * count + 40 * tables, dtype=torch.uint8)
    slots = workspace.data_ptr()
    moves = slots + (16 << slot_bits)
    fields = *_fields(where, rows, payload), moves + 40 * count, slots, slot_bits, moves, moves + 32 * count, group_bits
    for kernel, threads in (prepare, max(1 << slot_bits, 32 * tables)), (claim, count), (copy, count << group_bits):
        kernel(-(-threads // _THREADS), _THREADS, *fields)


def _refuse(bad: Tensor, code: int, values: Tensor) -> None:
    if bad.any():
        position = int(bad.nonzero()[0])
        faults.report(code, position, int(values[position]))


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
    next_starts = {place: following[1] for place, following in pairs if following[0] == place[0]}
    tables = []
    for buffer, start, number, dim, limit in zip(
        buffers, starts, where.formats.tolist(), where.dim_offsets.diff().tolist(), limits, strict=True
    ):
        end = min(ends[buffer], next_starts.get((buffer, start), ends[buffer]))
        if number > _FP8 or dim <= 0 or not 0 <= start <= end:
            tables.append((0, 0, 0, -1))
            continue
        size = dim if number == _FP8 else BY_NUMBER[number].row_bytes(dim)
        size += -size % where.row_alignment
        tables.append((buffer, start, size, max(min((end - start) // size, limit), 0)))
    return tables


def _reference(where: Described | OneTable, rows: Tensor, payload: Tensor) -> None:
    rows = rows.long()
    if isinstance(where, OneTable):
        table, size = where.layout.view(where.weight, where.number), where.layout.row_bytes[where.number]
        _refuse((rows < 0) | (rows >= len(table)), _table_code(where.layout, where.number) + _BAD_ROW, rows)
        last = _last_of_each(rows)
        table[rows[last], :size] = payload[last, :size]
        return
    code, tables, sources = _DESCRIBED_CODE, where.tables.long(), where.payload_offsets[: len(rows)]
    _refuse((tables < 0) | (tables >= len(where.offsets)), code + _BAD_TABLE, tables)
    buffers, starts, sizes, limits = rows.new_tensor(_measure_tables(where))[tables].unbind(1)
    _refuse(limits < 0, code + _BAD_DESCRIPTION, tables)
    _refuse((rows < 0) | (rows >= limits), code + _BAD_ROW, rows)
    _refuse((sources < 0) | (sources > len(payload) - sizes), code + _PAYLOAD_OUTSIDE, sources)
    if len(where.payload_offsets) > len(rows):
        _refuse(where.payload_offsets.diff() != sizes, code + _PAYLOAD_SIZE, sizes)
    targets = starts + rows * sizes
    writes = [(where.dev_weights, buffers == 0, targets), (where.uvm_weights, buffers == 1, targets)]
    if where.cache is not None and where.cache_locations is not None:
        locations, (height, width) = where.cache_locations.long(), where.cache.shape
        cached = (where.placements[tables] == _MANAGED_CACHING) & (locations != -1)
        _refuse(cached & ((locations < 0) | (locations >= height) | (sizes > width)), code + _BAD_CACHE_ROW, locations)
        writes.append((where.cache.view(-1), cached, locations * width))
    last = _last_of_each(2 * targets + buffers)
    for buffer, wanted, places in writes:
        own = last[wanted[last]]
        for size in sizes[own].unique().tolist():
            chosen = own[sizes[own] == size]
            columns = torch.arange(size, device=rows.device)
            buffer[places[chosen, None] + columns] = payload[sources[chosen, None] + columns]


copy_rows = Backends(_on_cuda, _on_cpu, _reference)
