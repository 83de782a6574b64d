"""The lookup for eager calls that nothing observes: the bodies of the ops, without the dispatcher or a `Token`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opspack.meta import tbe as meta
from opspack.runtime.dispatch import NATIVE, address, type_of
from opspack.runtime.eager import unobserved
from opspack.runtime.sources import CompilerMissingError
from opspack.tbe import cuda, ops
from opspack.tbe.gradient import RowGradient
from opspack.tbe.layout import Layout
from opspack.tbe.parts import Contents, Part
from opspack.tbe.records import Lookups, Sorted


def _place(indices: Tensor, offsets: Tensor, weights: Tensor | None) -> tuple[int, ...]:
    """What must not change before a ready launch: hooks may move saved tensors, and a graph needs memory of its own."""
    capturing = indices.is_cuda and torch.cuda.is_current_stream_capturing()
    return indices.data_ptr(), offsets.data_ptr(), address(weights), capturing


class _ReadySort(NamedTuple):
    """The sort of a small CUDA batch, made ready by the forward.

    Backward runs on autograd's own thread, where Python is several times slower for its cold caches, and the caller's
    thread goes cold too if it waits long. So backward is left only the launch.
    """

    place: tuple[int, ...]
    launch: Callable[[], None]
    result: tuple[Tensor, Tensor, Tensor]

    @classmethod
    def of(cls, layout: Layout, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> "_ReadySort | None":
        if NATIVE.get(type_of(indices.device)) != "cuda" or not cuda.is_small(layout, indices):
            return None
        result = meta.empty_sorted_for(layout, indices, weights)
        try:
            launch = cuda.prepare_small_sort(layout, Lookups.of(indices, offsets, weights), Sorted(*result))
        except CompilerMissingError:  # Backward's own sort falls back to the reference.
            return None
        return cls(_place(indices, offsets, weights), launch, result)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        weight, indices, offsets, per_sample_weights, token, spec, _ = inputs
        output = ops.run_lookup(*inputs)
        plain = token is not None and not ctx.needs_input_grad[3]
        ctx.ready = _ReadySort.of(Layout.of(spec), indices, offsets, per_sample_weights) if plain else None
        ops.setup_lookup(ctx, inputs, output)
        ctx.grad_dtype = (weight.grad_dtype if weight.is_leaf else None) or ctx.dtype
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ready, ctx.ready = ctx.ready, None
        if ctx.needs_input_grad[3] or torch.is_grad_enabled() or not unobserved(grad):
            return ops.lookup_backward(ctx, grad)
        indices, offsets, weights, _ = ctx.saved_tensors
        if ready and ready.place == _place(indices, offsets, weights):
            ready.launch()
            lookups = ready.result
        else:
            lookups = ops.sort_checked(indices, offsets, weights, Layout.of(ctx.spec))
        return RowGradient(Contents(ctx.spec, [Part.of([grad, *lookups])]), ctx.grad_dtype, grad.device), *(None,) * 6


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
