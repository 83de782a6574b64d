"""A call of each op on any batch, and the comparison of its results and gradients with the plain loop's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch

from opspack import jagged
from tests.jagged import plain

# A few roundings in each dtype, relative to the largest expected value.
TOLERANCES = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@dataclass
class Batch:
    lengths: tuple[int, ...] = (3, 0, 7, 1, 0, 5)
    max_length: int = 5
    width: int = 8
    dtype: torch.dtype = torch.float32
    index_dtype: torch.dtype = torch.int64
    before: int = 0  # Rows ahead of the first segment, for the ops that take one tensor of offsets.
    after: int = 0

    @property
    def size(self):
        return len(self.lengths)

    @property
    def rows(self):
        return self.before + sum(self.lengths) + self.after

    def random(self, *shape):
        return torch.randn(shape).to(self.dtype)

    def ints(self, entries):
        return torch.as_tensor(entries, dtype=self.index_dtype)

    def values(self, extra=0):
        return self.random(self.rows, self.width + extra)

    def offsets(self):
        return self.ints(plain.offsets_of(self.lengths, self.before))

    def dense(self):
        return self.random(self.size, self.max_length, self.width)

    def packed(self):
        return self.random(sum(self.lengths) + self.after, self.width), self.ints(self.lengths)

    def pair(self):
        """Two sides, with offsets of different dtypes."""
        other = [length // 2 + 1 for length in reversed(self.lengths)]
        a, b = self.random(sum(self.lengths), self.width), self.random(sum(other), self.width)
        return a, self.ints(plain.offsets_of(self.lengths)), b, plain.offsets_of(other)


def _index_select(batch):
    indices = torch.randint(max(batch.size, 1), (batch.size * 3 // 2,), dtype=torch.int32)
    return *batch.packed(), indices, sum(batch.lengths[index] for index in indices.tolist())


def _slice(batch):
    start = [int(torch.randint(length + 1, ())) for length in batch.lengths]
    total = sum(min(length - first, batch.max_length) for length, first in zip(batch.lengths, start, strict=True))
    return *batch.packed(), batch.ints(start), batch.max_length, total


def _masked_select(batch):
    mask = torch.rand(sum(batch.lengths)) < 0.6
    return batch.random(len(mask), batch.width), batch.ints(batch.lengths), mask, True, int(mask.sum())


def _split(batch):
    a, a_offsets, b, b_offsets = batch.pair()
    return torch.cat([a, b]), a_offsets, b_offsets, len(a)


def _vector_product(batch):
    heads = 3 if batch.size else 1
    v = batch.random(batch.size * heads, batch.max_length)
    return v, batch.random(batch.rows, heads * batch.width), batch.offsets()


def _elementwise(batch):
    return batch.values(), batch.offsets(), batch.dense()


class Op(NamedTuple):
    function: Callable
    plain: Callable
    arguments: Callable[[Batch], tuple]
    copies: bool = False  # So its results are exact.


def _reduce(how):
    return Op(jagged.jagged_reduce, plain.reduce, lambda b: (b.values(), b.offsets(), how), how == "max")


OPS = {
    "pad": Op(
        jagged.jagged_to_padded_dense,
        lambda values, offsets, length, padding: plain.pad(values, [offsets], [length], padding),
        lambda b: (b.values(), b.offsets(), b.max_length, -2.5),
        True,
    ),
    "unpad": Op(
        jagged.dense_to_jagged,
        lambda dense, offsets, total: plain.unpad(dense, [offsets], total),
        lambda b: (b.dense(), b.offsets(), b.rows),
        True,
    ),
    "add": Op(jagged.jagged_dense_elementwise_add, plain.add, _elementwise),
    "add_jagged": Op(jagged.jagged_dense_elementwise_add_jagged_output, plain.add_jagged, _elementwise),
    "add_two": Op(
        jagged.jagged_dense_dense_elementwise_add_jagged_output,
        plain.add_jagged,
        lambda b: (*_elementwise(b), b.dense()),
    ),
    "mul": Op(jagged.jagged_dense_elementwise_mul, plain.mul, _elementwise),
    **{how: _reduce(how) for how in ("sum", "mean", "max")},
    "softmax": Op(jagged.jagged_softmax, plain.softmax, lambda b: (b.values(), b.offsets(), b.max_length)),
    "vector_product": Op(jagged.batched_dense_vec_jagged_2d_mul, plain.vector_product, _vector_product),
    "dense_bmm": Op(
        jagged.jagged_dense_bmm,
        plain.dense_bmm,
        lambda b: (b.values(), b.offsets(), b.random(b.size, b.width, min(b.width, 160) + 8), b.max_length),
    ),
    "jagged_bmm": Op(
        jagged.jagged_jagged_bmm,
        plain.jagged_bmm,
        lambda b: (b.values(), b.random(b.rows, min(b.width, 160) + 8), b.offsets(), b.max_length),
    ),
    "index_select": Op(jagged.jagged_index_select, plain.index_select, _index_select, True),
    "slice": Op(jagged.jagged_slice, plain.slice_each, _slice, True),
    "masked_select": Op(jagged.masked_select_jagged_1d, plain.masked_select, _masked_select, True),
    "concat": Op(jagged.jagged_concat, plain.concat, Batch.pair, True),
    "split": Op(jagged.jagged_split, plain.split, _split, True),
}
each_op = pytest.mark.parametrize("name", OPS)


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def moved(arguments, device):
    """Fresh leaves on `device`."""
    return [x.detach().to(device).requires_grad_(is_float(x)) if torch.is_tensor(x) else x for x in arguments]


def tensors(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def assert_matches(found, expected, dtype, exact=False):
    """`expected` is on the CPU, in float64 if it is floating."""
    assert found.dtype == (dtype if is_float(expected) else expected.dtype)
    scale = float(expected.detach().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    tolerance = 0 if exact or not is_float(expected) else TOLERANCES[dtype] * max(scale, 1)
    torch.testing.assert_close(found.cpu().to(expected.dtype), expected, rtol=0, atol=tolerance, equal_nan=True)


def compare(function, oracle, arguments, exact=False):
    """Checks the results of `function`, and their gradients, against those of `oracle` in float64."""
    dtype = next(filter(is_float, arguments)).dtype
    precise = moved([x.double() if is_float(x) else x for x in arguments], "cpu")
    found, expected = tensors(function(*arguments)), tensors(oracle(*precise))
    for result, wanted in zip(found, expected, strict=True):
        assert_matches(result, wanted, dtype, exact)

    found, expected = [*filter(is_float, found)], [*filter(is_float, expected)]
    grads = [torch.randn_like(result) for result in found]
    inputs, precise = [*filter(is_float, arguments)], [*filter(is_float, precise)]
    loss = sum((result * grad.cpu()).sum() for result, grad in zip(expected, grads, strict=True))
    wanted = torch.autograd.grad(loss + sum(0 * x.nan_to_num(0, 0, 0).sum() for x in precise), precise)
    for grad, wanted_grad in zip(torch.autograd.grad(found, inputs, grads), wanted, strict=True):
        assert_matches(grad, wanted_grad, dtype)


def check(name, batch, device):
    op = OPS[name]
    compare(op.function, op.plain, moved(op.arguments(batch), device), op.copies)
