"""The jagged workloads: their shapes, and each op as opspack, FBGEMM and padded PyTorch compute it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from opspack import jagged

fb = torch.ops.fbgemm


@dataclass(frozen=True)
class Shape:
    batch: int
    max_length: int
    width: int
    dtype: torch.dtype
    lengths: str = "uniform"  # Or "power law"; or "single", where one segment holds every row.

    def for_cpu(self):
        if self.lengths == "single":
            return replace(self, batch=self.batch // 8, max_length=self.max_length // 8)
        return replace(self, batch=self.batch // 8)


SHAPES = {
    "long": Shape(1024, 1024, 128, torch.bfloat16),
    "short": Shape(65536, 32, 64, torch.float16),
    "skewed": Shape(4096, 2048, 128, torch.bfloat16, "power law"),
}
SINGLE = Shape(1024, 2**19, 128, torch.bfloat16, "single")
TINY = Shape(128, 32, 64, torch.float16)


class Batch:
    """Random inputs of a shape, and their sizes in bytes."""

    def __init__(self, shape, device, seed):
        torch.manual_seed(seed)
        self.shape, self.device, self.length = shape, device, shape.max_length
        if shape.lengths == "uniform":
            lengths = torch.randint(self.length + 1, (shape.batch,))
        elif shape.lengths == "single":
            lengths = (torch.arange(shape.batch) == shape.batch // 3) * self.length
        else:  # The median is 37 and the mean about 128.
            lengths = (48 * (torch.rand(shape.batch) ** (-1 / 1.2) - 1)).clamp(max=self.length).long()
        self.lengths, self.rows = lengths.to(device), int(lengths.sum())
        self.offsets = torch.nn.functional.pad(self.lengths.cumsum(0), (1, 0))
        self.row = shape.width * shape.dtype.itemsize
        self.v, self.pooled = self.rows * self.row, shape.batch * self.row
        self.d, self.s = self.pooled * self.length, self.pooled * shape.width

    def random(self, *sizes):
        return torch.randn(sizes, dtype=self.shape.dtype, device=self.device)

    def values(self):
        return self.random(self.rows, self.shape.width)

    def dense(self):
        return self.random(self.shape.batch, self.length, self.shape.width)

    def ids(self):
        return torch.randint(2**40, (self.rows,), device=self.device)

    def mask(self):
        mask = torch.rand(self.rows, device=self.device) < 0.5
        return mask, True, int(mask.sum())

    def repeats(self):
        order = torch.randperm(self.shape.batch, device=self.device) // 16 * 16
        return self.lengths, order, int(self.lengths[order].sum())

    def middle(self):
        """The arguments that slice each segment from a quarter of the way in."""
        start, size = self.lengths // 4, self.length // 2
        return self.lengths, start, size, int((self.lengths - start).clamp(max=size).sum())


class Pad(torch.autograd.Function):
    """ATen's padding, for which Inductor generates code, with the other direction as its gradient."""

    @staticmethod
    def forward(ctx, values, offsets, length, fill=0.0):
        ctx.save_for_backward(offsets)
        ctx.rows = len(values)
        return torch.ops.aten._jagged_to_padded_dense_forward(values, [offsets], [length], fill)

    @staticmethod
    def backward(ctx, grad):
        values = torch.ops.aten._padded_dense_to_jagged_forward(grad.contiguous(), [*ctx.saved_tensors], ctx.rows)
        return values, None, None, None


class Unpad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, dense, offsets, rows):
        ctx.save_for_backward(offsets)
        ctx.length = dense.shape[1]
        return torch.ops.aten._padded_dense_to_jagged_forward(dense.contiguous(), [offsets], rows)

    @staticmethod
    def backward(ctx, grad):
        return torch.ops.aten._jagged_to_padded_dense_forward(grad, [*ctx.saved_tensors], [ctx.length]), None, None


def pad(values, offsets, length, fill=0.0):
    return Pad.apply(values, offsets, length, fill)


unpad = Unpad.apply


def _padded_index_select(values, lengths, order, rows, length):
    def offsets(terms):
        return torch.nn.functional.pad(terms.cumsum(0), (1, 0))

    return unpad(pad(values, offsets(lengths), length)[order], offsets(lengths[order]), rows)


def _padded_max(values, offsets, length):
    return torch.where(offsets.diff()[:, None] > 0, pad(values, offsets, length, -torch.inf).amax(1), 0)


class Case(NamedTuple):
    arguments: Callable  # Of a batch.
    floors: Callable  # The bytes that the forward and the backward must move, given a batch and its arguments.
    opspack: Callable
    fbgemm: Callable | None = None
    inductor: Callable | None = None


def _elementwise(b):
    return b.values(), b.offsets, b.dense()


def _limited(b):
    return b.values(), b.offsets, b.length


def _reduction(how):
    return lambda values, offsets, length: jagged.jagged_reduce(values, offsets, how)


def _gram(bmm, x, offsets, length):
    return bmm(x, x, offsets, length)


def _padded_bmm(x, y, offsets, length):
    return pad(x, offsets, length).mT @ pad(y, offsets, length)


CASES = {
    "pad": Case(
        _limited,
        lambda b, _: (b.v + b.d, 2 * b.v),
        jagged.jagged_to_padded_dense,
        lambda x, o, n: fb.jagged_to_padded_dense(x, [o], [n]),
        pad,
    ),
    "unpad": Case(
        lambda b: (b.dense(), b.offsets, b.rows),
        lambda b, _: (2 * b.v, b.v + b.d),
        jagged.dense_to_jagged,
        lambda y, o, rows: fb.dense_to_jagged(y, [o], rows),
        lambda y, o, rows: unpad(y, o, rows),
    ),
    "add": Case(
        _elementwise,
        lambda b, _: (b.v + 2 * b.d, 2 * b.v),
        jagged.jagged_dense_elementwise_add,
        lambda x, o, y: fb.jagged_dense_elementwise_add(x, [o], y),
        lambda x, o, y: pad(x, o, y.shape[1]) + y,
    ),
    "add_jagged": Case(
        _elementwise,
        lambda b, _: (3 * b.v, b.v + b.d),
        jagged.jagged_dense_elementwise_add_jagged_output,
        lambda x, o, y: fb.jagged_dense_elementwise_add_jagged_output(x, [o], y),
        lambda x, o, y: x + unpad(y, o, len(x)),
    ),
    "add_two": Case(
        lambda b: (*_elementwise(b), b.dense()),
        lambda b, _: (4 * b.v, b.v + b.d),
        jagged.jagged_dense_dense_elementwise_add_jagged_output,
        lambda x, o, y, z: fb.jagged_dense_dense_elementwise_add_jagged_output(x, [o], y, z),
        lambda x, o, y, z: x + unpad(y + z, o, len(x)),
    ),
    "mul": Case(
        _elementwise,
        lambda b, _: (3 * b.v, 4 * b.v + b.d),
        jagged.jagged_dense_elementwise_mul,
        lambda x, o, y: fb.jagged_dense_elementwise_mul(x, [o], y),
        lambda x, o, y: x * unpad(y, o, len(x)),
    ),
    "index_select": Case(
        lambda b: (b.values(), b.lengths, torch.randperm(b.shape.batch, device=b.device), b.rows, b.length),
        lambda b, _: (2 * b.v, 2 * b.v),
        lambda *arguments: jagged.jagged_index_select(*arguments[:4]),
        lambda *arguments: fb.jagged_index_select(*arguments[:4]),
        _padded_index_select,
    ),
    "select_repeats": Case(  # A sixteenth of the segments, sixteen times each.
        lambda b: (b.values(), *b.repeats()),
        lambda b, arguments: (arguments[-1] * b.row * 17 // 16, arguments[-1] * b.row + b.v),
        jagged.jagged_index_select,
        lambda *arguments: fb.jagged_index_select(*arguments),
    ),
    "slice": Case(
        lambda b: (b.values(), *b.middle()),
        lambda b, arguments: (2 * arguments[-1] * b.row, arguments[-1] * b.row + b.v),
        jagged.jagged_slice,
    ),
    "masked_select": Case(
        lambda b: (b.values(), b.lengths, *b.mask()),
        lambda b, arguments: (2 * arguments[-1] * b.row + b.rows, arguments[-1] * b.row + b.v + b.rows),
        jagged.masked_select_jagged_1d,
    ),
    "concat": Case(
        lambda b: (b.values(), b.offsets, b.values(), b.offsets), lambda b, _: (4 * b.v, 4 * b.v), jagged.jagged_concat
    ),
    "split": Case(
        lambda b: (b.random(2 * b.rows, b.shape.width), b.offsets, b.offsets, b.rows),
        lambda b, _: (4 * b.v, 4 * b.v),
        jagged.jagged_split,
    ),
    "vector_product": Case(
        lambda b: (b.random(b.shape.batch, b.length), b.values(), b.offsets),
        lambda b, _: (b.v + b.v // b.shape.width + b.pooled, 2 * b.v + (b.v + b.d) // b.shape.width + b.pooled),
        jagged.batched_dense_vec_jagged_2d_mul,
        lambda v, x, o: fb.batched_dense_vec_jagged_2d_mul(v, x, o),
        lambda v, x, o: (v[..., None] * pad(x, o, v.shape[1])).sum(1),
    ),
    "sum": Case(
        _limited, lambda b, _: (b.v + b.pooled,) * 2, _reduction("sum"), None, lambda x, o, n: pad(x, o, n).sum(1)
    ),
    "max": Case(_limited, lambda b, _: (b.v + b.pooled, 2 * b.v + 2 * b.pooled), _reduction("max"), None, _padded_max),
    "softmax": Case(
        _limited,
        lambda b, _: (2 * b.v, 3 * b.v),
        jagged.jagged_softmax,
        lambda x, o, n: fb.jagged_softmax(x, o, n),
        lambda x, o, n: unpad(pad(x, o, n, -torch.inf).softmax(1), o, len(x)),
    ),
    "dense_bmm": Case(
        lambda b: (b.values(), b.offsets, b.random(b.shape.batch, b.shape.width, b.shape.width), b.length),
        lambda b, _: (2 * b.v + b.s, 3 * b.v + 2 * b.s),
        jagged.jagged_dense_bmm,
        lambda x, o, y, n: fb.jagged_dense_bmm(x, o, y, n),
        lambda x, o, y, n: unpad(pad(x, o, n) @ y, o, len(x)),
    ),
    "jagged_bmm": Case(
        lambda b: (b.values(), *_limited(b)),
        lambda b, _: (2 * b.v + b.s, 4 * b.v + b.s),
        jagged.jagged_jagged_bmm,
        lambda x, y, o, n: fb.jagged_jagged_bmm(x, y, o, n),
        _padded_bmm,
    ),
    "gram": Case(  # `jagged_jagged_bmm` of one tensor with itself.
        _limited,
        lambda b, _: (b.v + b.s, None),
        functools.partial(_gram, jagged.jagged_jagged_bmm),
        lambda *arguments: _gram(fb.jagged_jagged_bmm, *arguments),
        lambda x, o, n: (padded := pad(x, o, n)).mT @ padded,
    ),
}

# On lengths and on 1-D ids. FBGEMM has the last two only on the CPU.
ID_CASES = {
    "cumsum": Case(
        lambda b: (b.lengths,),
        lambda b, _: (16 * b.shape.batch, None),
        jagged.asynchronous_complete_cumsum,
        lambda lengths: fb.asynchronous_complete_cumsum(lengths),
    ),
    "offsets_range": Case(
        lambda b: (b.offsets[:-1], b.rows),
        lambda b, _: (8 * b.rows, None),
        jagged.offsets_range,
        lambda starts, rows: fb.offsets_range(starts, rows),
    ),
    "pad_ids": Case(
        lambda b: (b.ids(), b.offsets, b.length, -1),
        lambda b, _: (8 * (b.rows + b.shape.batch * b.length), None),
        jagged.jagged_1d_to_dense,
        lambda *arguments: fb.jagged_1d_to_dense(*arguments),
    ),
    "slice_ids": Case(
        lambda b: (b.ids(), *b.middle()),
        lambda b, arguments: (16 * arguments[-1], None),
        jagged.jagged_slice,
        lambda *arguments: fb.jagged_slice(*arguments[:4]),
    ),
    "masked_select_ids": Case(
        lambda b: (b.ids(), b.lengths, *b.mask()),
        lambda b, arguments: (16 * arguments[-1] + b.rows, None),
        jagged.masked_select_jagged_1d,
        lambda *arguments: fb.masked_select_jagged_1d(*arguments[:3]),
    ),
}

# An op between pointwise neighbours, or with none.
CHAINS = {
    "pad": CASES["pad"],
    "unpad": CASES["unpad"],
    "relu(pad(2x)+y)": Case(
        _elementwise,
        lambda b, _: (b.v + 2 * b.d, None),
        lambda x, o, y: (jagged.jagged_to_padded_dense(2 * x, o, y.shape[1]) + y).relu(),
    ),
    "relu(unpad(y))": Case(
        CASES["unpad"].arguments, lambda b, _: (2 * b.v, None), lambda *args: jagged.dense_to_jagged(*args).relu()
    ),
    "relu(mul(2x,y))": Case(
        _elementwise,
        lambda b, _: (3 * b.v, None),
        lambda x, o, y: jagged.jagged_dense_elementwise_mul(2 * x, o, y).relu(),
    ),
}
