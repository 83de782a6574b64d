"""Row gathers from many matrices at once."""

import math
from collections.abc import Sequence
from itertools import accumulate
from operator import index
from typing import Any

import torch
from torch import Tensor

from opspack.jagged.cumsum import asynchronous_complete_cumsum
from opspack.meta import jagged as jagged_meta
from opspack.meta import sparse as meta
from opspack.runtime.integers import pin
from opspack.runtime.operators import operator
from opspack.runtime.tracing import traceable
from opspack.sparse import faults
from opspack.sparse.bounds import checked
from opspack.sparse.gather import gather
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
    counts, rows, columns = (
        list(input_num_indices),
        list(input_rows),
        [index(width) for width in input_columns],
    )
    _check_batch(inputs, indices, counts, rows, columns, permute_output_dim_0_1)
    unit = math.gcd(*columns)  # Rows are gathered in pieces of this many elements.
    if not unit:
        return inputs[:0].clone()
    units = [width // unit for width in columns]
    firsts = list(accumulate([height * width for height, width in zip(rows, units, strict=True)], initial=0))[:-1]
    of_count, of_rows, of_units, of_first = upload([counts, rows, units, firsts], inputs.device)
    matrix = torch.repeat_interleave(of_count, output_size=indices.shape[0])
    picks = checked(indices, of_rows[matrix], "indices", "its matrix's entry of input_rows")
    lengths = of_units[matrix]
    starts = of_first[matrix] + picks * lengths
    if permute_output_dim_0_1:
        starts, lengths = (ints.view(len(counts), counts[0]).t().flatten() for ints in (starts, lengths))
    offsets = None if set(units) == {1} else asynchronous_complete_cumsum(lengths)
    total = sum([count * width for count, width in zip(counts, units, strict=True)])
    return gather(inputs.reshape(inputs.shape[0] // unit, unit), starts, offsets, total, False).view(-1)


def _check_batch(
    inputs: Tensor, indices: Tensor, counts: list[int], rows: list[int], columns: list[int], by_sample: bool
) -> None:
    if not len(counts) == len(rows) == len(columns):
        raise ValueError(
            f"input_num_indices, input_rows and input_columns have {len(counts)}, {len(rows)} and {len(columns)} "
            "entries; give one of each for every matrix"
        )
    if inputs.dim() != 1:
        raise ValueError(f"inputs has shape {list(inputs.shape)}; flatten it")
    for number, sizes in enumerate(zip(counts, rows, columns, strict=True)):
        _check_matrix(number, *sizes, counts[0] if by_sample else sizes[0])
    jagged_meta.check_ints("indices", indices, inputs)
    meta.check_count("indices", indices, sum(counts), "in input_num_indices")
    elements = sum([height * width for height, width in zip(rows, columns, strict=True)])
    meta.check_count("inputs", inputs, elements, "elements of input_rows x input_columns")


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
