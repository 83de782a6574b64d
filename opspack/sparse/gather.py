"""Gathers runs of rows that may repeat. The gradient sums the repeats in at least fp32, and in a fixed order.

Of torch's gathers, `index_select` adds its gradient with atomics, and on CUDA `embedding` has a rare race in
torch 2.11 (https://github.com/pytorch/pytorch/pull/187687).
"""

from typing import Any

import torch
from torch import Tensor

from opspack.jagged.kernels import maps
from opspack.jagged.kernels.offsets import Offsets
from opspack.jagged.kernels.rows import Operands, move, write_sources
from opspack.jagged.kernels.segments import Task, run
from opspack.meta import sparse as meta
from opspack.runtime.operators import operator
from opspack.runtime.plans.recorder import planned
from opspack.runtime.plans.tape import refuse


def _runs(starts: Tensor, offsets: Tensor, gathered: int, available: int) -> maps.Pick:
    """Each run is the one segment that has all available rows, less its first `start`."""
    ends = starts.new_zeros(2, dtype=torch.int64)
    ends.narrow(0, 1, 1).fill_(available)
    runs, whole = Offsets.of(offsets, gathered), Offsets.of(ends, available)
    return maps.Pick(runs, whole, starts.new_zeros(starts.shape), starts, 1)


@planned
def _list_rows(places: Tensor, starts: Tensor, offsets: Tensor, available: int) -> None:
    write_sources(places.device, places, _runs(starts, offsets, places.shape[0], available), -1)


@planned
def _sum_segments(out: Tensor, values: Tensor, offsets: Tensor) -> None:
    run(out.device, out, Task("Sum", Offsets.of(offsets, values.shape[0]), values=values))


def _sum_by_key(out: Tensor, values: Tensor, sorted_keys: Tensor) -> None:
    offsets = torch.searchsorted(sorted_keys, torch.arange(len(out) + 1, device=out.device, dtype=sorted_keys.dtype))
    _sum_segments(out, values, offsets)


def _sum_by_place(out: Tensor, values: Tensor, places: Tensor) -> None:
    if values.is_complex():
        return _sum_by_place(torch.view_as_real(out), torch.view_as_real(values), places)
    places, order = places.sort(stable=True)
    values = values[order].contiguous()
    if len(out) <= 2 * len(values):
        return _sum_by_key(out, values, places)
    # Most rows get nothing, so only the others are given a segment.
    ranks = places.diff(prepend=places[:1]).ne(0).cumsum(0)
    sums = values.new_empty(values.shape)
    _sum_by_key(sums, values, ranks)
    out.zero_()[places] = sums[ranks]


@operator("sparse_gather", meta.gather)
def gather(values: Tensor, starts: Tensor, offsets: Tensor | None, rows: int, transposed: bool) -> Tensor:
    """Segment i of the result's `rows` rows is the run of `values` from `starts[i]`, which the caller has checked.

    Without `offsets`, every run is one row. Transposed, segment i of `values` is added to the rows from `starts[i]`.
    """
    out, starts, given = meta.gather(values, starts, offsets, rows, transposed), starts.contiguous(), values.shape[0]
    if transposed:
        refuse("torch sorts the rows")
        places = starts.new_empty(given, dtype=torch.int32 if rows < 2**31 - 1 else torch.int64)
        if offsets is None:
            places.copy_(starts)
        else:
            _list_rows(places, starts, offsets, rows)
        _sum_by_place(out, values, places)
    elif offsets is None:
        refuse("torch gathers single rows")
        torch.index_select(values.detach(), 0, starts, out=out)
    else:
        move(out.device, out, rows, _runs(starts, offsets, rows, given), Operands(values.contiguous()))
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, starts, offsets, _, ctx.transposed = inputs
    ctx.rows = values.shape[0]
    ctx.save_for_backward(starts, offsets)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    starts, offsets = ctx.saved_tensors
    return gather(grad, starts, offsets, ctx.rows, not ctx.transposed), None, None, None, None


gather.register_autograd(_backward, setup_context=_save)
