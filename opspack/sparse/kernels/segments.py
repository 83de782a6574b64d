"""Sums the segments of integers, and lists the rows of permuted segments. See `csrc/sparse/sums.h` and `expand.h`."""

import torch
from torch import Tensor

from opspack.jagged.faults import report_first
from opspack.jagged.kernels.offsets import Offsets, ints_fields, locate, take
from opspack.runtime import cpu, cuda
from opspack.runtime.dispatch import Backends
from opspack.runtime.faults import slot
from opspack.runtime.fields import Fields
from opspack.runtime.integers import ceil_div, maximum, minimum
from opspack.runtime.sources import constants

_THREADS = constants("sparse/segments.cuh").kThreads


def _lanes(segments: int, entries: int) -> int:
    """The threads that share a segment: about half its mean length."""
    return minimum(_THREADS, 1 << (entries // (4 * segments + 1)).bit_length())


def _blocks(segments: int, lanes: int) -> int:
    return maximum(ceil_div(segments * lanes, _THREADS), 1)


def _sum_fields(out: Tensor, values: Tensor, offsets: Offsets, scale: int, lanes: int) -> Fields:
    fault = slot(out.device)
    return {"out": out, "values": values, "offsets": offsets.fields(), "scale": scale, "lanes": lanes, "fault": fault}


def _sum_cuda(out: Tensor, values: Tensor, offsets: Offsets, scale: int) -> None:
    lanes = _lanes(offsets.segments, values.shape[0])
    fields = _sum_fields(out, values, offsets, scale, lanes)
    kernel = cuda.kernel(out.device, "sparse/sums.cu", "sum_segments", fields, VALUE=out.dtype)
    kernel(_blocks(offsets.segments, lanes), _THREADS)


def _sum_cpu(out: Tensor, values: Tensor, offsets: Offsets, scale: int) -> None:
    cpu.kernel("sparse/sums.cpp", "sum_segments", _sum_fields(out, values, offsets, scale, 1), VALUE=out.dtype)()


def _sum_reference(out: Tensor, values: Tensor, offsets: Offsets, scale: int) -> None:
    out.copy_(torch.nn.functional.pad(values.cumsum(0), (1, 0))[offsets.checked() * scale].diff())


sum_segments = Backends(_sum_cuda, _sum_cpu, _sum_reference)
"""`sum_segments(device, out, values, offsets, scale)`"""


def _expand_fields(out: Tensor, picks: Tensor, source: Offsets, target: Offsets, code: int, lanes: int) -> Fields:
    return {
        "out": out,
        "picks": ints_fields(picks),
        "source": source.fields(),
        "target": target.fields(),
        "lanes": lanes,
        "fault": slot(out.device),
        "bad_pick": code,
    }


def _expand_cuda(out: Tensor, picks: Tensor, source: Offsets, target: Offsets, code: int) -> None:
    lanes = _lanes(target.segments, target.limit)
    fields = _expand_fields(out, picks, source, target, code, lanes)
    kernel = cuda.kernel(out.device, "sparse/expand.cu", "expand_segments", fields, VALUE=out.dtype)
    kernel(_blocks(target.segments, lanes), _THREADS)


def _expand_cpu(out: Tensor, picks: Tensor, source: Offsets, target: Offsets, code: int) -> None:
    fields = _expand_fields(out, picks, source, target, code, 1)
    cpu.kernel("sparse/expand.cpp", "expand_segments", fields, VALUE=out.dtype)()


def _expand_reference(out: Tensor, picks: Tensor, source: Offsets, target: Offsets, code: int) -> None:
    starts = source.checked()
    segment, position = locate(target.checked(), torch.arange(len(out), device=out.device))
    report_first(code, (picks < 0) | (picks >= source.segments), picks)
    rows = take(starts[picks], segment) + position
    out.copy_(torch.where((segment >= 0) & (rows < take(starts[picks + 1], segment)), rows, -1))


expand_segments = Backends(_expand_cuda, _expand_cpu, _expand_reference)
"""`expand_segments(device, out, picks, source, target, code)`; `code` is that of a bad pick."""
