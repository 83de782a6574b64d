"""The lookup for eager calls that nothing observes: the bodies of the ops, without the dispatcher or a `Token`."""

from typing import Any

import torch
from torch import Tensor

from opspack.runtime.dispatch import address
from opspack.runtime.eager import unobserved
from opspack.tbe import ops, prepared
from opspack.tbe.gradient import RowGradient
from opspack.tbe.layout import Layout
from opspack.tbe.parts import Contents, Part


def _is_captured(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch._C._cuda_isCurrentStreamCapturing()


class _Lookup(torch.autograd.Function):
    """The forward also sorts a small CUDA batch, which takes one short kernel.

    Backward runs on autograd's own thread, where Python is several times slower for its cold caches, and the caller's
    thread goes cold too if it waits long. A captured forward does not sort, since its replay would change `.grad`.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        weight, indices, offsets, per_sample_weights, token, spec, output_dtype = inputs
        sorts = token is not None and not ctx.needs_input_grad[3] and not _is_captured(weight)
        output, ctx.sorted = prepared.lookup(weight, indices, offsets, per_sample_weights, spec, output_dtype, sorts)
        ctx.weights_address = address(per_sample_weights)
        ops.setup_lookup(ctx, inputs, output)
        ctx.grad_dtype = (weight.grad_dtype if weight.is_leaf else None) or ctx.dtype
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        lookups, ctx.sorted = ctx.sorted, None
        if ctx.needs_input_grad[3] or torch.is_grad_enabled() or not unobserved(grad):
            return ops.lookup_backward(ctx, grad)
        indices, offsets, weights, _ = ctx.saved_tensors
        # A hook may have changed the saved weights, and a graph needs memory of its own.
        if lookups is None or address(weights) != ctx.weights_address or _is_captured(grad):
            lookups = ops.sort_checked(indices, offsets, weights, Layout.of(ctx.spec))
        part = Part(grad, lookups, None, grad._version)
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
    weights_train = per_sample_weights is not None and per_sample_weights.requires_grad
    if token is None and not (torch.is_grad_enabled() and weights_train):
        return prepared.lookup(weight, indices, offsets, per_sample_weights, spec, output_dtype, False)[0]
    return _apply(weight, indices, offsets, per_sample_weights, token, spec, output_dtype)
