"""The state dict format of `QuantizedTableBatchedEmbedding`.

A table has `tables.<name>.weight`, uint8 `[rows, bytes]`, and `tables.<name>.format`, int64 `[version, format, dim]`.
The record is a tensor so that every way of saving a state dict keeps it.
"""

from typing import Any

import torch
from torch import Tensor

from opspack.quantized.layout import BY_NUMBER, PackedLayout
from opspack.runtime.state_dicts import memory_problem
from opspack.tbe import checkpoint as plain

FORMAT_VERSION = 1


def record(layout: PackedLayout, number: int) -> Tensor:
    return torch.tensor([FORMAT_VERSION, layout.formats[number].number, layout.plain.tables[number].dim], device="cpu")


def rows_problem(layout: PackedLayout, number: int, name: str, rows: Any, alignment: int = 16) -> str | None:
    """Why `rows` cannot be the packed rows of a table."""
    table = layout.plain.tables[number]
    is_matrix = isinstance(rows, Tensor) and rows.dtype == torch.uint8 and rows.dim() == 2
    if is_matrix and len(rows) == table.rows and layout.fits(number, rows.shape[1], alignment):
        return None
    got = f"{rows.dtype} {list(rows.shape)}" if isinstance(rows, Tensor) else type(rows).__name__
    cure = (
        "build the same tables as were packed, with their row_alignment"
        if is_matrix
        else "quantize float tables with from_float"
    )
    return (
        f"{name} must be torch.uint8 {[table.rows, layout.row_bytes[number]]} for {layout.formats[number].name} "
        f"rows of dim {table.dim}, got {got}; {cure}"
    )


def _record_problem(layout: PackedLayout, number: int, name: str, saved: Any) -> str | None:
    if not isinstance(saved, Tensor) or saved.dtype != torch.int64 or saved.dim() != 1 or len(saved) == 0:
        return f"{name} is not a format record, got {saved!r}; load what a QuantizedTableBatchedEmbedding saved"
    if saved.is_meta:
        return f"{name} is on the meta device, so it says nothing; load a checkpoint that has values"
    version, *rest = saved.tolist()
    if problem := plain.version_problem(version, FORMAT_VERSION):
        return problem
    format, dim = layout.formats[number], layout.plain.tables[number].dim
    if rest == [format.number, dim]:
        return None
    got = f"{BY_NUMBER[rest[0]].name} with dim {rest[1]}" if len(rest) == 2 and rest[0] in BY_NUMBER else rest
    return f"{name} says {got}, but this table is {format.name} with dim {dim}; build the same tables as were saved"


def match(layout: PackedLayout, saved: dict[str, Any], prefix: str, weight: Tensor, assign: bool) -> plain.Match:
    """Pairs the entries of a state dict with tables by name, and lists what does not fit."""
    found, known = plain.Match(), set()
    for number, table in enumerate(layout.plain.tables):
        keys = weight_key, format_key = [prefix + plain.key(table.name, part) for part in ("weight", "format")]
        known.update(keys)
        found.missing += [key for key in keys if key not in saved]
        if weight_key not in saved:
            continue
        problem = _record_problem(layout, number, format_key, saved[format_key]) if format_key in saved else None
        problem = problem or rows_problem(layout, number, weight_key, saved[weight_key], 128)
        problem = problem or memory_problem(
            weight_key, saved[weight_key], None if assign and weight.is_meta else weight
        )
        if problem is None and format_key not in saved:
            problem = f"{weight_key} has no {format_key} to say what it holds; load bare rows with load_packed"
        if problem:
            found.errors.append(problem)
        else:
            found.tables[table.name] = saved[weight_key][:, : layout.row_bytes[number]]
    found.unexpected = [key for key in saved if key not in known]
    plain.check_assignment(found, weight, assign)
    return found
