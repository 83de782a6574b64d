"""Reductions and softmax over the rows of each segment."""

from typing import Any

import torch
from torch import Tensor

from opspack.jagged.arguments import autocast, length_limit, packed
from opspack.jagged.kernels.offsets import ENDLESS, Offsets
from opspack.jagged.kernels.segments import Task, run
from opspack.meta import jagged as meta
from opspack.runtime.operators import operator
from opspack.runtime.tracing import traceable

# The first three ops are the sides of one trilinear form, so each one's gradients are the other two.


@operator("jagged_sum", meta.segment_sum)
def _sum(values: Tensor, offsets: Tensor, weights: Tensor | None, heads: int, mean: bool) -> Tensor:
    out = meta.segment_sum(values, offsets, weights, heads, mean)
    bounds, length = Offsets.of(offsets, values.shape[0]), ENDLESS if weights is None else weights.shape[1]
    heads = 1 if weights is None else heads
    run(
        out.device,
        out,
        Task("Sum", bounds, length, values.contiguous(), None, packed(weights), None, None, heads, mean),
    )
    return out


@operator("jagged_spread", meta.spread)
def _spread(sums: Tensor, offsets: Tensor, rows: int, weights: Tensor | None, heads: int, mean: bool) -> Tensor:
    out = meta.spread(sums, offsets, rows, weights, heads, mean)
    bounds, length = Offsets.of(offsets, rows), ENDLESS if weights is None else weights.shape[1]
    heads = 1 if weights is None else heads
    task = Task("Spread", bounds, length, None, None, packed(weights), sums.contiguous(), None, heads, mean)
    run(out.device, out, task)
    return out


@operator("jagged_dots", meta.dots)
def _dots(values: Tensor, offsets: Tensor, vectors: Tensor, heads: int, max_length: int) -> Tensor:
    out = meta.dots(values, offsets, vectors, heads, max_length)
    bounds = Offsets.of(offsets, values.shape[0])
    task = Task("Dots", bounds, max_length, values.contiguous(), segment_grads=vectors.contiguous(), heads=heads)
    run(out.device, out, task)
    return out


@operator("jagged_max", meta.segment_max)
def _max(values: Tensor, offsets: Tensor) -> Tensor:
    out = meta.segment_max(values, offsets)
    run(out.device, out, Task("Max", Offsets.of(offsets, values.shape[0]), values=values.contiguous()))
    return out


@operator("jagged_max_backward", meta.segment_max_backward)
def _max_backward(grad: Tensor, values: Tensor, offsets: Tensor, maxima: Tensor) -> Tensor:
    out = meta.segment_max_backward(grad, values, offsets, maxima)
    bounds = Offsets.of(offsets, values.shape[0])
    task = Task("MaxGrad", bounds, ENDLESS, values.contiguous(), None, None, grad.contiguous(), maxima.contiguous())
    run(out.device, out, task)
    return out


@operator("jagged_softmax", meta.softmax)
def _softmax(values: Tensor, offsets: Tensor, max_length: int) -> Tensor:
    out = meta.softmax(values, offsets, max_length)
    run(out.device, out, Task("Softmax", Offsets.of(offsets, values.shape[0]), max_length, values.contiguous()))
    return out


@operator("jagged_softmax_backward", meta.softmax_backward)
def _softmax_backward(grad: Tensor, result: Tensor, offsets: Tensor, max_length: int) -> Tensor:
    out = meta.softmax_backward(grad, result, offsets, max_length)
    bounds = Offsets.of(offsets, result.shape[0])
    run(out.device, out, Task("SoftmaxGrad", bounds, max_length, result.contiguous(), grad.contiguous()))
    return out


def _weights_grad(ctx: Any, values: Tensor, offsets: Tensor, vectors: Tensor, weights: Tensor) -> Tensor:
    return _dots(values, offsets, vectors, ctx.heads, weights.shape[1])


def _save_sum(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, offsets, weights, ctx.heads, ctx.mean = inputs
    ctx.rows = values.shape[0]
    ctx.save_for_backward(None if weights is None else values, offsets, weights)


def _sum_grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (values, offsets, weights), needs = ctx.saved_tensors, ctx.needs_input_grad
    grad_values = _spread(grad, offsets, ctx.rows, weights, ctx.heads, ctx.mean) if needs[0] else None
    return grad_values, None, _weights_grad(ctx, values, offsets, grad, weights) if needs[2] else None, None, None


def _save_spread(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    sums, offsets, _, weights, ctx.heads, ctx.mean = inputs
    ctx.save_for_backward(sums, offsets, weights)


def _spread_grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (sums, offsets, weights), needs = ctx.saved_tensors, ctx.needs_input_grad
    grad_sums = _sum(grad, offsets, weights, ctx.heads, ctx.mean) if needs[0] else None
    return grad_sums, None, None, _weights_grad(ctx, grad, offsets, sums, weights) if needs[3] else None, None, None


def _save_dots(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.heads = inputs[3]
    ctx.save_for_backward(*inputs[:3])


def _dots_grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (values, offsets, vectors), needs = ctx.saved_tensors, ctx.needs_input_grad
    grad_values = _spread(vectors, offsets, values.shape[0], grad, ctx.heads, False) if needs[0] else None
    return grad_values, None, _sum(values, offsets, grad, ctx.heads, False) if needs[2] else None, None, None


def _save_max(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs, output)


def _max_grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    values, offsets, maxima = ctx.saved_tensors
    return _max_backward(grad, values, offsets, maxima), None


def _save_softmax(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, offsets, ctx.max_length = inputs
    ctx.save_for_backward(output, offsets)


def _softmax_grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    result, offsets = ctx.saved_tensors
    return _softmax_backward(grad, result, offsets, ctx.max_length), None, None


def _save_max_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _max_backward_grads(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
    values, offsets, maxima = ctx.saved_tensors
    shares = _max_backward(torch.ones_like(maxima), values.detach(), offsets, maxima.detach())
    return _sum(outer * shares, offsets, None, 1, False), None, None, None


def _save_softmax_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.max_length = inputs
    ctx.save_for_backward(*tensors)


def _softmax_backward_grads(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
    grad, result, offsets = ctx.saved_tensors

    def expectation(x: Tensor) -> Tensor:
        return _spread(_sum(x * result, offsets, None, 1, False), offsets, x.shape[0], None, 1, False)

    grad_result = torch.where(result == 0, 0, outer * (grad - expectation(grad)) - grad * expectation(outer))
    return _softmax_backward(outer, result, offsets, ctx.max_length), grad_result, None, None


_sum.register_autograd(_sum_grads, setup_context=_save_sum)
_spread.register_autograd(_spread_grads, setup_context=_save_spread)
_dots.register_autograd(_dots_grads, setup_context=_save_dots)
_max.register_autograd(_max_grads, setup_context=_save_max)
_softmax.register_autograd(_softmax_grads, setup_context=_save_softmax)
_max_backward.register_autograd(_max_backward_grads, setup_context=_save_max_backward)
_softmax_backward.register_autograd(_softmax_backward_grads, setup_context=_save_softmax_backward)


@traceable
def jagged_reduce(values: Tensor, offsets: Tensor, reduce: str = "sum") -> Tensor:
    """The "sum", "mean" or "max" of each segment's rows: `[total, *trailing]` to `[B, *trailing]`.

    An empty segment gives 0. Rows that tie for a maximum share its gradient, as in `torch.amax`.
    """
    if reduce == "max":
        return _max(values, offsets)
    if reduce not in ("sum", "mean"):
        raise ValueError(f'reduce is {reduce!r}; use "sum", "mean" or "max"')
    return _sum(values, offsets, None, 1, reduce == "mean")


@traceable
def jagged_softmax(values: Tensor, x_offsets: Tensor, max_L: int | None = None) -> Tensor:
    """The softmax of each column over the first `max_L` rows of each segment. Other rows are 0."""
    return _softmax(values, x_offsets, length_limit(max_L))


@traceable
def batched_dense_vec_jagged_2d_mul(v: Tensor, a_values: Tensor, a_offsets: Tensor) -> Tensor:
    """For each segment and head, the sum of the first L rows weighted by `v`.

    `v` is `[B * H, L]`, `a_values` is `[total, H * D]`, and the result is `[B * H, D]`.
    """
    v, a_values = autocast(v, a_values)
    return _sum(a_values, a_offsets, v, meta.count_heads(v, a_offsets), False)
