"""Fake kernels of the quantized ops."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from opspack.meta.tbe import _expect, _expect_contiguous, output_shape
from opspack.quantized.layout import DTYPES, PackedLayout
from opspack.runtime.integers import pin
from opspack.tbe.layout import FLOATS

_BYTES = (torch.uint8,)
_INTEGERS = (torch.int32, torch.int64)


def _dtype(argument: str, name: str, choices: tuple[str, ...] = tuple(DTYPES)) -> torch.dtype:
    if name not in choices:
        raise ValueError(f"{argument} is {name!r}; use one of {', '.join(choices)}")
    return DTYPES[name]


def _check_encoding(input: Tensor, dtypes: tuple[torch.dtype, ...], bits: int, header: str) -> int:
    """Returns the bytes that scale and bias take."""
    if input.dim() == 0:
        raise ValueError("input must have shape [..., columns], got []; give it at least one dimension")
    _expect("input", input, dtypes, (None,) * input.dim(), input.device)
    if bits not in (2, 4, 8):
        raise ValueError(f"bit_rate is {bits}; use 2, 4 or 8")
    return 2 * _dtype("header", header, ("fp32", "fp16")).itemsize


def quantize(input: Tensor, bits: int, header: str, header_last: bool) -> Tensor:
    header_bytes = _check_encoding(input, FLOATS, bits, header)
    return input.new_empty((*input.shape[:-1], (input.shape[-1] * bits + 7) // 8 + header_bytes), dtype=torch.uint8)


def dequantize(input: Tensor, bits: int, header: str, header_last: bool, dim: int | None, output_dtype: str) -> Tensor:
    header_bytes = _check_encoding(input, _BYTES, bits, header)
    codes = (input.shape[-1] - header_bytes) * (8 // bits)
    if guard_or_false(codes < (0 if dim is None else dim)):
        raise ValueError(
            f"input has rows of {input.shape[-1]} bytes, too few for {dim or 'any'} codes with an {header} scale "
            "and bias; pass whole quantized rows"
        )
    return input.new_empty(
        (*input.shape[:-1], codes if dim is None else dim), dtype=_dtype("output_dtype", output_dtype)
    )


def _check_weight(weight: Tensor, layout: PackedLayout) -> None:
    _expect("weight", weight, _BYTES, (layout.size,), weight.device)
    _expect_contiguous(weight=weight)


def lookup(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    spec: str,
    output_dtype: str,
) -> Tensor:
    layout = PackedLayout.of(spec)
    _check_weight(weight, layout)
    if layout.plain.dynamic:  # Only training has located indices.
        _expect("indices", indices, _INTEGERS, (None,), weight.device)
    shape = output_shape(layout.plain, indices, offsets, per_sample_weights, weight.device)
    return weight.new_empty(shape, dtype=_dtype("output_dtype", output_dtype))


def _check_table(layout: PackedLayout, table: int) -> None:
    if not 0 <= table < len(layout.formats):
        raise IndexError(f"table is {table}; use a number from 0 to {len(layout.formats) - 1}")


def write_rows(weight: Tensor, rows: Tensor, values: Tensor, spec: str, table: int, packed: bool) -> None:
    layout = PackedLayout.of(spec)
    _check_weight(weight, layout)
    _check_table(layout, table)
    _expect("rows", rows, _INTEGERS, (None,), weight.device)
    name, dim = layout.plain.tables[table].name, layout.plain.tables[table].dim
    if not packed:
        return _expect("values", values, (*FLOATS, torch.float64), (rows.shape[0], dim), weight.device)
    _expect("packed", values, _BYTES, (rows.shape[0], None), weight.device)
    if not layout.fits(table, values.shape[1]):
        raise ValueError(
            f"packed has rows of {values.shape[1]} bytes, but table {name!r} ({layout.formats[table].name}, dim {dim}) "
            f"has {layout.row_bytes[table]}; pack the rows in that format"
        )


def check_owners(rows: Tensor, ids: Tensor, device: torch.device) -> None:
    _expect("rows", rows, _INTEGERS, (None,), device)
    _expect("ids", ids, _INTEGERS, (rows.shape[0],), device)


def write_ids(weight: Tensor, rows: Tensor, values: Tensor, ids: Tensor, spec: str, table: int, packed: bool) -> None:
    write_rows(weight, rows, values, spec, number := pin(table), packed)
    check_owners(rows, ids, weight.device)
    if number not in PackedLayout.of(spec).plain.dynamic:
        raise ValueError(f"table {number} is not dynamic; call quantized_write_rows_ for it")


def emb_inplace_update(
    dev_weights: Tensor,
    uvm_weights: Tensor,
    weights_placements: Tensor,
    weights_offsets: Tensor,
    weights_tys: Tensor,
    D_offsets: Tensor,
    update_weights: Tensor,
    update_table_indices: Tensor,
    update_row_indices: Tensor,
    update_offsets: Tensor,
    row_alignment: int,
    lxu_cache_weights: Tensor | None,
    lxu_cache_locations: Tensor | None,
    rows_per_table: Tensor | None,
) -> None:
    device = weights_offsets.device
    for name, buffer in ("dev_weights", dev_weights), ("uvm_weights", uvm_weights):
        if not guard_or_false(buffer.numel() == 0):
            _expect(name, buffer, _BYTES, (None,), device)
            _expect_contiguous(**{name: buffer})
    _expect("weights_offsets", weights_offsets, _INTEGERS, (None,), device)
    tables = weights_offsets.shape[0]
    if guard_or_false(tables == 0):
        raise ValueError("weights_offsets is empty; describe at least one table")
    _expect("weights_placements", weights_placements, _INTEGERS, (tables,), device)
    _expect("weights_tys", weights_tys, _BYTES, (tables,), device)
    _expect("D_offsets", D_offsets, _INTEGERS, (tables + 1,), device)
    if rows_per_table is not None:
        _expect("rows_per_table", rows_per_table, _INTEGERS, (tables,), device)
    _expect("update_weights", update_weights, _BYTES, (None,), device)
    _expect("update_row_indices", update_row_indices, _INTEGERS, (None,), device)
    count = update_row_indices.shape[0]
    _expect("update_table_indices", update_table_indices, _INTEGERS, (count,), device)
    _expect("update_offsets", update_offsets, _INTEGERS, (None,), device)
    if guard_or_false(update_offsets.shape[0] < count) or guard_or_false(update_offsets.shape[0] > count + 1):
        raise ValueError(
            f"update_offsets has {update_offsets.shape[0]} entries for {count} updates; "
            "give the start of each and, optionally, the end of the last"
        )
    if not 1 <= row_alignment <= 2**20:
        raise ValueError(f"row_alignment is {row_alignment}; pass the one the tables were packed with, such as 1 or 16")
    if lxu_cache_locations is not None and not guard_or_false(lxu_cache_locations.numel() == 0):
        if lxu_cache_weights is None:
            raise ValueError("lxu_cache_locations is given but lxu_cache_weights is None; pass both or neither")
        _expect("lxu_cache_locations", lxu_cache_locations, _INTEGERS, (count,), device)
        _expect("lxu_cache_weights", lxu_cache_weights, _BYTES, (None, None), device)
        _expect_contiguous(lxu_cache_weights=lxu_cache_weights)
