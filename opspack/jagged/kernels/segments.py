"""Works on the columns of each segment: sums, maxima, softmax and their gradients. See `csrc/jagged/columns.h`."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opspack.jagged.kernels.offsets import ENDLESS, Offsets
from opspack.jagged.kernels.split_segments import (
    BLOCK_SHIFT,
    SHORT,
    THREADS,
    Cut,
    Lanes,
    computed,
    live_rows,
    mean_length,
)
from opspack.runtime import cpu, cuda, faults, pages
from opspack.runtime.dispatch import Backends
from opspack.runtime.fields import Fields
from opspack.runtime.integers import ceil_div, gcd, minimum, pin
from opspack.runtime.sources import constants

_C = constants("jagged/segments.cu")
_CPU_SHIFT = constants("jagged/segments.cpp").kChunkShift


class _Traits(NamedTuple):
    state: int  # Numbers in a column's partial result.
    writes_rows: bool
    unroll: int  # Rows that a CUDA thread has in flight.
    blocks: int  # Resident on a multiprocessor, which sets the registers of a thread.
    rows_per_lane: int  # Of a segment of mean length.
    chunk_steps: int  # A chunk is 2^this rows for each thread of its block.


_OPS = {
    "Sum": _Traits(1, False, 8, 5, 8, 5),
    "Max": _Traits(1, False, 8, 5, 8, 5),
    "Dots": _Traits(0, False, 4, 8, 4, 4),
    "Spread": _Traits(0, True, 8, 6, 4, 4),
    "MaxGrad": _Traits(1, True, 8, 5, 4, 4),
    "Softmax": _Traits(2, True, 4, 8, 4, 4),
    "SoftmaxGrad": _Traits(1, True, 8, 5, 4, 4),
}


class Task(NamedTuple):
    op: str
    """A struct of `columns.h`, or "Dots"."""
    offsets: Offsets
    max_length: int = ENDLESS
    values: Tensor | None = None
    grads: Tensor | None = None
    weights: Tensor | None = None
    segment_grads: Tensor | None = None
    segment_results: Tensor | None = None
    heads: int = 1
    mean: bool = False

    def head_width(self) -> int:
        if self.segment_grads is not None:
            return math.prod(self.segment_grads.shape[1:])
        assert self.values is not None
        return math.prod(self.values.shape[1:]) // self.heads

    def fields(self) -> Fields:
        return {
            "values": self.values,
            "per_row": self.grads if self.weights is None else self.weights,
            "segment_grads": self.segment_grads,
            "segment_results": self.segment_results,
            "heads": self.heads,
            "mean": self.mean,
        }


def column_fields(cut: Cut, lanes: Lanes, **given: Any) -> Fields:
    """`Args` of `columns.h`. A pointer that is not `given` is null."""
    return {
        **dict.fromkeys(["out", "values", "per_row", "segment_grads", "segment_results", "partials", "owners"]),
        "heads": 1,
        "width": 0,
        "mean": False,
        "fault": None,
        "cut": cut.fields(),
        **lanes._asdict(),
        "results": [region(None), region(None)],
        "stride": 0,
        **given,
    }


def region(tensor: Tensor | None) -> Fields:
    return {"start": tensor, "bytes": 0 if tensor is None else tensor.nbytes}


def _kernel(out: Tensor, name: str, fields: Fields, op: str, pack: int, weighted: bool, short: bool = False) -> Any:
    path = "jagged/dots.cu" if op == "Dots" else "jagged/segments.cu"
    unroll, blocks = (2, 12) if short else (_OPS[op].unroll, _OPS[op].blocks)
    return cuda.kernel(
        out.device,
        path,
        name,
        fields,
        OP=op,
        DTYPE=out.dtype,
        PACK=pack,
        WEIGHTED=weighted,
        UNROLL=unroll,
        BLOCKS=blocks,
    )


def merge_pieces(out: Tensor, cut: Cut, lanes: Lanes, fields: Fields, op: str, pack: int, weighted: bool) -> None:
    """Queues the rounds of the tree."""
    kernel, stride = _kernel(out, "merge_pieces", fields, op, pack, weighted), 1
    while stride < cut.most_pieces:
        window = minimum(lanes.slices * stride, _C.kWarp)
        kernel(ceil_div(cut.chunks, window) * lanes.slices, THREADS, stride=stride)
        stride *= _C.kFanIn


def _divide(task: Task, packs: int, sms: int) -> tuple[Cut, Lanes]:
    """The work among CUDA threads, for heads of `packs` packs."""
    traits, mean = _OPS[task.op], mean_length(task.offsets, task.max_length)
    rows_at_once = _C.kWarp if task.offsets.segments <= 16 * sms else mean // traits.rows_per_lane
    if task.op == "Dots":
        lanes = Lanes.of(packs, rows_at_once)._replace(slices=task.heads)
    else:
        lanes = Lanes.of(packs * task.heads, rows_at_once)
    # A segment's team may get as many rows as a chunk's block, so a small team makes for short chunks.
    shift = minimum(BLOCK_SHIFT, lanes.team_shift + 3) - lanes.group_shift + traits.chunk_steps
    if 8 * mean <= 1 << shift:  # Most chunks' blocks will search and find no work, so launch only about one wave.
        shift += minimum(((task.offsets.limit >> shift) // (8 * sms)).bit_length(), 2)
    return Cut.of(task.offsets, task.max_length, shift, traits.writes_rows), lanes


def _run_cuda(out: Tensor, task: Task) -> None:
    op, traits, weighted = task.op, _OPS[task.op], task.weights is not None
    size, width = out.element_size(), task.head_width()
    packed = task.values, task.grads, task.segment_grads, task.segment_results  # A fresh output is aligned.
    pack = pin(gcd(16, width * size, *(own.data_ptr() for own in packed if own is not None))) // size
    cut, lanes = _divide(task, width // pack, cuda.multiprocessors(out.device))
    if op == "Dots" and task.max_length > 1 << cut.shift:
        out.zero_()
    # One buffer holds the partial results, which are aligned for packs, and then their owners.
    numbers = cut.chunks * traits.state * task.heads * width if traits.state and cut.most_pieces > 1 else 0
    words = ceil_div(numbers * computed(out.dtype).itemsize, 8)
    buffer = out.new_empty(words + cut.chunks, dtype=torch.int64) if traits.state and cut.chunks else None
    fields = column_fields(
        cut,
        lanes,
        **task.fields(),
        out=out,
        partials=buffer,
        owners=None if buffer is None else buffer.data_ptr() + 8 * words,
        width=width // pack,
        fault=faults.slot(out.device),
        results=[region(out), {"start": buffer, "bytes": 8 * words}],
    )
    # Short segments have few rows to put in flight, so ops with no state to hold run more threads instead.
    short = not traits.state and mean_length(task.offsets, task.max_length) <= SHORT
    first = _kernel(out, "dot_rows" if op == "Dots" else "reduce_pieces", fields, op, pack, weighted, short)
    first(lanes.blocks(cut), THREADS)
    if words:
        merge_pieces(out, cut, lanes, fields, op, pack, weighted)
        if traits.writes_rows:
            _kernel(out, "finish_pieces", fields, op, pack, weighted)(cut.chunks * lanes.slices, THREADS)


def _run_cpu(out: Tensor, task: Task) -> None:
    traits, width = _OPS[task.op], task.head_width()
    cut = Cut.of(task.offsets, task.max_length, _CPU_SHIFT, traits.writes_rows)
    fields = column_fields(
        cut,
        Lanes(0, 0, 0),
        **task.fields(),
        out=pages.for_result(out),
        partials=cut.partials(out, traits.state * task.heads * width),
        owners=cut.owners(out),
        width=width,
        fault=faults.slot(out.device),
    )
    if task.op == "Dots":  # It shares the build of its forward.
        name, op, weighted = "dot_rows", "Sum", True
        out.zero_()
    else:
        name, op, weighted = "reduce_segments", task.op, task.weights is not None
    cpu.kernel("jagged/segments.cpp", name, fields, OP=op, DTYPE=out.dtype, WEIGHTED=weighted)()


def _run_reference(out: Tensor, task: Task) -> None:
    rows, segment, position = live_rows(task.offsets, task.max_length, out.device)
    segments, dtype, shape = task.offsets.segments, computed(out.dtype), (task.heads, task.head_width())

    def per_row(tensor: Tensor | None) -> Tensor:
        assert tensor is not None
        return tensor.view(task.offsets.limit, *shape)[rows].to(dtype)

    def per_segment(tensor: Tensor | None) -> Tensor:
        assert tensor is not None
        return tensor.view(segments, *shape)[segment].to(dtype)

    def reduce(x: Tensor, how: str) -> Tensor:
        index = segment[:, None, None].expand_as(x)
        return x.new_zeros(segments, *shape).scatter_reduce_(0, index, x, how, include_self=False)

    scale = torch.ones((), dtype=dtype, device=out.device)
    if task.weights is not None:
        scale = task.weights.view(segments, task.heads, task.max_length)[segment, :, position, None].to(dtype)
    if task.mean:
        scale = scale / torch.bincount(segment)[segment, None, None]

    if task.op in ("Sum", "Max"):
        out.copy_(reduce(per_row(task.values) * scale, "sum" if task.op == "Sum" else "amax").view(out.shape))
        return
    out.zero_()
    if task.op == "Dots":
        dots = (per_row(task.values) * per_segment(task.segment_grads)).sum(2)
        out.view(segments, task.heads, task.max_length)[segment, :, position] = dots.to(out.dtype)
        return
    if task.op == "Spread":
        result = per_segment(task.segment_grads) * scale
    elif task.op == "MaxGrad":
        ties = (per_row(task.values) == per_segment(task.segment_results)).to(dtype)
        result = per_segment(task.segment_grads) / reduce(ties, "sum")[segment] * ties
    elif task.op == "Softmax":
        x = per_row(task.values)
        exponentials = (x - reduce(x, "amax")[segment]).exp()
        result = exponentials / reduce(exponentials, "sum")[segment]
    else:
        x, grads = per_row(task.values), per_row(task.grads)
        result = x * (grads - reduce(x * grads, "sum")[segment])
    out.view(task.offsets.limit, *shape)[rows] = result.to(out.dtype)


run = Backends(_run_cuda, _run_cpu, _run_reference)
"""`run(device, out, task)`"""
