"""Fake kernels of the jagged ops."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.types import Number

from opspack.runtime import private
from opspack.runtime.integers import is_size

MAX_LEVELS = 5
MAX_ROW = 2**30
"""Elements in a row. Kernels count within a row in 32 bits."""
MAX_SIDE = 2**22
"""Of a matrix in a product."""

INTEGERS = (torch.int32, torch.int64)
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
ARITHMETIC = (*FLOATS, *INTEGERS)
CUMSUM_FORMS = ("inclusive", "exclusive", "complete")


def require(condition: bool, message: Callable[[], str]) -> None:
    """Raises a ValueError unless `condition`, which may be symbolic and depend on data."""
    if condition is True:
        return
    if guard_or_false(torch.sym_not(condition)):
        raise ValueError(message())
    private.check(condition)


def _shape(tensor: Tensor) -> str:
    return str(list(tensor.shape))


def _check_dtype(name: str, tensor: Tensor, allowed: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in allowed:
        names = " or ".join(str(dtype).removeprefix("torch.") for dtype in allowed)
        raise TypeError(f"{name} has dtype {tensor.dtype}; convert it to {names}")


def check_device(name: str, tensor: Tensor, like: Tensor) -> None:
    if tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device} but the other arguments are on {like.device}; move it there")


def _check_size(name: str, size: int) -> None:
    if not is_size(size):
        raise TypeError(f"{name} is a {type(size).__name__}; pass an int")
    require(size >= 0, lambda: f"{name} is {size}; it must be 0 or more")


def check_values(name: str, values: Tensor, leading: int = 1) -> int:
    """Returns the first size."""
    if values.dim() < leading:
        raise ValueError(f"{name} has shape {_shape(values)}; it needs at least {leading} dimension(s)")
    width = math.prod(values.shape[leading:])
    require(width <= MAX_ROW, lambda: f"{name} has rows of {width} elements; split them into {MAX_ROW} or fewer")
    return values.shape[0]


def _check_matrix(name: str, tensor: Tensor, dims: int = 2) -> None:
    if tensor.dim() != dims:
        raise ValueError(f"{name} has shape {_shape(tensor)}; it must have {dims} dimensions")


def _check_operand(name: str, tensor: Tensor | None, shape: Sequence[int], like: Tensor) -> None:
    if tensor is None:
        return
    check_device(name, tensor, like)
    _check_dtype(name, tensor, (like.dtype,))

    def mismatch() -> str:
        return f"{name} has shape {_shape(tensor)}, but must have {list(shape)} to go with the shape {_shape(like)}"

    require(tensor.dim() == len(shape), mismatch)
    for got, wanted in zip(tensor.shape, shape, strict=True):
        require(got == wanted, mismatch)


def check_ints(name: str, ints: Tensor, like: Tensor) -> int:
    """Returns the number of entries."""
    if not isinstance(ints, Tensor):
        raise TypeError(f"{name} is a {type(ints).__name__}; pass an int32 or int64 tensor")
    _check_dtype(name, ints, INTEGERS)
    check_device(name, ints, like)
    if ints.dim() != 1:
        raise ValueError(f"{name} has shape {_shape(ints)}; it must have 1 dimension")
    return ints.shape[0]


def check_offsets(name: str, offsets: Tensor, like: Tensor) -> int:
    """Returns the number of segments."""
    entries = check_ints(name, offsets, like)
    require(entries >= 1, lambda: f"{name} has no entries; n segments need n + 1, so pass [0] for an empty batch")
    return entries - 1


def level_name(level: int, levels: int) -> str:
    return "offsets" if levels == 1 else f"offsets[{level}]"


def check_levels(offsets: Sequence[Tensor], like: Tensor) -> int:
    """Returns the batch size."""
    levels = len(offsets)
    if not 1 <= levels <= MAX_LEVELS:
        raise ValueError(f"offsets has {levels} levels; pass 1 to {MAX_LEVELS} tensors, outermost first")
    segments = [check_offsets(level_name(k, levels), level, like) for k, level in enumerate(offsets)]
    return segments[0]


def cumsum(terms: Tensor, form: str) -> Tensor:
    _check_dtype("t_in", terms, INTEGERS)
    if form not in CUMSUM_FORMS:
        raise ValueError(f"form is {form!r}; use one of {CUMSUM_FORMS}")
    if form != "complete":
        return terms.new_empty(terms.shape)
    if terms.dim() not in (1, 2):
        raise ValueError(f"t_in has shape {_shape(terms)}; it must have 1 or 2 dimensions")
    return terms.new_empty((*terms.shape[:-1], terms.shape[-1] + 1))


def offsets_range(offsets: Tensor, size: int) -> Tensor:
    check_ints("offsets", offsets, offsets)
    _check_size("range_size", size)
    if offsets.dtype == torch.int32:
        require(size <= 2**31, lambda: f"range_size is {size}, too large for int32 positions; pass int64 offsets")
    return offsets.new_empty(size)


def checked_offsets(offsets: Tensor, limit: int, name: str, bound: str) -> Tensor:
    return offsets.new_empty(check_offsets(name, offsets, offsets) + 1, dtype=torch.int64)


def slots(offsets: Sequence[Tensor], max_lengths: Sequence[int], rows: int, bound: str) -> Tensor:
    check_levels(offsets, offsets[0])
    _check_max_lengths(max_lengths, len(offsets))
    return offsets[0].new_empty(rows, dtype=torch.int64)


def _check_max_lengths(max_lengths: Sequence[int], levels: int) -> None:
    if len(max_lengths) != levels:
        raise ValueError(f"max_lengths is {list(max_lengths)} but offsets has {levels} level(s); give one for each")
    for length in max_lengths:
        _check_size("each of max_lengths", length)


def check_dense(dense: Tensor, offsets: Sequence[Tensor], values: Tensor) -> None:
    """Checks that `dense` has the shape of the jagged tensor, padded."""
    batch = check_levels(offsets, values)
    check_values("values", values)
    check_values("the dense operand", dense, 1 + len(offsets))
    _check_operand("the dense operand", dense, (batch, *dense.shape[1 : 1 + len(offsets)], *values.shape[1:]), values)


def pad(
    values: Tensor,
    offsets: Sequence[Tensor],
    max_lengths: Sequence[int],
    padding: Number,
    factor: Tensor | None,
    addend: Tensor | None,
) -> Tensor:
    check_values("values", values)
    batch = check_levels(offsets, values)
    _check_max_lengths(max_lengths, len(offsets))
    shape = (batch, *max_lengths, *values.shape[1:])
    if factor is not None or addend is not None:
        _check_dtype("values", values, ARITHMETIC)
        _check_operand("the jagged factor", factor, values.shape, values)
        _check_operand("the dense operand", addend, shape, values)
    return values.new_empty(shape)


def unpad(
    dense: Tensor,
    offsets: Sequence[Tensor],
    rows: int,
    other: Tensor | None,
    factor: Tensor | None,
    addend: Tensor | None,
) -> Tensor:
    batch = check_levels(offsets, dense)
    check_values("the dense operand", dense, 1 + len(offsets))
    require(
        dense.shape[0] == batch,
        lambda: (
            f"the dense operand has shape {_shape(dense)}, but offsets has {batch} segments; its first size must "
            "be the number of segments"
        ),
    )
    _check_size("total_L", rows)
    shape = (rows, *dense.shape[1 + len(offsets) :])
    if other is not None or factor is not None or addend is not None:
        _check_dtype("the dense operand", dense, ARITHMETIC)
        _check_operand("the second dense operand", other, dense.shape, dense)
        _check_operand("values", factor, shape, dense)
        _check_operand("values", addend, shape, dense)
    return dense.new_empty(shape)


def plan_selection(
    lengths: Tensor, rows: int, picks: Tensor | None, starts: Tensor | None, longest: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets of `lengths`, then the offsets and lengths of the selection."""
    segments = check_ints("lengths", lengths, lengths)
    selected = segments if picks is None else check_ints("indices", picks, lengths)
    if starts is not None:
        count = check_ints("start", starts, lengths)
        require(count == selected, lambda: f"start has {count} entries; give one for each of the {selected} segments")
    _check_size("slice_length", longest)
    offsets = lengths.new_empty(segments + 1, dtype=torch.int64)
    return offsets, offsets.new_empty(selected + 1), lengths.new_empty(selected)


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
    check_values("values", values)
    _check_size(hint, rows)
    sources, targets = check_offsets("lengths", source, values), check_offsets("lengths", target, values)
    if picks is not None and shifts is not None:
        raise ValueError("picks and shifts were both given; make two calls")
    for name, ints in (("picks", picks), ("shifts", shifts)):
        if ints is not None:
            entries = check_ints(name, ints, values)
            require(entries == (sources if transposed else targets), lambda: "give a pick or a shift for each segment")
    if picks is None:
        require(sources == targets, lambda: f"{sources} segments cannot be copied to {targets} without picks")
    return values.new_empty((rows, *values.shape[1:]))


def plan_mask(lengths: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The words of the mask (see `csrc/jagged/masks.h`), and the number of rows that each segment keeps."""
    _check_dtype("mask", mask, (torch.bool,))
    _check_matrix("mask", mask, 1)
    segments = check_ints("lengths", lengths, mask)
    return lengths.new_empty((2, mask.shape[0] // 32 + 2), dtype=torch.int64), lengths.new_empty(segments)


def compress(values: Tensor, words: Tensor, rows: int, transposed: bool) -> Tensor:
    available = check_values("values", values)
    _check_size("total_L", rows)
    check_device("words", words, values)
    _check_dtype("words", words, (torch.int64,))
    _check_operand("words", words, (2, (rows if transposed else available) // 32 + 2), words)
    return values.new_empty((rows, *values.shape[1:]))


def check_mask(values: Tensor, mask: Tensor) -> None:
    check_values("values", values)
    check_device("mask", mask, values)

    def mismatch() -> str:
        return f"mask has shape {_shape(mask)} but values has {_shape(values)}; give one entry for each row"

    require(mask.dim() == 1, mismatch)
    require(mask.shape[0] == values.shape[0], mismatch)


def _check_pair(left_offsets: Tensor, right_offsets: Tensor, like: Tensor) -> None:
    left, right = check_offsets("a_offsets", left_offsets, like), check_offsets("b_offsets", right_offsets, like)
    require(left == right, lambda: f"a_offsets has {left} segments but b_offsets has {right}; they must be equal")


def concat(left: Tensor, left_offsets: Tensor, right: Tensor, right_offsets: Tensor) -> Tensor:
    check_values("a_values", left)
    check_values("b_values", right)
    _check_operand("b_values", right, (right.shape[0], *left.shape[1:]), left)
    _check_pair(left_offsets, right_offsets, left)
    return left.new_empty((left.shape[0] + right.shape[0], *left.shape[1:]))


def split(values: Tensor, left_offsets: Tensor, right_offsets: Tensor, left_rows: int) -> tuple[Tensor, Tensor]:
    check_values("values", values)
    _check_pair(left_offsets, right_offsets, values)
    _check_size("a_total", left_rows)
    rows, *trailing = values.shape
    require(left_rows <= rows, lambda: f"a_total is {left_rows}, but values has only {rows} rows; it must be a part")
    return values.new_empty((left_rows, *trailing)), values.new_empty((rows - left_rows, *trailing))


def _check_floats(name: str, values: Tensor, offsets: Tensor) -> int:
    """Returns the number of segments."""
    check_values(name, values)
    _check_dtype(name, values, FLOATS)
    return check_offsets("offsets", offsets, values)


def _check_weights(weights: Tensor, segments: int, heads: int, mean: bool, like: Tensor) -> None:
    if mean:
        raise ValueError("mean was asked for with weights; divide the weights instead")
    _check_matrix("v", weights)
    _check_dtype("v", weights, (like.dtype,))
    check_device("v", weights, like)
    require(
        weights.shape[0] == segments * heads,
        lambda: (
            f"v has shape {_shape(weights)}, but offsets has {segments} segments; give v a row for each segment "
            "and head"
        ),
    )


def count_heads(weights: Tensor, offsets: Tensor) -> int:
    """An empty batch has one."""
    _check_matrix("v", weights)
    is_vector = isinstance(offsets, Tensor) and offsets.dim() == 1  # Then the op checks the rest.
    segments = offsets.shape[0] - 1 if is_vector else check_offsets("offsets", offsets, weights)
    return 1 if guard_or_false(segments == 0) else weights.shape[0] // segments


def _head_width(values: Tensor, heads: int) -> int:
    _check_matrix("a_values", values)
    require(heads >= 1, lambda: "v has fewer rows than offsets has segments; give it a row for each segment and head")
    require(
        values.shape[1] % heads == 0,
        lambda: f"a_values has shape {_shape(values)}, but v has {heads} heads; the width must be a multiple of that",
    )
    return values.shape[1] // heads


def segment_sum(values: Tensor, offsets: Tensor, weights: Tensor | None, heads: int, mean: bool) -> Tensor:
    segments = _check_floats("values", values, offsets)
    if weights is None:
        return values.new_empty((segments, *values.shape[1:]))
    _check_weights(weights, segments, heads, mean, values)
    return values.new_empty((weights.shape[0], _head_width(values, heads)))


def spread(sums: Tensor, offsets: Tensor, rows: int, weights: Tensor | None, heads: int, mean: bool) -> Tensor:
    segments = _check_floats("sums", sums, offsets)
    if weights is None:
        _check_operand("sums", sums, (segments, *sums.shape[1:]), sums)
        return sums.new_empty((rows, *sums.shape[1:]))
    _check_weights(weights, segments, heads, mean, sums)
    _check_operand("sums", sums, (weights.shape[0], sums.shape[-1]), sums)
    return sums.new_empty((rows, heads * sums.shape[1]))


def dots(values: Tensor, offsets: Tensor, vectors: Tensor, heads: int, max_length: int) -> Tensor:
    segments = _check_floats("values", values, offsets)
    _check_operand("vectors", vectors, (segments * heads, _head_width(values, heads)), values)
    return values.new_empty((vectors.shape[0], max_length))


def segment_max(values: Tensor, offsets: Tensor) -> Tensor:
    return values.new_empty((_check_floats("values", values, offsets), *values.shape[1:]))


def segment_max_backward(grad: Tensor, values: Tensor, offsets: Tensor, maxima: Tensor) -> Tensor:
    shape = (_check_floats("values", values, offsets), *values.shape[1:])
    _check_operand("grad", grad, shape, values)
    _check_operand("maxima", maxima, shape, values)
    return values.new_empty(values.shape)


def softmax(values: Tensor, offsets: Tensor, max_length: int) -> Tensor:
    _check_floats("values", values, offsets)
    _check_size("max_L", max_length)
    return values.new_empty(values.shape)


def softmax_backward(grad: Tensor, result: Tensor, offsets: Tensor, max_length: int) -> Tensor:
    _check_operand("grad", grad, result.shape, result)
    return softmax(result, offsets, max_length)


def _check_product(x: Tensor, offsets: Tensor, name: str, y: Tensor, dims: int, max_length: int) -> int:
    """Returns the number of segments."""
    _check_matrix("x_values", x)
    _check_matrix(name, y, dims)
    _check_size("max_L", max_length)
    left, right = x.shape[1], y.shape[-1]

    def too_wide() -> str:
        return (
            f"x_values has shape {_shape(x)} and {name} has {_shape(y)}; split the columns so that each width is at "
            f"most {MAX_SIDE} and their product at most {MAX_ROW}"
        )

    for fits in (left <= MAX_SIDE, right <= MAX_SIDE, left * right <= MAX_ROW):
        require(fits, too_wide)
    return _check_floats("x_values", x, offsets)


def dense_bmm(x: Tensor, offsets: Tensor, y: Tensor, max_length: int) -> Tensor:
    segments = _check_product(x, offsets, "y", y, 3, max_length)
    _check_operand("y", y, (segments, x.shape[1], y.shape[2]), x)
    return x.new_empty((x.shape[0], y.shape[2]))


def jagged_bmm(x: Tensor, y: Tensor, offsets: Tensor, max_length: int) -> Tensor:
    segments = _check_product(x, offsets, "y_values", y, 2, max_length)
    _check_operand("y_values", y, (x.shape[0], y.shape[1]), x)
    return x.new_empty((segments, x.shape[1], y.shape[1]))
