"""The lookup for eager calls that nothing observes: the bodies of the ops, without the dispatcher or a `Token`."""

from typing import Any

import torch
from torch import Tensor

from opspack.runtime.eager import unobserved
from opspack.tbe import ops
from opspack.tbe.gradient import RowGradient
from opspack.tbe.layout import Layout
from opspack.tbe.parts import Contents, Part


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = ops.run_lookup(*inputs)
        ops.setup_lookup(ctx, inputs, output)
        ctx.grad_dtype = (inputs[0].grad_dtype if inputs[0].is_leaf else None) or ctx.dtype
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.needs_input_grad[3] or torch.is_grad_enabled() or not unobserved(grad):
            return ops.lookup_backward(ctx, grad)
        indices, offsets, per_sample_weights, _ = ctx.saved_tensors
        part = Part.of([grad, *ops.sort_checked(indices, offsets, per_sample_weights, Layout.of(ctx.spec))])
        return RowGradient(Contents(ctx.spec, [part]), ctx.grad_dtype, grad.device), *(None,) * 6


# `Function.apply` first prepares for functorch transforms, of which there are none here.
_apply = super(torch.autograd.Function, _Lookup).apply  # type: ignore[misc]


def lookup(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    token: Tensor | None,
    spec: str,
    output_dtype: str,
) -> Tensor:
    """As `ops.lookup`."""
    inputs = weight, indices, offsets, per_sample_weights, token, spec, output_dtype
    weights_train = per_sample_weights is not None and per_sample_weights.requires_grad
    if token is None and not (torch.is_grad_enabled() and weights_train):
        return ops.run_lookup(*inputs)
    return _apply(*inputs)
