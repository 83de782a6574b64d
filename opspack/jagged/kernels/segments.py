"""Works on the columns of each segment: sums, maxima, softmax and their gradients. See `csrc/jagged/columns.h`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from opspack.jagged.kernels.offsets import ENDLESS, Offsets
from opspack.jagged.kernels.pieces import BLOCK_SHIFT, SHORT, THREADS, Cut, Lanes, computed, live_rows, mean_length
from opspack.runtime import cpu, cuda, faults, pages
from opspack.runtime.dispatch import Backends, address

_FAN_IN = 64
_CPU_SHIFT = 8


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

    def pointers(self, out: Tensor) -> list[int]:
        per_row = self.grads if self.weights is None else self.weights
        return [out.data_ptr(), *map(address, (self.values, per_row, self.segment_grads, self.segment_results))]


def cuda_kernel(
    device: torch.device, name: str, op: str, dtype: torch.dtype, pack: int, weighted: bool, short: bool = False
) -> cuda.Kernel:
    path = "jagged/dots.cu" if op == "Dots" else "jagged/segments.cu"
    traits = _OPS[op]
    # Short segments have few rows to put in flight, so ops with no state to hold run more threads instead.
    unroll, blocks = (2, 12) if short and not traits.state else (traits.unroll, traits.blocks)
    return cuda.kernel(
        device, path, name, OP=op, DTYPE=dtype, PACK=pack, WEIGHTED=weighted, UNROLL=unroll, BLOCKS=blocks
    )


def merge_pieces(kernel: cuda.Kernel, cut: Cut, lanes: Lanes, fields: tuple[int, ...]) -> None:
    """Queues the rounds of the tree. `fields` lacks the stride."""
    stride = 1
    while stride < cut.most_pieces:
        window = min(lanes.slices * stride, 32)
        kernel(-(-cut.chunks // window) * lanes.slices, THREADS, *fields, stride)
        stride *= _FAN_IN


def _run_cuda(out: Tensor, task: Task) -> None:
    device, op, traits = out.device, task.op, _OPS[task.op]
    pointers, size, width = task.pointers(out), out.element_size(), task.head_width()
    weighted = task.weights is not None
    packed = pointers[1:2] + pointers[3:] if weighted else pointers[1:]  # A fresh output is aligned.
    pack = math.gcd(16, width * size, *packed) // size
    packs = width // pack

    sms, mean = cuda.multiprocessors(device), mean_length(task.offsets, task.max_length)
    rows_at_once = 32 if task.offsets.segments <= 16 * sms else mean // traits.rows_per_lane
    if op == "Dots":
        lanes = Lanes.of(packs, rows_at_once)._replace(slices=task.heads)
    else:
        lanes = Lanes.of(packs * task.heads, rows_at_once)
    # A segment's team may get as many rows as a chunk's block, so a small team makes for short chunks.
    shift = min(BLOCK_SHIFT, lanes.team_shift + 3) - lanes.group_shift + traits.chunk_steps
    if 8 * mean <= 1 << shift:  # Most chunks' blocks will search and find no work, so launch only about one wave.
        shift += min(((task.offsets.limit >> shift) // (8 * sms)).bit_length(), 2)
    cut = Cut.of(task.offsets, task.max_length, shift, traits.writes_rows)
    if op == "Dots" and task.max_length > 1 << shift:
        out.zero_()
    # One buffer holds the partial results, which are aligned for packs, and then their owners.
    words = -(-cut.chunks * traits.state * task.heads * width * max(size, 4) // 8) if cut.most_pieces > 1 else 0
    buffer = out.new_empty(words + cut.chunks, dtype=torch.int64) if traits.state and cut.chunks else None
    workspace = (address(buffer), address(buffer) + 8 * words)
    results = (pointers[0], out.nbytes, workspace[0], 8 * words)
    sizes = (task.heads, packs, task.mean)
    fields = (*pointers, *workspace, *sizes, faults.slot(device), *cut.fields(), *lanes, *results)

    name = "dot_rows" if op == "Dots" else "reduce_pieces"
    first = cuda_kernel(device, name, op, out.dtype, pack, weighted, mean <= SHORT)
    first(lanes.blocks(cut), THREADS, *fields, 0)
    if words:
        merge_pieces(cuda_kernel(device, "merge_pieces", op, out.dtype, pack, weighted), cut, lanes, fields)
        if traits.writes_rows:
            last = cuda_kernel(device, "finish_pieces", op, out.dtype, pack, weighted)
            last(cut.chunks * lanes.slices, THREADS, *fields, 0)


def _run_cpu(out: Tensor, task: Task) -> None:
    traits, width = _OPS[task.op], task.head_width()
    pages.prefer_huge(out)
    if task.op == "Dots":  # It shares the build of its forward.
        kernel = cpu.kernel("jagged/segments.cpp", "dot_rows", OP="Sum", DTYPE=out.dtype, WEIGHTED=True)
        out.zero_()
    else:
        weighted = task.weights is not None
        kernel = cpu.kernel("jagged/segments.cpp", "reduce_segments", OP=task.op, DTYPE=out.dtype, WEIGHTED=weighted)
    cut = Cut.of(task.offsets, task.max_length, _CPU_SHIFT, traits.writes_rows)
    partials, owners = cut.partials(out, traits.state * task.heads * width), cut.owners(out)
    sizes = (task.heads, width, task.mean)
    kernel(*task.pointers(out), address(partials), address(owners), *sizes, faults.slot(out.device), *cut.fields())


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
