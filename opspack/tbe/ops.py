"""The embedding ops in `torch.ops.opspack`, and the autograd formula of the lookup.

A `gradient` argument lists the output's gradient, the three results of `tbe_sort` and, optionally, a factor.
"""

import contextlib
import os
from typing import Any

import torch
from torch import Tensor

from opspack.meta import tbe as meta
from opspack.runtime.dispatch import Backends
from opspack.tbe import cache, cpu, cuda, ownership, reference
from opspack.tbe.layout import FLOAT_NAMES, Layout
from opspack.tbe.records import Gradient, Lookups, Sorted, Target
from opspack.tbe.rules import NORM_RULES, RULES, SETTINGS

_forward = Backends(cuda.forward, cpu.forward, reference.forward)
_weights_grad = Backends(cuda.weights_grad, cpu.weights_grad, reference.weights_grad)
_sort = Backends(cuda.sort, cpu.sort, reference.sort)
_merge = Backends(cuda.merge, cpu.merge, reference.merge)
_update = Backends(cuda.update, cpu.update, reference.update)

_VERSIONS = {"": "auto", "0": "v1", "1": "v2"}


def version(layout: Layout) -> str:
    if layout.kernel != "auto":
        return layout.kernel
    value = os.environ.get("OPSPACK_TBE_V2", "")
    if value not in _VERSIONS:
        raise ValueError(f"OPSPACK_TBE_V2 must be 1 (v2) or 0 (v1), got {value!r}; unset it to let opspack choose")
    return _VERSIONS[value]


def _gradient(tensors: list[Tensor]) -> Gradient:
    grad = tensors[0] if tensors[0].stride(1) == 1 else tensors[0].contiguous()
    return Gradient(grad, Sorted(*tensors[1:4]), tensors[4] if len(tensors) > 4 else None)


def new_settings(device: torch.device) -> Tensor:
    """Settings of zeros. They are fp64 where the device has that, since 1 - beta2 loses digits in fp32."""
    return torch.zeros(len(SETTINGS), dtype=torch.float32 if device.type == "mps" else torch.float64, device=device)


def run_lookup(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    token: Tensor | None,
    spec: str,
    output_dtype: str,
) -> Tensor:
    """Looks up and pools. The gradient of `weight` is a `RowGradient` if `token` is a `Token`, and else dense."""
    output = meta.lookup(weight, indices, offsets, per_sample_weights, token, spec, output_dtype)
    layout, lookups = Layout.of(spec), Lookups.of(indices, offsets, per_sample_weights)
    with cache.using(weight) as rows:
        if rows:
            rows.admit(lookups)
        _forward(weight.device, layout, lookups, weight, output, version(layout), rows)
    return output


lookup = torch.library.custom_op("opspack::tbe_lookup", run_lookup, mutates_args=())


@torch.library.custom_op("opspack::tbe_table_grad", mutates_args=())
def table_grad(
    output_grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    token: Tensor | None,
    spec: str,
    dtype: torch.dtype,
) -> Tensor:
    """The dense gradient of the tables. A `Token` takes this call over and returns a `RowGradient` instead."""
    result = meta.table_grad(output_grad, indices, offsets, per_sample_weights, token, spec, dtype).zero_()
    add_gradient(result, [output_grad, *sort(indices, offsets, per_sample_weights, spec)], spec)
    return result


@torch.library.custom_op("opspack::tbe_weights_grad", mutates_args=())
def weights_grad(output_grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, spec: str) -> Tensor:
    """The gradient of the per-sample weights, in fp32."""
    result = meta.weights_grad(output_grad, weight, indices, offsets, spec).zero_()
    lookups = Lookups.of(indices, offsets, None)
    with cache.using(weight) as rows:
        _weights_grad(weight.device, Layout.of(spec), lookups, weight, output_grad.contiguous(), result, rows)
    return result


@torch.library.custom_op("opspack::tbe_sort", mutates_args=())
def sort(
    indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None, spec: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts a batch by table and row. The result, a `Sorted`, shares no memory with the caller's buffers."""
    meta.output_shape(Layout.of(spec), indices, offsets, per_sample_weights, indices.device)
    return sort_checked(indices, offsets, per_sample_weights, Layout.of(spec))


def sort_checked(
    indices: Tensor, offsets: Tensor, weights: Tensor | None, layout: Layout
) -> tuple[Tensor, Tensor, Tensor]:
    """`sort` of a batch that has passed the checks of a lookup."""
    result = meta.empty_sorted_for(layout, indices, weights)
    _sort(indices.device, layout, Lookups.of(indices, offsets, weights), Sorted(*result))
    return result


@torch.library.custom_op("opspack::tbe_merge", mutates_args=())
def merge(first: list[Tensor], second: list[Tensor], source_shift: int) -> tuple[Tensor, Tensor, Tensor]:
    """Merges two sorted batches, and adds `source_shift` to the sources of the second."""
    result = meta.merge(first, second, source_shift)
    _merge(first[0].device, Sorted(*first), Sorted(*second), source_shift, Sorted(*result))
    return result


@torch.library.custom_op("opspack::tbe_norm", mutates_args=())
def norm(gradient: list[Tensor], spec: str, order: float) -> Tensor:
    """The norm of the dense gradient, which is never built."""
    result = meta.norm(gradient, spec, order)
    measures = result.new_zeros(len(gradient[1]) + 1)
    target = Target(NORM_RULES[order], None, [], measures, None, None, False)
    _update(result.device, Layout.of(spec), _gradient(gradient), target, None)
    return measures.max() if order == torch.inf else measures.sum() ** (1 / order)


@torch.library.custom_op("opspack::tbe_update_", mutates_args=("weight", "state"))
def update_(
    weight: Tensor,
    state: list[Tensor],
    gradient: list[Tensor],
    settings: Tensor,
    spec: str,
    rule: str,
    stochastic: bool,
) -> None:
    """One optimizer step. `state` lists the counters, the rule's states per element, then its state per row."""
    meta.update(weight, state, gradient, settings, spec, rule, stochastic)
    run_update(weight, state, gradient, settings, spec, rule, stochastic)


def target_of(weight: Tensor, state: list[Tensor], settings: Tensor, rule: str, stochastic: bool) -> Target:
    row_state = state[-1] if RULES[rule].row_states else None
    element_states = state[1 : 1 + len(RULES[rule].element_states)]
    return Target(rule, weight, element_states, row_state, settings, state[0], stochastic)


def run_update(
    weight: Tensor,
    state: list[Tensor],
    gradient: list[Tensor],
    settings: Tensor,
    spec: str,
    rule: str,
    stochastic: bool,
) -> None:
    """`update_` on arguments that are known to fit."""
    target, rows = target_of(weight, state, settings, rule, stochastic), cache.find(weight)
    if rows:
        rows.hold_states(target.element_states, state[1 + len(target.element_states) :])
    with rows.in_order() if rows else contextlib.nullcontext():
        _update(weight.device, Layout.of(spec), _gradient(gradient), target, rows)


def add_gradient(dense: Tensor, gradient: list[Tensor], spec: str) -> None:
    """Adds a gradient to a tensor that is laid out like the weight: that is SGD with a rate of -1."""
    settings = new_settings(dense.device)
    settings[SETTINGS.index("lr")].fill_(-1)
    update_(dense, [dense.new_zeros(2, dtype=torch.int64)], gradient, settings, spec, "SGD", False)


def setup_lookup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    weight, indices, offsets, per_sample_weights, ctx.token, ctx.spec, _ = inputs
    ctx.dtype = weight.dtype
    if ctx.token is not None and type(output) is Tensor:
        ownership.watch(ctx)
    # The tables are saved only if backward reads them, so that they may otherwise be updated before it runs.
    reads_tables = per_sample_weights is not None and per_sample_weights.requires_grad
    # A saved-tensor hook may copy what is saved, and a copy of cached tables lacks their newest rows.
    ctx.cached = (weight, weight._version) if reads_tables and cache.find(weight) else None
    ctx.save_for_backward(indices, offsets, per_sample_weights, weight if reads_tables and not ctx.cached else None)


def lookup_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    indices, offsets, per_sample_weights, weight = ctx.saved_tensors
    if ctx.cached:
        weight, saved_version = ctx.cached
        if weight._version != saved_version:
            raise RuntimeError("the tables changed between a lookup and its backward(); call step() after backward()")
    of_tables = of_weights = None
    if ctx.needs_input_grad[0]:
        # Only a dense gradient can be differentiated again.
        nested = torch.is_grad_enabled() and (grad.requires_grad or ctx.needs_input_grad[3])
        token = None if nested else ctx.token
        of_tables = table_grad(grad, indices, offsets, per_sample_weights, token, ctx.spec, ctx.dtype)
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


lookup.register_fake(meta.lookup)
lookup.register_autograd(lookup_backward, setup_context=setup_lookup)
table_grad.register_fake(meta.table_grad)
table_grad.register_autograd(_table_grad_backward, setup_context=_setup_table_grad)
weights_grad.register_fake(meta.weights_grad)
weights_grad.register_autograd(_weights_grad_backward, setup_context=_setup_weights_grad)
sort.register_fake(meta.sort)
merge.register_fake(meta.merge)
norm.register_fake(meta.norm)
update_.register_fake(meta.update)
