"""Draws for the jagged ops."""

import math
from functools import partial

import torch

import opspack
from tests.differential.draws import FLOATS, quarters
from tests.differential.harness import differentiated
from tests.jagged import plain
from tests.jagged.cases import OPS, Batch, is_float

_PRODUCTS = ("dense_bmm", "jagged_bmm")
_ROUNDED = ("mean", "max", "softmax")  # The gradient of a maximum is divided among ties.
_HINTED = ("unpad", "index_select", "slice", "masked_select", "split")


class _Exact(Batch):
    def random(self, *shape):
        return quarters(*shape, dtype=self.dtype)


def _dtype(draw):
    return draw.option("jagged dtype", [*FLOATS, *FLOATS, torch.float64])


def _batch(draw, name):
    width, most_segments = draw.width(), 20_000
    if name in _PRODUCTS:  # Triton builds a kernel for each size of tile, and the reference loops over the segments.
        width = draw.option("product width", [8, 3, 24, 37, 136]) if draw.widths_select_kernels else draw.width(150)
        most_segments = min(draw.budget // (width * (width + 8)), draw.budget >> 11)
    most_rows = draw.budget // (width + 2)
    segments = draw.size(min(most_rows, most_segments))
    lengths = draw.split(draw.size(most_rows), segments).tolist()
    longest = max(lengths, default=0)
    max_length = draw.choice([longest, longest + 3, draw.size(longest)])
    if name not in (*_PRODUCTS, "softmax", "slice"):
        max_length = min(max_length, most_rows // max(segments, 1))
    before, after = (draw.size(most_rows // 4) if draw.chance(0.25) else 0 for _ in range(2))
    return _Exact(tuple(lengths), max_length, width, _dtype(draw), draw.offset_dtype, before, after)


def _standard(name, draw):
    batch = _batch(draw, name)
    arguments = list(OPS[name].arguments(batch))
    if name in _HINTED:
        arguments[-1] = draw.hint(arguments[-1])
    if name == "split" and arguments[-1] is not None:  # The rows that a_total adds must not come out of b.
        arguments[0] = torch.cat([arguments[0], batch.random(300, batch.width)])
    if name == "unpad" and draw.malformed and arguments[-1] is None:  # Any last offset would be a size to allocate.
        arguments[-1] = batch.rows
    if name in (*_PRODUCTS, "softmax") and draw.chance(0.3):
        arguments[-1] = None
    integers = [x for x in arguments if torch.is_tensor(x) and not is_float(x) and x.dtype != torch.bool]
    draw.spoil(*integers, edges=[batch.rows + 1, batch.size])
    return differentiated(OPS[name].function, *arguments, rounds_in=batch.dtype if name in _ROUNDED else None)


def _levels(function, draw):
    """Several levels of offsets, trailing shapes and integer values."""
    depth, dtype = draw.option("levels", [2, 3, 5]), draw.option("level dtype", [*FLOATS, torch.int64, torch.uint8])
    trailing = draw.choice([(draw.width(40),), (3, draw.width(16)), (0,), *[()] * (not draw.widths_select_kernels)])
    room = draw.budget // (math.prod(trailing) + 4)
    counts = [draw.size(int(room**0.5))]
    levels, max_lengths = [], []
    for _ in range(depth):
        lengths = draw.split(draw.size(min(room, 8 * counts[-1])), counts[-1])
        levels.append(plain.offsets_of(lengths, draw.choice([0, 0, 2])).to(draw.offset_dtype))
        counts.append(int(levels[-1][-1]) + draw.choice([0, 0, 3]))
        max_lengths.append(draw.size(min(12, room // max(math.prod([counts[0], *max_lengths]), 1))))
    values, dense = (
        (quarters(*shape, *trailing, positive=True) * 4).to(dtype)
        for shape in ([counts[-1]], [counts[0], *max_lengths])
    )
    draw.spoil(*levels, edges=[count + 1 for count in counts])
    if function is opspack.jagged_to_padded_dense:
        return differentiated(function, values, levels, max_lengths, 7)
    return differentiated(function, dense, levels, len(values))


def _1d_to_dense(draw):
    batch = _batch(draw, "pad")
    offsets = batch.offsets()
    draw.spoil(offsets, edges=[batch.rows + 1])
    values = torch.randint(-(2**62), 2**62, (batch.rows,)).to(draw.index_dtype)
    return differentiated(opspack.jagged_1d_to_dense, values, offsets, batch.max_length, -1)


def _padding(function, draw):
    batch = _batch(draw, "pad")
    offsets = batch.offsets()
    draw.spoil(offsets, edges=[batch.rows + 1])
    return differentiated(function, batch.values(), offsets, batch.max_length)


def _through_nested(values, offsets, length):
    return opspack.jagged_2d_to_dense(*opspack.nested_to_jagged(opspack.jagged_to_nested(values, offsets)), length)


def _cumsum(function, draw):
    lines = [draw.size(9)] if draw.chance(0.3) else []
    size = draw.size(draw.budget // max([1, *lines]))
    terms = torch.randint(draw.choice([0, -50]), 100, (*lines, size), dtype=draw.offset_dtype)
    draw.spoil(terms)
    return differentiated(function, terms)


def _offsets_range(draw):
    lengths = draw.split(draw.size(draw.budget), draw.size(draw.budget // 8))
    offsets = plain.offsets_of(lengths, draw.choice([0, 0, 5])).to(draw.offset_dtype)
    size = int(offsets[-1])
    draw.spoil(offsets[:-1], edges=[size + 1])
    return differentiated(opspack.offsets_range, offsets[:-1], size)


_CUMSUMS = [getattr(opspack, f"asynchronous_{form}_cumsum") for form in ("complete", "inclusive", "exclusive")]
CASES = {
    **{f"{op.function.__name__}-{name}": partial(_standard, name) for name, op in OPS.items()},
    **{f"{f.__name__}-levels": partial(_levels, f) for f in (opspack.jagged_to_padded_dense, opspack.dense_to_jagged)},
    **{function.__name__: partial(_cumsum, function) for function in _CUMSUMS},
    "jagged_1d_to_dense": _1d_to_dense,
    "jagged_2d_to_dense": partial(_padding, opspack.jagged_2d_to_dense),
    "jagged_to_nested-nested_to_jagged": partial(_padding, _through_nested),
    "offsets_range": _offsets_range,
}
