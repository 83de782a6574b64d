"""Describes the rows of two strided tensors as the copy kernels want them: equal units at a fixed stride."""

import itertools
from typing import NamedTuple

from torch import Tensor

from opspack.runtime.integers import gcd, maximum, minimum, pin

_WIDEST_UNIT = 16


class Axis(NamedTuple):
    """A dimension of a row, with its stride in bytes on each side."""

    size: int
    dst: int
    src: int


class RowLayout(NamedTuple):
    unit_bytes: int
    units: Axis
    offsets: list[tuple[int, int]]  # A launch for each, in dst and in src. Several if no one stride spans a row.


def row_layout(dst: Tensor, src: Tensor) -> RowLayout:
    """The widest aligned unit, and the fewest launches, that copy a row of `src` to a row of `dst`."""
    item = dst.element_size()
    dimensions = sorted(zip(dst.stride()[1:], src.stride()[1:], dst.shape[1:], strict=True))
    axes = [Axis(item, 1, 1)]  # The first is the run of bytes that is contiguous on both sides.
    for dst_stride, src_stride, size in dimensions:
        inner, axis = axes[-1], Axis(size, dst_stride * item, src_stride * item)
        if (axis.dst, axis.src) == (inner.size * inner.dst, inner.size * inner.src):
            axes[-1] = Axis(inner.size * size, inner.dst, inner.src)
        elif size > 1:
            axes.append(axis)

    strides = dst.stride(0) * item, src.stride(0) * item, *(stride for axis in axes[1:] for stride in axis[1:])
    unit = gcd(_WIDEST_UNIT, axes[0].size, dst.data_ptr(), src.data_ptr(), *strides)
    axes[0] = Axis(axes[0].size // unit, unit, unit)
    if len(axes) == 1:
        return RowLayout(unit, axes[0], [(0, 0)])

    *others, longest = sorted(axes)
    steps = [[(i * axis.dst, i * axis.src) for i in range(pin(axis.size))] for axis in others]
    offsets = [(sum(d for d, _ in taken), sum(s for _, s in taken)) for taken in itertools.product(*steps)]
    return RowLayout(unit, longest, offsets)


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the spans of two tensors meet. A state dict's entries share memory, but no storage, with their module."""
    return maximum(a.data_ptr(), b.data_ptr()) < minimum(_end(a), _end(b))
