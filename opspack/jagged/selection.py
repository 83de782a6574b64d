"""Ops that copy whole runs of rows from one jagged layout to another."""

from typing import Any

from torch import Tensor

from opspack.jagged import faults
from opspack.jagged.arguments import as_size, last_offset, packed, promoted
from opspack.jagged.cumsum import covered_rows
from opspack.jagged.kernels import maps, scan
from opspack.jagged.kernels.offsets import ENDLESS, Offsets
from opspack.jagged.kernels.rows import Operands, move, unpick, write_sources
from opspack.meta import jagged as meta
from opspack.runtime.operators import operator
from opspack.runtime.tracing import traceable


@operator("jagged_plan_selection", meta.plan_selection)
def plan_selection(
    lengths: Tensor, rows: int, picks: Tensor | None, starts: Tensor | None, longest: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Checks its arguments, and returns the offsets of `lengths`, then the offsets and the lengths of a selection.

    Selected segment i is segment `picks[i]`, less its first `starts[i]` rows and cut to `longest`.
    """
    plan = meta.plan_selection(lengths, rows, picks, starts, longest)
    scan.plan_selection(lengths.device, plan, lengths.contiguous(), rows, packed(picks), packed(starts), longest)
    return plan


@operator("jagged_plan_mask", meta.plan_mask)
def _plan_mask(lengths: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    words, kept = meta.plan_mask(lengths, mask)
    offsets, rows = words.new_empty(lengths.shape[0] + 1), mask.shape[0]
    scan.rank_rows(mask.device, offsets, words, lengths.contiguous(), mask.contiguous())
    write_sources(mask.device, kept, maps.Kept(maps.MaskWords(words, rows, rows, 0), offsets), 0)
    return words, kept


@operator("jagged_compress", meta.compress)
def _compress(values: Tensor, words: Tensor, rows: int, transposed: bool) -> Tensor:
    """The rows that a mask keeps. Transposed, it puts those back in their places, among zeros."""
    out = meta.compress(values, words, rows, transposed)
    words, given, code = words.contiguous(), values.shape[0], faults.hint_code("total_L")
    mapping = maps.Expand(words, rows, given, code) if transposed else maps.Compress(words, given, rows, code)
    move(out.device, out, rows, mapping, Operands(values.contiguous()))
    return out


def _scanned(entries: Tensor, rows: int, code: int) -> Offsets:
    return Offsets(entries.contiguous(), entries.shape[0] - 1, rows, code)


@operator("jagged_copy_segments", meta.copy_segments)
def copy_segments(
    values: Tensor,
    source: Tensor,
    target: Tensor,
    rows: int,
    picks: Tensor | None,
    shifts: Tensor | None,
    transposed: bool,
    hint: str,
) -> Tensor:
    """Target segment i is source segment `picks[i]`, or segment i less its first `shifts[i]` rows; 0 fills the rest.

    `source` and `target` are offsets that a scan made, and `hint` is the caller's name for `rows`.
    Transposed, source segment i is added into target segment `picks[i]`, or placed after `shifts[i]` rows.
    """
    out = meta.copy_segments(values, source, target, rows, picks, shifts, transposed, hint)
    code, values, picks = faults.hint_code(hint), values.contiguous(), packed(picks)
    sources, targets = _scanned(source, values.shape[0], code), _scanned(target, rows, code)
    if picks is None or not transposed:
        mapping = maps.Pick(targets, sources, picks, packed(shifts), -1 if transposed else 1)
        move(out.device, out, rows, mapping, Operands(values))
    else:
        unpick(out.device, out, values, sources, targets, picks)
    return out


@operator("jagged_concat", meta.concat)
def _concat(left: Tensor, left_offsets: Tensor, right: Tensor, right_offsets: Tensor) -> Tensor:
    out = meta.concat(left, left_offsets, right, right_offsets)
    pair = (
        Offsets.of(left_offsets, left.shape[0], "a_offsets"),
        Offsets.of(right_offsets, right.shape[0], "b_offsets"),
    )
    move(out.device, out, out.shape[0], maps.Concat(pair), Operands(left.contiguous(), right.contiguous()))
    return out


@operator("jagged_split", meta.split)
def _split(values: Tensor, left_offsets: Tensor, right_offsets: Tensor, left_rows: int) -> tuple[Tensor, Tensor]:
    left, right = meta.split(values, left_offsets, right_offsets, left_rows)
    pair = (
        Offsets.of(left_offsets, left_rows, "a_offsets", "a_total"),
        Offsets.of(right_offsets, right.shape[0], "b_offsets", "the number of rows in the values less a_total"),
    )
    operands = Operands(values.contiguous())
    move(values.device, left, left_rows, maps.Split(pair, False), operands)
    move(values.device, right, right.shape[0], maps.Split(pair, True), operands)
    return left, right


def _save_copy(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, source, target, _, picks, shifts, ctx.transposed, ctx.hint = inputs
    ctx.rows = values.shape[0]
    ctx.save_for_backward(source, target, picks, shifts)


def _copy_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    source, target, picks, shifts = ctx.saved_tensors
    return copy_segments(grad, target, source, ctx.rows, picks, shifts, not ctx.transposed, ctx.hint), *[None] * 7


def _save_compress(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, words, _, ctx.transposed = inputs
    ctx.rows = values.shape[0]
    ctx.save_for_backward(words)


def _compress_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _compress(grad, ctx.saved_tensors[0], ctx.rows, not ctx.transposed), None, None, None


def _save_concat(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.left_rows = inputs[0].shape[0]
    ctx.save_for_backward(inputs[1], inputs[3])


def _concat_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left_offsets, right_offsets = ctx.saved_tensors
    left, right = _split(grad, left_offsets, right_offsets, ctx.left_rows)
    return left, None, right, None


def _save_split(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[1], inputs[2])


def _split_backward(ctx: Any, left: Tensor, right: Tensor) -> tuple[Tensor | None, ...]:
    left_offsets, right_offsets = ctx.saved_tensors
    return _concat(left, left_offsets, right, right_offsets), None, None, None


copy_segments.register_autograd(_copy_backward, setup_context=_save_copy)
_compress.register_autograd(_compress_backward, setup_context=_save_compress)
_concat.register_autograd(_concat_backward, setup_context=_save_concat)
_split.register_autograd(_split_backward, setup_context=_save_split)


@traceable
def jagged_index_select(
    values: Tensor, lengths: Tensor, indices: Tensor, num_dense_output_rows: int | None = None
) -> tuple[Tensor, Tensor]:
    """The values and the lengths of the segments `indices`, which may repeat.

    Without `num_dense_output_rows`, the sum of the selected lengths, the call waits for the device.
    """
    available = values.shape[0] if values.dim() else meta.check_values("values", values)
    source, target, selected = plan_selection(lengths, available, indices, None, ENDLESS)
    rows = last_offset(target) if num_dense_output_rows is None else as_size(num_dense_output_rows)
    return copy_segments(values, source, target, rows, indices, None, False, "num_dense_output_rows"), selected


@traceable
def jagged_slice(
    x_values: Tensor, x_lengths: Tensor, start: Tensor, slice_length: int, total_L: int | None = None
) -> tuple[Tensor, Tensor]:
    """The values and the lengths of up to `slice_length` rows of each segment b, from its row `start[b]`.

    Without `total_L`, the sum of the new lengths, the call waits for the device.
    """
    available = meta.check_values("x_values", x_values)
    source, target, selected = plan_selection(x_lengths, available, None, start, slice_length)
    rows = last_offset(target) if total_L is None else as_size(total_L)
    return copy_segments(x_values, source, target, rows, None, start, False, "total_L"), selected


@traceable
def masked_select_jagged_1d(
    values: Tensor, lengths: Tensor, mask: Tensor, check_length: bool = True, total_L: int | None = None
) -> tuple[Tensor, Tensor]:
    """The rows where `mask` is true, and how many of them each segment has.

    Without `total_L`, the number of true entries, the call waits for the device. The length of `mask` is checked
    whatever `check_length` says.
    """
    meta.check_mask(values, mask)
    words, kept = _plan_mask(lengths, mask)
    return _compress(values, words, last_offset(words[0]) if total_L is None else as_size(total_L), False), kept


@traceable
def jagged_concat(a_values: Tensor, a_offsets: Tensor, b_values: Tensor, b_offsets: Tensor) -> Tensor:
    """Each segment of a, followed by the same segment of b. The result's offsets are `a_offsets + b_offsets`."""
    a_values, b_values = promoted(a_values, b_values)
    return _concat(a_values, a_offsets, b_values, b_offsets)


@traceable
def jagged_split(
    values: Tensor, a_offsets: Tensor, b_offsets: Tensor, a_total: int | None = None
) -> tuple[Tensor, Tensor]:
    """The inverse of `jagged_concat`: the values of a and of b.

    Without `a_total`, the number of rows in a, the call waits for the device.
    """
    if a_total is None:
        a_total = covered_rows(a_offsets, "a_offsets", meta.check_values("values", values))
    return _split(values, a_offsets, b_offsets, as_size(a_total))
