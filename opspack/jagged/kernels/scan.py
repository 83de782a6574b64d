"""Prefix sums: the cumulative sums, and the offsets of a selection. See `csrc/jagged/scan.h`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opspack.jagged import faults
from opspack.jagged.kernels.offsets import ints_fields
from opspack.meta.jagged import CUMSUM_FORMS
from opspack.runtime import cpu, cuda
from opspack.runtime.dispatch import Backends, address
from opspack.runtime.faults import slot

_THREADS = 256
_MAX_SPANS = 1024


class _Job(NamedTuple):
    name: str
    terms: Tensor
    dtype: torch.dtype  # Of the results.
    lines: int
    size: int  # Of the longest line.
    code: int
    fields: tuple[int, ...]

    def arguments(self, spans: int, span_size: int) -> tuple[Tensor | None, tuple[int, ...]]:
        """A workspace, to keep until the kernels are queued, and their fields."""
        sums = self.terms.new_empty(self.lines * spans, dtype=torch.int64) if spans > 1 else None
        alarm = (slot(self.terms.device), self.code)
        return sums, (address(sums), self.lines, spans, span_size, *alarm, *self.fields)

    def defines(self) -> dict:
        return {"JOB": self.name, "IN": self.terms.dtype, "OUT": self.dtype}


def _run_cuda(job: _Job) -> None:
    items = 4 if job.name == "Cumsum" else 1  # A thread would wait for a selection's terms one by one.
    tiles = -(-job.size // (_THREADS * items))
    span_size = _THREADS * items * (4 if tiles <= 4 else -(-tiles // _MAX_SPANS))  # A few cost less than a launch.
    spans = max(-(-job.size // span_size), 1)
    _sums, fields = job.arguments(spans, span_size)
    for name in ("sum_spans", "scan_spans")[spans == 1 :]:
        kernel = cuda.kernel(job.terms.device, "jagged/scan.cu", name, ITEMS=items, **job.defines())
        kernel(job.lines * spans, _THREADS, *fields)


def _run_cpu(job: _Job) -> None:
    threads = torch.get_num_threads()
    spans = threads if threads > 2 and job.size >= 1 << 18 else 1  # Spans are read twice.
    _sums, fields = job.arguments(spans, -(-job.size // spans))
    cpu.kernel("jagged/scan.cpp", "scan", **job.defines())(*fields)


def _cumsum(run: Callable[[_Job], None], out: Tensor, terms: Tensor, form: str) -> None:
    lines, size = terms.shape if form == "complete" and terms.dim() == 2 else (1, terms.numel())
    fields = (out.data_ptr(), terms.data_ptr(), size, CUMSUM_FORMS.index(form))
    run(_Job("Cumsum", terms, out.dtype, lines, size, faults.OVERFLOW, fields))


def _cumsum_reference(out: Tensor, terms: Tensor, form: str) -> None:
    lines = (terms if form == "complete" else terms.flatten()).long()
    after = lines.cumsum(-1)
    before = after - lines
    overflows = (after.to(out.dtype) != after) | ((before ^ after) & (lines ^ after) < 0)
    faults.report_first(faults.OVERFLOW, overflows[:-1] if form == "exclusive" else overflows, lines)
    if form == "complete":
        after = torch.nn.functional.pad(after, (1, 0))
    out.copy_((before if form == "exclusive" else after).view(out.shape))


cumsum = Backends(partial(_cumsum, _run_cuda), partial(_cumsum, _run_cpu), _cumsum_reference)
"""`cumsum(device, out, terms, form)`"""

Plan = tuple[Tensor, Tensor, Tensor]


def _plan(
    run: Callable[[_Job], None],
    plan: Plan,
    lengths: Tensor,
    rows: int,
    picks: Tensor | None,
    starts: Tensor | None,
    longest: int,
    code: int = faults.SELECTION,
) -> None:
    segments, selected = lengths.shape[0], plan[2].shape[0]
    choice = (plan[2].data_ptr(), *ints_fields(picks), *ints_fields(starts), longest)
    fields = (plan[0].data_ptr(), plan[1].data_ptr(), lengths.data_ptr(), segments, selected, rows, *choice)
    run(_Job("BySegment", lengths, lengths.dtype, 2, max(segments, selected), code, fields))


def _checked_lengths(lengths: Tensor, rows: int, code: int) -> Tensor:
    lengths = lengths.long()
    faults.report_first(code + faults.NEGATIVE_LENGTH, lengths < 0, lengths)
    faults.report_first(code + faults.TOO_MANY_ROWS, lengths.clamp(max=rows + 1).cumsum(0) > rows, lengths)
    return lengths


def _offsets(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def _plan_reference(
    plan: Plan,
    lengths: Tensor,
    rows: int,
    picks: Tensor | None,
    starts: Tensor | None,
    longest: int,
    code: int = faults.SELECTION,
) -> None:
    selected = lengths = _checked_lengths(lengths, rows, code)
    if picks is not None:
        faults.report_first(code + faults.BAD_PICK, (picks < 0) | (picks.long() >= len(lengths)), picks)
        selected = lengths[picks]
    if starts is not None:
        faults.report_first(code + faults.BAD_START, (starts < 0) | (starts > selected), starts)
        selected = selected - starts
    selected = selected.clamp(max=longest)
    for out, result in zip(plan, (_offsets(lengths), _offsets(selected), selected), strict=True):
        out.copy_(result)


plan_selection = Backends(partial(_plan, _run_cuda), partial(_plan, _run_cpu), _plan_reference)
"""`plan_selection(device, plan, lengths, rows, picks, starts, longest, code)`. Another `code` rewords the faults."""


def _rank(run: Callable[[_Job], None], offsets: Tensor, words: Tensor, lengths: Tensor, mask: Tensor) -> None:
    segments, count, ranks = lengths.shape[0], words.shape[1] - 1, words.data_ptr()
    choice = (ranks + 8 * words.shape[1], mask.data_ptr())
    fields = (offsets.data_ptr(), ranks, lengths.data_ptr(), segments, count, mask.shape[0], *choice)
    run(_Job("ByMask", lengths, lengths.dtype, 2, max(segments, count), faults.SELECTION, fields))


def _rank_reference(offsets: Tensor, words: Tensor, lengths: Tensor, mask: Tensor) -> None:
    offsets.copy_(_offsets(_checked_lengths(lengths, len(mask), faults.SELECTION)))
    bits = torch.nn.functional.pad(mask.long(), (0, 32 * words.shape[1] - len(mask))).view(-1, 32)
    words[0], words[1] = _offsets(bits[:-1].sum(1)), (bits << torch.arange(32, device=mask.device)).sum(1)


rank_rows = Backends(partial(_rank, _run_cuda), partial(_rank, _run_cpu), _rank_reference)
"""`rank_rows(device, offsets, words, lengths, mask)` writes the offsets of `lengths` and the words of `mask`."""
