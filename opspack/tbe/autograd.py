"""The gradients of the embedding ops."""

from typing import Any

import torch
from torch import Tensor

from opspack.runtime import private
from opspack.tbe import ownership
from opspack.tbe.host import row_cache
from opspack.tbe.layout import FLOAT_NAMES, Layout
from opspack.tbe.ops import lookup, table_grad, weights_grad
from opspack.tbe.token import Token, row_gradient


def note_tables(
    ctx: Any, weight: Tensor, token: Tensor | None, spec: str, partner: Tensor | None, output: Tensor
) -> Tensor | None:
    """Sets up an op that multiplies rows by `partner`, its fourth argument. Returns what to save of the tables."""
    ctx.token, ctx.spec = token, spec
    ctx.dtype = ctx.grad_dtype = weight.dtype
    if token is not None and type(output) is Tensor:
        ctx.grad_dtype = (weight.grad_dtype if weight.is_leaf else None) or ctx.dtype  # Or autograd would cast it.
    # The tables are saved only if backward reads them, so that they may otherwise be updated before it runs.
    reads_tables = partner is not None and partner.requires_grad
    # A saved-tensor hook may copy what is saved, and a copy of cached tables lacks their newest rows.
    ctx.cached = (weight, private.version(weight)) if reads_tables and row_cache.find(weight) else None
    return weight if reads_tables and not ctx.cached else None


def noted_tables(ctx: Any, saved: Tensor | None) -> Tensor | None:
    if not ctx.cached:
        return saved
    weight: Tensor = ctx.cached[0]
    if private.version(weight) != ctx.cached[1]:
        raise RuntimeError("the tables changed between a lookup and its backward(); call step() after backward()")
    return weight


def tables_gradient(
    ctx: Any, of_bags: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None, grad: Tensor
) -> Tensor:
    """That of a lookup whose output has the gradient `of_bags`. `grad` is what the op's backward was given."""
    # Only a dense gradient can be differentiated again.
    nested = torch.is_grad_enabled() and (grad.requires_grad or ctx.needs_input_grad[3])
    token, batch = None if nested else ctx.token, (indices, offsets, weights)
    if type(token) is Tensor and type(grad) is Tensor:
        return row_gradient(of_bags, *batch, ctx.spec, ctx.dtype, ctx.grad_dtype)
    return table_grad(of_bags, *batch, Token(token) if type(token) is Tensor else token, ctx.spec, ctx.dtype)


def _setup_lookup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    weight, indices, offsets, weights, token, spec, _ = inputs
    if token is not None and type(output) is Tensor:
        ownership.watch(ctx, output)
    ctx.save_for_backward(indices, offsets, weights, note_tables(ctx, weight, token, spec, weights, output))


def _lookup_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    indices, offsets, per_sample_weights, weight = ctx.saved_tensors
    weight, of_tables, of_weights = noted_tables(ctx, weight), None, None
    if ctx.needs_input_grad[0]:
        of_tables = tables_gradient(ctx, grad, indices, offsets, per_sample_weights, grad)
    if weight is not None:
        of_weights = weights_grad(grad, weight, indices, offsets, ctx.spec).to(per_sample_weights.dtype)
    return of_tables, None, None, of_weights, None, None, None


# The lookup is linear in the tables and in the per-sample weights, so the three ops are each other's derivatives.


def _setup_table_grad(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, _, ctx.spec, _ = inputs
    ctx.save_for_backward(*tensors)


def _table_grad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    output_grad, indices, offsets, weights = ctx.saved_tensors
    tables, of_output_grad, of_weights = grad.to_dense().contiguous(), None, None
    layout = Layout.of(ctx.spec)
    if layout.reads_padding:
        raise NotImplementedError(
            "the tables' gradient has no derivative through a feature with pooling='none' and a padding_idx; "
            "pad that feature with the id -1 instead"
        )
    if frozen := layout.numel - layout.trained_numel:
        tables = torch.cat([tables[: layout.trained_numel], tables.new_zeros(frozen)])
    if ctx.needs_input_grad[0]:
        of_output_grad = lookup(tables, indices, offsets, weights, None, ctx.spec, FLOAT_NAMES[output_grad.dtype])
    if ctx.needs_input_grad[3]:
        of_weights = weights_grad(output_grad, tables, indices, offsets, ctx.spec).to(weights.dtype)
    return of_output_grad, None, None, of_weights, None, None, None


def _setup_weights_grad(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.spec = inputs
    ctx.save_for_backward(*tensors)


def _weights_grad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    output_grad, weight, indices, offsets = ctx.saved_tensors
    of_output_grad = of_tables = None
    if ctx.needs_input_grad[0]:
        of_output_grad = lookup(weight, indices, offsets, grad, None, ctx.spec, FLOAT_NAMES[output_grad.dtype])
    if ctx.needs_input_grad[1]:
        of_tables = table_grad(output_grad, indices, offsets, grad, None, ctx.spec, weight.dtype)
    return of_output_grad, of_tables, None, None, None


lookup.register_autograd(_lookup_backward, setup_context=_setup_lookup)
table_grad.register_autograd(_table_grad_backward, setup_context=_setup_table_grad)
weights_grad.register_autograd(_weights_grad_backward, setup_context=_setup_weights_grad)
