"""The lookup for eager calls that nothing observes: the bodies of the ops, without the dispatcher or a `Token`."""

from typing import Any

import torch
from torch import Tensor

from opspack.runtime import graphs
from opspack.runtime.dispatch import address
from opspack.runtime.eager import outside_dynamo, unobserved
from opspack.tbe import ops, ownership, prepared
from opspack.tbe.contents import Contents
from opspack.tbe.gradient import RowGradient
from opspack.tbe.layout import Layout
from opspack.tbe.parts import Part, Sum


class _Lookup(torch.autograd.Function):
    """The forward also sorts a small CUDA batch, which takes one short kernel.

    Backward runs on autograd's own thread, where Python is several times slower for its cold caches, and the caller's
    thread goes cold too if it waits long. A captured forward does not sort, since its replay would change `.grad`.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        weight, indices, offsets, per_sample_weights, token, spec, output_dtype = inputs
        sorts = token is not None and not ctx.needs_input_grad[3] and not graphs.capture_id(weight.device)
        output, ctx.sorted = prepared.lookup(weight, indices, offsets, per_sample_weights, spec, output_dtype, sorts)
        ctx.weights_address = address(per_sample_weights)
        ops.setup_lookup(ctx, inputs, output)
        ctx.grad_dtype = (weight.grad_dtype if weight.is_leaf else None) or ctx.dtype
        return output

    @staticmethod
    @outside_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        lookups, ctx.sorted = ctx.sorted, None
        if ctx.needs_input_grad[3] or torch.is_grad_enabled() or not unobserved(grad):
            return ops.lookup_backward(ctx, grad)
        indices, offsets, weights, _ = ctx.saved_tensors
        # A hook may have changed the saved weights, and a graph needs memory of its own.
        if lookups is None or address(weights) != ctx.weights_address or graphs.capture_id(grad.device):
            lookups = ops.sort_checked(indices, offsets, weights, Layout.of(ctx.spec))
        total = Sum(ctx.spec, grad.device, [Part(ownership.owned(grad), lookups)])
        return RowGradient(Contents(total, ctx.dtype == torch.float16), ctx.grad_dtype), *(None,) * 6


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
    weights_train = per_sample_weights is not None and per_sample_weights.requires_grad
    if token is None and not (torch.is_grad_enabled() and weights_train):
        return prepared.lookup(weight, indices, offsets, per_sample_weights, spec, output_dtype, False)[0]
    return _apply(weight, indices, offsets, per_sample_weights, token, spec, output_dtype)
