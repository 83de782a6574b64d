"""Row gathers from many matrices at once."""

import functools
import math
from array import array
from collections.abc import Sequence
from operator import index
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opspack.jagged.cumsum import asynchronous_complete_cumsum
from opspack.meta import jagged as jagged_meta
from opspack.meta import sparse as meta
from opspack.runtime import graphs
from opspack.runtime.integers import pin
from opspack.runtime.operators import operator
from opspack.runtime.tracing import traceable
from opspack.sparse import faults
from opspack.sparse.gather import gather
from opspack.sparse.kernels.flat import Selection, runs_of, select_flat
from opspack.sparse.kernels.rows import MAX_MATRICES, Matrix, select_rows


@operator("sparse_select_rows", meta.select_rows)
def _select_rows(inputs: list[Tensor], indices: list[Tensor], first: int) -> list[Tensor]:
    """The rows of each input, and then all checked indices as one vector. `first` numbers the inputs in errors."""
    *outputs, picks = results = meta.select_rows(inputs, indices, first := pin(first))
    matrices, start = [], 0
    for number, (out, source, own) in enumerate(zip(outputs, inputs, indices, strict=True), first):
        rows_are_whole = source.ndim == 1 or (source.ndim == 2 and source.stride(1) == 1)
        source, count = source if rows_are_whole else source.contiguous(), own.shape[0]
        code = faults.index_code(f"indices_group[{number}]", f"len(input_group[{number}])")
        matrices.append(Matrix(out, picks.narrow(0, start, count), source, own.contiguous(), code))
        start += count
    select_rows(picks.device, matrices)
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *outputs, picks = output
    ctx.rows, ctx.counts = ([own.shape[0] for own in tensors] for tensors in inputs[:2])
    ctx.wanted = [own.requires_grad for own in inputs[0]]
    ctx.mark_non_differentiable(*[out for out, wanted in zip(outputs, ctx.wanted, strict=True) if not wanted])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(picks)


def _backward(ctx: Any, grads: list[Tensor | None]) -> tuple[list[Tensor | None], list[None], None]:
    parts = zip(grads[:-1], ctx.saved_tensors[0].split(ctx.counts), ctx.rows, ctx.wanted, strict=True)
    sums = [
        gather(grad, picks, None, rows, True) if wanted and grad is not None else None
        for grad, picks, rows, wanted in parts
    ]
    return sums, [None] * len(sums), None


def _map(
    info: Any, dims: Any, inputs: list[Tensor], indices: list[Tensor], first: int
) -> tuple[list[Tensor], list[int]]:
    """torch's own loop for `vmap` takes no lists."""

    def member(tensors: list[Tensor], own_dims: list[int | None], at: int) -> list[Tensor]:
        return [own if dim is None else own.select(dim, at) for own, dim in zip(tensors, own_dims, strict=True)]

    calls = [
        _select_rows(member(inputs, dims[0], n), member(indices, dims[1], n), first) for n in range(info.batch_size)
    ]
    return [torch.stack(parts) for parts in zip(*calls, strict=True)], [0] * (len(inputs) + 1)


_select_rows.register_autograd(_backward, setup_context=_save)
_select_rows.definition.register_vmap(_map)


@traceable
def group_index_select_dim0(input_group: Sequence[Tensor], indices_group: Sequence[Tensor]) -> list[Tensor]:
    """`input_group[i][indices_group[i]]` for each i."""
    if len(input_group) != len(indices_group):
        raise ValueError(
            f"input_group has {len(input_group)} tensors but indices_group has {len(indices_group)}; give as many"
        )
    inputs, indices = list(input_group), list(indices_group)
    for number, picks in enumerate(indices):
        if not isinstance(picks, Tensor):
            jagged_meta.check_ints(f"indices_group[{number}]", picks, inputs[number])
    devices, results = [source.device for source in inputs], []
    most = MAX_MATRICES if devices[1:] == devices[:-1] else 1
    for first in range(0, len(devices), most):
        own = slice(first, first + most)
        results += _select_rows(inputs[own], indices[own], first)[:-1]
    return results


def upload(numbers: Sequence[Any], device: torch.device) -> Tensor:
    """Nested lists of ints as an int64 tensor on `device`, without waiting for that device."""
    return torch.tensor(numbers, dtype=torch.int64, device="cpu").to(device, non_blocking=device.type == "cuda")


def spread(counts: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """For `total` items, `counts[i]` of them in run i: each one's run, and its position there."""
    run = torch.repeat_interleave(counts, output_size=total)
    return run, torch.arange(total, device=counts.device) - (counts.cumsum(0) - counts)[run]


@operator("sparse_select_flat", meta.select_flat)
def _select_flat(inputs: Tensor, indices: Tensor, table: Tensor, units: int, by_sample: bool) -> tuple[Tensor, Tensor]:
    """The `units` rows of `inputs` that make up the selection, and the first of them for each checked index.

    `table` is that of a `_Layout`, which the caller has checked against the other arguments.
    """
    out, starts = meta.select_flat(inputs, indices, table, units, by_sample)
    job = Selection(out, starts, inputs.contiguous(), indices.contiguous(), table.contiguous(), by_sample)
    select_flat(out.device, job)
    return out, starts


def _save_flat(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.units, ctx.by_sample = inputs[0].shape[0], inputs[4]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], inputs[2])


def _flat_backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is not None:
        starts, table = ctx.saved_tensors
        starts, lengths = runs_of(starts, table, ctx.by_sample)
        grad = gather(grad, starts, asynchronous_complete_cumsum(lengths), ctx.units, True)
    return grad, None, None, None, None


_select_flat.register_autograd(_flat_backward, setup_context=_save_flat)


class _Layout(NamedTuple):
    """Of flat matrices. Rows are gathered in units of `unit` elements, which is 0 if no matrix has a column."""

    unit: int
    table: Sequence[int]
    """The fields of a `FlatMatrix` of `csrc/sparse/select_flat.h`, for each matrix in turn."""
    indices: int
    input_units: int
    output_units: int


def _lay_out(counts: Sequence[int], rows: Sequence[int], columns: Sequence[int], by_sample: bool) -> _Layout:
    unit, table = math.gcd(*columns), []
    indices = inputs = outputs = column = 0
    for number, (count, height, width) in enumerate(zip(counts, rows, columns, strict=True)):
        _check_matrix(number, count, height, width, counts[0] if by_sample else count)
        width //= unit or 1
        table += [count, height, width, indices, inputs, column if by_sample else outputs]
        indices, inputs = indices + count, inputs + height * width
        outputs, column = outputs + count * width, column + width
    return _Layout(unit, table, indices, inputs, outputs)


@functools.lru_cache(64)
def _known_layout(counts: tuple[int, ...], rows: tuple[int, ...], columns: tuple[int, ...], by_sample: bool) -> _Layout:
    """Laying out many matrices takes longer than a GPU takes to gather from them."""
    layout = _lay_out(counts, rows, columns, by_sample)
    return layout._replace(table=array("q", layout.table))


def _send(table: Any, device: torch.device) -> Tensor:
    """A known layout's table, on `device`. A replay of a CUDA graph could not copy it from the host again."""
    if graphs.capture_id(device):
        return graphs.lasting(table, device, torch.int64)
    return torch.frombuffer(table[:], dtype=torch.int64).to(device, non_blocking=device.type == "cuda")


@traceable
def batch_index_select_dim0(
    inputs: Tensor,
    indices: Tensor,
    input_num_indices: Sequence[int],
    input_rows: Sequence[int],
    input_columns: Sequence[int],
    permute_output_dim_0_1: bool = False,
) -> Tensor:
    """Selects rows from matrices that lie flat, one after another, in `inputs`.

    Matrix i is `[input_rows[i], input_columns[i]]` and has the next `input_num_indices[i]` of `indices`. The result is
    flat, matrix by matrix. With `permute_output_dim_0_1` it is `[indices of a matrix, sum(input_columns)]`, flattened.
    """
    counts, rows, columns = input_num_indices, input_rows, tuple([index(width) for width in input_columns])
    if not len(counts) == len(rows) == len(columns):
        raise ValueError(
            f"input_num_indices, input_rows and input_columns have {len(counts)}, {len(rows)} and {len(columns)} "
            "entries; give one of each for every matrix"
        )
    if inputs.dim() != 1:
        raise ValueError(f"inputs has shape {list(inputs.shape)}; flatten it")
    by_sample = bool(permute_output_dim_0_1)
    traced = torch.compiler.is_compiling() or type(inputs) not in (Tensor, torch.nn.Parameter)
    if traced:
        layout = _lay_out(counts, rows, columns, by_sample)
    else:
        layout = _known_layout(tuple(map(index, counts)), tuple(map(index, rows)), columns, by_sample)
    jagged_meta.check_ints("indices", indices, inputs)
    meta.check_count("indices", indices, layout.indices, "in input_num_indices")
    meta.check_count("inputs", inputs, layout.input_units * layout.unit, "elements of input_rows x input_columns")
    if not layout.unit:
        return inputs[:0].clone()
    table = (upload if traced else _send)(layout.table, inputs.device).view(len(columns), -1)
    units = inputs.reshape(inputs.shape[0] // layout.unit, layout.unit)
    return _select_flat(units, indices, table, layout.output_units, by_sample)[0].view(-1)


def _check_matrix(number: int, count: int, rows: int, columns: int, common_count: int) -> None:
    jagged_meta.require(
        (count >= 0) & (rows >= 0) & (columns >= 0),
        lambda: f"matrix {number} has {count} indices, {rows} rows and {columns} columns; none may be negative",
    )
    jagged_meta.require((rows > 0) | (count == 0), lambda: meta.no_rows(f"matrix {number}", count))
    jagged_meta.require(
        count == common_count,
        lambda: f"input_num_indices[{number}] is {count}; with permute_output_dim_0_1, all must be {common_count}",
    )
