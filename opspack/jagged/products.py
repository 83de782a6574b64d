"""A matrix product for each segment. Each op's gradients are made of the two."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from opspack.jagged.arguments import autocast, length_limit
from opspack.jagged.kernels import matmul
from opspack.jagged.kernels.offsets import Offsets
from opspack.meta import jagged as meta
from opspack.runtime.operators import Operator, operator
from opspack.runtime.tracing import traceable

R = TypeVar("R")


def _multiply_dense(x: Tensor, offsets: Tensor, y: Tensor, max_length: int) -> Tensor:
    out = meta.dense_bmm(x, offsets, y, max_length)
    if not (y.is_contiguous() or y.mT.is_contiguous()):
        y = y.contiguous()
    matmul.multiply_dense(out.device, out, x.contiguous(), Offsets.of(offsets, x.shape[0]), y, max_length)
    return out


def _multiply_jagged(x: Tensor, y: Tensor, offsets: Tensor, max_length: int) -> Tensor:
    out = meta.jagged_bmm(x, y, offsets, max_length)
    matmul.multiply_jagged(out.device, out, x.contiguous(), y.contiguous(), Offsets.of(offsets, x.shape[0]), max_length)
    return out


def product_op(name: str, body: Callable[..., R], fake: Callable[..., R]) -> Operator[..., R]:
    """On CUDA, fp64 waits for the GPU. A tag holds for every dtype, so compiled graphs get another op that has it."""
    op, waiting = operator(name, fake)(body), operator(f"{name}_waiting", fake, waits=True)(body)

    def replace_if_waiting(x: Tensor, *rest: Any) -> Any:
        return waiting.definition(x, *rest) if x.is_cuda and x.dtype == torch.float64 else None

    op.fuse_with(replace_if_waiting)
    return op


_dense_bmm = product_op("jagged_dense_bmm", _multiply_dense, meta.dense_bmm)
_jagged_bmm = product_op("jagged_jagged_bmm", _multiply_jagged, meta.jagged_bmm)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.max_length = inputs
    ctx.save_for_backward(*tensors)


def _dense_grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, offsets, y), needs = ctx.saved_tensors, ctx.needs_input_grad
    grad_x = _dense_bmm(grad, offsets, y.mT, ctx.max_length) if needs[0] else None
    return grad_x, None, _jagged_bmm(x, grad, offsets, ctx.max_length) if needs[2] else None, None


def _jagged_grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, y, offsets), needs = ctx.saved_tensors, ctx.needs_input_grad
    grad_x = _dense_bmm(y, offsets, grad.mT, ctx.max_length) if needs[0] else None
    return grad_x, _dense_bmm(x, offsets, grad, ctx.max_length) if needs[1] else None, None, None


_dense_bmm.register_autograd(_dense_grads, setup_context=_save)
_jagged_bmm.register_autograd(_jagged_grads, setup_context=_save)


@traceable
def jagged_dense_bmm(x_values: Tensor, x_offsets: Tensor, y: Tensor, max_L: int | None = None) -> Tensor:
    """Each segment of x, `[total, K]`, times its matrix in `y`, `[B, K, N]`. Rows past a segment's `max_L` are 0."""
    x_values, y = autocast(x_values, y)
    return _dense_bmm(x_values, x_offsets, y, length_limit(max_L))


@traceable
def jagged_jagged_bmm(x_values: Tensor, y_values: Tensor, x_offsets: Tensor, max_L: int | None = None) -> Tensor:
    """`x.T @ y` over the first `max_L` rows of each segment: `[total, M]` and `[total, N]` to `[B, M, N]`."""
    x_values, y_values = autocast(x_values, y_values)
    return _jagged_bmm(x_values, y_values, x_offsets, length_limit(max_L))
