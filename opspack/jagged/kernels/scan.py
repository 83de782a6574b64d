"""Prefix sums: the cumulative sums, and the offsets of a selection. See `csrc/jagged/scan.h`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opspack.jagged import faults
from opspack.jagged.kernels.offsets import ints_fields
from opspack.runtime import cpu, cuda
from opspack.runtime.dispatch import Backends
from opspack.runtime.faults import slot
from opspack.runtime.fields import Fields
from opspack.runtime.integers import ceil_div, maximum, threads
from opspack.runtime.sources import Define, constants

_C = constants("jagged/scan.cu")
_FORMS = {"inclusive": _C.kInclusive, "exclusive": _C.kExclusive, "complete": _C.kComplete}
_MAX_SPANS = 1024


class _Job(NamedTuple):
    name: str
    terms: Tensor
    dtype: torch.dtype  # Of the results.
    lines: int
    size: int  # Of the longest line.
    code: int
    own_fields: Fields

    def fields(self, spans: int, span_size: int) -> Fields:
        return {
            "sums": self.terms.new_empty(self.lines * spans, dtype=torch.int64) if spans > 1 else None,
            "lines": self.lines,
            "spans": spans,
            "span_size": span_size,
            "alarm": {"slot": slot(self.terms.device), "code": self.code},
            "job": self.own_fields,
        }

    def macros(self) -> dict[str, Define]:
        return {"JOB": self.name, "IN": self.terms.dtype, "OUT": self.dtype}


def _run_cuda(job: _Job) -> None:
    items = 4 if job.name == "Cumsum" else 1  # A thread would wait for a selection's terms one by one.
    tile = _C.kThreads * items
    tiles = ceil_div(job.size, tile)
    if tiles <= 4:  # A few cost less than a launch.
        spans, span_size = 1, 4 * tile
    else:
        span_size = tile * ceil_div(tiles, _MAX_SPANS)
        spans = ceil_div(job.size, span_size)
    fields = job.fields(spans, span_size)
    for name in ("sum_spans", "scan_spans")[spans == 1 :]:
        kernel = cuda.kernel(job.terms.device, "jagged/scan.cu", name, fields, ITEMS=items, **job.macros())
        kernel(job.lines * spans, _C.kThreads)


def _run_cpu(job: _Job) -> None:
    spans = count if job.size >= 1 << 18 and (count := threads()) > 2 else 1  # Spans are read twice.
    cpu.kernel("jagged/scan.cpp", "scan", job.fields(spans, ceil_div(job.size, spans)), **job.macros())()


def _cumsum(run: Callable[[_Job], None], out: Tensor, terms: Tensor, form: str) -> None:
    lines, size = terms.shape if form == "complete" and terms.dim() == 2 else (1, terms.numel())
    fields = {"out": out, "in": terms, "size": size, "form": _FORMS[form]}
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


def _selection(
    name: str, offsets: Sequence[Tensor], lengths: Tensor, selected: int, rows: int, choice: Fields, code: int
) -> _Job:
    """It writes `offsets`: those of `lengths`, and those of the `selected` segments that `choice` makes."""
    fields = {
        "offsets": offsets[0],
        "selected_offsets": offsets[1],
        "lengths": lengths,
        "segments": lengths.shape[0],
        "selected": selected,
        "rows": rows,
        "choice": choice,
    }
    return _Job(name, lengths, lengths.dtype, 2, maximum(lengths.shape[0], selected), code, fields)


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
    choice = {
        "selected_lengths": plan[2],
        "picks": ints_fields(picks),
        "starts": ints_fields(starts),
        "longest": longest,
    }
    run(_selection("BySegment", plan[:2], lengths, plan[2].shape[0], rows, choice, code))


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
    choice = {"bits": words.data_ptr() + 8 * words.shape[1], "keeps": mask}
    run(_selection("ByMask", (offsets, words), lengths, words.shape[1] - 1, mask.shape[0], choice, faults.SELECTION))


def _rank_reference(offsets: Tensor, words: Tensor, lengths: Tensor, mask: Tensor) -> None:
    offsets.copy_(_offsets(_checked_lengths(lengths, len(mask), faults.SELECTION)))
    bits = torch.nn.functional.pad(mask.long(), (0, 32 * words.shape[1] - len(mask))).view(-1, 32)
    words[0], words[1] = _offsets(bits[:-1].sum(1)), (bits << torch.arange(32, device=mask.device)).sum(1)


rank_rows = Backends(partial(_rank, _run_cuda), partial(_rank, _run_cpu), _rank_reference)
"""`rank_rows(device, offsets, words, lengths, mask)` writes the offsets of `lengths` and the words of `mask`."""
