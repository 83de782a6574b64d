"""Between jagged and padded tensors, and elementwise arithmetic on one of each.

Two ops do it all, and each is the other's backward:

    jagged_pad      pad(values * factor) + addend
    jagged_unpad    unpad(dense + other) * factor + addend
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.types import Number

from opspack.jagged import faults
from opspack.jagged.arguments import as_padding, as_size, packed, promoted
from opspack.jagged.cumsum import checked_offsets, covered_rows
from opspack.jagged.kernels import maps
from opspack.jagged.kernels.offsets import Offsets, is_empty
from opspack.jagged.kernels.rows import Operands, combine, move, write_sources
from opspack.meta import jagged as meta
from opspack.runtime.operators import operator
from opspack.runtime.tracing import traceable

Levels = Tensor | Sequence[Tensor]

_LARGE_BYTES = 32 << 20
"""From this size, page faults are most of the cost of padding on the CPU. Only our kernel asks for huge pages."""


def _limits(offsets: Sequence[Tensor], rows: int, bound: str) -> list[tuple[Tensor, int, str, str]]:
    """Each level, the number of things that it points into, its name, and a description of that number."""
    count = len(offsets)
    outer = [
        (offsets[k], offsets[k + 1].shape[0] - 1, f"offsets[{k}]", f"the number of segments in offsets[{k + 1}]")
        for k in range(count - 1)
    ]
    return [*outer, (offsets[-1], rows, meta.level_name(count - 1, count), bound)]


def _levels(offsets: Sequence[Tensor], rows: int, bound: str) -> list[Offsets]:
    return [Offsets.of(*level) for level in _limits(offsets, rows, bound)]


def _unpad_bound(factor: Tensor | None, addend: Tensor | None) -> str:
    return "total_L" if factor is None and addend is None else faults.VALUES


@operator("jagged_pad", meta.pad)
def _pad(
    values: Tensor,
    offsets: Sequence[Tensor],
    max_lengths: Sequence[int],
    padding: Number,
    factor: Tensor | None,
    addend: Tensor | None,
) -> Tensor:
    out = meta.pad(values, offsets, max_lengths, padding, factor, addend)
    mapping = maps.Pad(_levels(offsets, values.shape[0], faults.VALUES), max_lengths)
    operands = Operands(values.contiguous(), None, packed(factor), packed(addend), padding)
    move(out.device, out, out.shape[0] * math.prod(max_lengths), mapping, operands)
    return out


@operator("jagged_unpad", meta.unpad)
def _unpad(
    dense: Tensor,
    offsets: Sequence[Tensor],
    rows: int,
    other: Tensor | None,
    factor: Tensor | None,
    addend: Tensor | None,
) -> Tensor:
    out = meta.unpad(dense, offsets, rows, other, factor, addend)
    mapping = maps.Unpad(_levels(offsets, rows, _unpad_bound(factor, addend)), dense.shape[1 : 1 + len(offsets)])
    move(out.device, out, rows, mapping, Operands(dense.contiguous(), packed(other), packed(factor), packed(addend)))
    return out


@operator("jagged_slots", meta.slots)
def _slots(offsets: Sequence[Tensor], max_lengths: Sequence[int], rows: int, bound: str) -> Tensor:
    """Checks the offsets, and gives each row's place in the flattened `[B, *max_lengths]`, or -1."""
    out = meta.slots(offsets, max_lengths, rows, bound)
    write_sources(out.device, out, maps.Unpad(_levels(offsets, rows, bound), max_lengths), -1)
    return out


def _fused_pad(
    values: Tensor,
    offsets: Sequence[Tensor],
    max_lengths: Sequence[int],
    padding: Number,
    factor: Tensor | None,
    addend: Tensor | None,
) -> Tensor | None:
    out = meta.pad(values, offsets, max_lengths, padding, factor, addend)
    if is_empty(values, out, *(level[1:] for level in offsets)):
        return None
    if out.is_cpu and statically_known_true(out.numel() * out.element_size() >= _LARGE_BYTES):
        return None
    safe = [checked_offsets(*level) for level in _limits(offsets, values.shape[0], faults.VALUES)]
    sources = maps.padded_sources(safe, max_lengths)
    return combine(sources, Operands(values, None, factor, addend, padding), jagged_source=True).contiguous()


def _fused_unpad(
    dense: Tensor,
    offsets: Sequence[Tensor],
    rows: int,
    other: Tensor | None,
    factor: Tensor | None,
    addend: Tensor | None,
) -> Tensor | None:
    if is_empty(dense, meta.unpad(dense, offsets, rows, other, factor, addend)):
        return None
    levels = len(offsets)
    sources = _slots(offsets, dense.shape[1 : 1 + levels], rows, _unpad_bound(factor, addend))
    operands = Operands(dense.flatten(0, levels), None if other is None else other.flatten(0, levels), factor, addend)
    return combine(sources, operands, jagged_source=False).contiguous()


def _save_pad(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, offsets, _, _, factor, _ = inputs
    ctx.rows = values.shape[0]
    ctx.save_for_backward(None if factor is None else values, factor, *offsets)


def _pad_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    values, factor, *offsets = ctx.saved_tensors
    needs = ctx.needs_input_grad
    grad_values = _unpad(grad, offsets, ctx.rows, None, factor, None) if needs[0] else None
    grad_factor = _unpad(grad, offsets, ctx.rows, None, values, None) if needs[4] else None
    return grad_values, [None] * len(offsets), None, None, grad_factor, grad if needs[5] else None


def _save_unpad(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    dense, offsets, _, other, factor, _ = inputs
    ctx.max_lengths = dense.shape[1 : 1 + len(offsets)]
    ctx.save_for_backward(*((None, None) if factor is None else (dense, other)), factor, *offsets)


def _unpad_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    dense, other, factor, *offsets = ctx.saved_tensors
    needs = ctx.needs_input_grad
    padded = _pad(grad, offsets, ctx.max_lengths, 0, factor, None) if needs[0] or needs[3] else None
    grad_factor = _unpad(dense, offsets, grad.shape[0], other, grad, None) if needs[4] else None
    grad_dense, grad_other = padded if needs[0] else None, padded if needs[3] else None
    return grad_dense, [None] * len(offsets), None, grad_other, grad_factor, grad if needs[5] else None


_pad.register_autograd(_pad_backward, setup_context=_save_pad)
_unpad.register_autograd(_unpad_backward, setup_context=_save_unpad)
_pad.fuse_with(_fused_pad)
_unpad.fuse_with(_fused_unpad)


def _listed(offsets: Levels, like: Tensor) -> list[Tensor]:
    if isinstance(offsets, Tensor):
        return [offsets]
    levels = list(offsets)
    if not (levels and all([isinstance(level, Tensor) for level in levels])):
        meta.check_levels(offsets, like)  # It raises. The dispatcher's own error would not name the cure.
    return levels


def _rows(values: Tensor) -> int:
    return values.shape[0] if values.dim() else 0


@traceable
def jagged_to_padded_dense(
    values: Tensor, offsets: Levels, max_lengths: int | Sequence[int], padding_value: Number = 0
) -> Tensor:
    """`[total, *trailing]` to `[B, *max_lengths, *trailing]`. Short segments are padded and long ones cut."""
    lengths = list(map(as_size, max_lengths)) if isinstance(max_lengths, (list, Sequence)) else [as_size(max_lengths)]
    return _pad(values, _listed(offsets, values), lengths, as_padding(padding_value, values.dtype), None, None)


@traceable
def jagged_1d_to_dense(values: Tensor, offsets: Tensor, max_sequence_length: int, padding_value: Number = 0) -> Tensor:
    """`jagged_to_padded_dense` of `[total]`, with one level."""
    padding = as_padding(padding_value, values.dtype)
    return _pad(values, _listed(offsets, values), [as_size(max_sequence_length)], padding, None, None)


@traceable
def jagged_2d_to_dense(values: Tensor, offsets: Tensor, max_sequence_length: int) -> Tensor:
    """`jagged_to_padded_dense` of `[total, D]`, with one level and a padding of 0."""
    return _pad(values, _listed(offsets, values), [as_size(max_sequence_length)], 0, None, None)


@traceable
def dense_to_jagged(dense: Tensor, x_offsets: Levels, total_L: int | None = None) -> Tensor:
    """`[B, *max_lengths, *trailing]` to `[total_L, *trailing]`. Rows that `dense` does not hold are 0.

    Without `total_L`, the call waits for the device to learn where the offsets end.
    """
    offsets = _listed(x_offsets, dense)
    if total_L is None:
        total_L = covered_rows(offsets[-1], meta.level_name(len(offsets) - 1, len(offsets)))
    return _unpad(dense, offsets, as_size(total_L), None, None, None)


@traceable
def jagged_dense_elementwise_add(x_values: Tensor, x_offsets: Levels, y: Tensor) -> Tensor:
    """x, padded with 0 to the shape of `y`, plus `y`."""
    x_values, y = promoted(x_values, y)
    offsets = _listed(x_offsets, y)
    max_lengths = y.shape[1 : 1 + len(offsets)]
    if y.dtype in meta.ARITHMETIC and len(max_lengths) == len(offsets):
        return _pad(x_values, offsets, max_lengths, 0, None, y)
    meta.check_dense(y, offsets, x_values)
    return _pad(x_values, offsets, max_lengths, 0, None, None) + y


def _unpad_for(values: Tensor, offsets: list[Tensor], dense: Tensor) -> Tensor:
    """For the dtypes in which the kernels only copy."""
    meta.check_dense(dense, offsets, values)
    return _unpad(dense, offsets, values.shape[0], None, None, None)


@traceable
def jagged_dense_elementwise_add_jagged_output(x_values: Tensor, x_offsets: Levels, y: Tensor) -> Tensor:
    """The values of x + y. Rows that `y` does not hold keep x."""
    x_values, y = promoted(x_values, y)
    offsets = _listed(x_offsets, y)
    if y.dtype not in meta.ARITHMETIC:
        return x_values + _unpad_for(x_values, offsets, y)
    return _unpad(y, offsets, _rows(x_values), None, None, x_values)


@traceable
def jagged_dense_dense_elementwise_add_jagged_output(
    x_values: Tensor, x_offsets: Levels, y_0: Tensor, y_1: Tensor
) -> Tensor:
    """The values of x + y_0 + y_1. Rows that the dense tensors do not hold keep x."""
    x_values, y_0, y_1 = promoted(x_values, y_0, y_1)
    offsets = _listed(x_offsets, y_0)
    if y_0.dtype not in meta.ARITHMETIC:
        return x_values + _unpad_for(x_values, offsets, y_0) + _unpad_for(x_values, offsets, y_1)
    return _unpad(y_0, offsets, _rows(x_values), y_1, None, x_values)


@traceable
def jagged_dense_elementwise_mul(x_values: Tensor, x_offsets: Levels, y: Tensor) -> Tensor:
    """The values of x * y. Rows that `y` does not hold are 0."""
    x_values, y = promoted(x_values, y)
    offsets = _listed(x_offsets, y)
    if y.dtype not in meta.ARITHMETIC:
        return x_values * _unpad_for(x_values, offsets, y)
    return _unpad(y, offsets, _rows(x_values), None, x_values, None)
