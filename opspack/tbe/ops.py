"""The embedding ops in `torch.ops.opspack`. `autograd.py` has their gradients.

A `gradient` argument lists the output's gradient, the three results of `tbe_sort` and, optionally, a factor.
"""

import contextlib
import os
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from opspack.meta import tbe as meta
from opspack.runtime.dispatch import Backends
from opspack.runtime.operators import operator
from opspack.runtime.plans.recorder import planned
from opspack.tbe.dynamic import kernels as dynamic_kernels
from opspack.tbe.dynamic import ops as dynamic
from opspack.tbe.dynamic.faults import dense_gradient_error
from opspack.tbe.host import row_cache
from opspack.tbe.kernels import cpu, cuda, reference
from opspack.tbe.kernels.records import Gradient, Lookups, Sorted, Target
from opspack.tbe.layout import Layout
from opspack.tbe.rules import NORM_RULES, RULES, SETTINGS

_forward = Backends(cuda.forward, cpu.forward, reference.forward)
_weights_grad = Backends(cuda.weights_grad, cpu.weights_grad, reference.weights_grad)
_sort = Backends(cuda.sort, cpu.sort, reference.sort)
_list = Backends(dynamic_kernels.list_on_cuda, dynamic_kernels.list_on_cpu, reference.sort)
_merge = Backends(cuda.merge, cpu.merge, reference.merge)
_update = Backends(cuda.update, cpu.update, reference.update)

_VERSIONS = {"": "auto", "0": "v1", "1": "v2"}


def _version(layout: Layout, variable: str) -> str:
    if layout.kernel != "auto":
        return layout.kernel
    if variable not in _VERSIONS:
        raise ValueError(f"OPSPACK_TBE_V2 must be 1 (v2) or 0 (v1), got {variable!r}; unset it to let opspack choose")
    return _VERSIONS[variable]


def _gradient(tensors: list[Tensor]) -> Gradient:
    grad = tensors[0] if tensors[0].stride(1) == 1 else tensors[0].contiguous()
    return Gradient(grad, Sorted(*tensors[1:4]), tensors[4] if len(tensors) > 4 else None)


def new_settings(device: torch.device) -> Tensor:
    """Settings of zeros. They are fp64 where the device has that, since 1 - beta2 loses digits in fp32."""
    return torch.zeros(len(SETTINGS), dtype=torch.float32 if device.type == "mps" else torch.float64, device=device)


# A row cache is no argument of an op. So these ops find it, and hand it to a launcher, which then runs directly.


@operator("tbe_lookup", meta.lookup, pure=False)
def lookup(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    token: Tensor | None,
    spec: str,
    output_dtype: str,
) -> Tensor:
    """Looks up and pools. With a `token`, the gradient of `weight` is a `RowGradient`, and else dense."""
    variable = os.environ.get("OPSPACK_TBE_V2", "")
    with row_cache.using(weight) as rows:
        return _look_up(weight, indices, offsets, per_sample_weights, spec, output_dtype, variable, rows)


@planned
def _look_up(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    spec: str,
    output_dtype: str,
    variable: str,
    rows: row_cache.RowCache | None,
) -> Tensor:
    output = meta.lookup(weight, indices, offsets, weights, None, spec, output_dtype)
    layout, lookups = Layout.of(spec), Lookups.of(indices, offsets, weights)
    if rows:
        rows.admit(layout, lookups)
    _forward(weight.device, layout, lookups, weight, output, _version(layout, variable), rows)
    return output


@operator("tbe_table_grad", meta.table_grad, pure=False)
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
    layout = Layout.of(spec)
    add_gradient(
        result, for_owner(layout, output_grad, sort(indices, offsets, per_sample_weights, spec)), layout.owner.spec
    )
    return result


@operator("tbe_weights_grad", meta.weights_grad, pure=False)
def weights_grad(output_grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, spec: str) -> Tensor:
    """The gradient of the per-sample weights, in fp32."""
    with row_cache.using(weight) as rows:
        return differentiate_weights(output_grad, weight, indices, offsets, spec, rows)


@planned
def differentiate_weights(
    output_grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, spec: str, rows: row_cache.RowCache | None
) -> Tensor:
    result = meta.weights_grad(output_grad, weight, indices, offsets, spec).zero_()
    lookups = Lookups.of(indices, offsets, None)
    _weights_grad(weight.device, Layout.of(spec), lookups, weight, output_grad.contiguous(), result, rows)
    return result


@operator("tbe_sort", meta.sort)
def sort(
    indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None, spec: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts a batch by table and row. The result, a `Sorted`, shares no memory with the caller's buffers.

    A located batch has no lasting rows yet, so it is only listed by table, as raw entries.
    """
    result = meta.sort(indices, offsets, per_sample_weights, spec)
    backends = _list if indices.ndim == 2 else _sort
    backends(indices.device, Layout.of(spec), Lookups.of(indices, offsets, per_sample_weights), Sorted(*result))
    return result


@operator("tbe_merge", meta.merge)
def merge(first: list[Tensor], second: list[Tensor], source_shift: int) -> tuple[Tensor, Tensor, Tensor]:
    """Merges two sorted batches, and adds `source_shift` to the sources of the second."""
    result = meta.merge(first, second, source_shift)
    _merge(first[0].device, Sorted(*first), Sorted(*second), source_shift, Sorted(*result))
    return result


@operator("tbe_norm", meta.norm, pure=False)
def norm(gradient: list[Tensor], spec: str, order: float) -> Tensor:
    """The norm of the dense gradient, which is never built."""
    measures = _measure_rows(gradient, spec, float(order))
    return measures.max() if order == torch.inf else measures.sum() ** (1 / order)


@planned
def _measure_rows(gradient: list[Tensor], spec: str, order: float) -> Tensor:
    measures = meta.norm(gradient, spec, order).new_zeros(gradient[1].shape[0] + 1)
    if (lookups := Sorted(*gradient[1:4])).raw:
        gradient = [gradient[0], *dynamic.group(Layout.of(spec), lookups), *gradient[4:]]
    target = Target(NORM_RULES[order], None, [], measures, None, None, False)
    _update(measures.device, Layout.of(spec), _gradient(gradient), target, None)
    return measures


@operator("tbe_update_", meta.update, mutates=("weight", "state"), pure=False)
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
    rows = row_cache.find(weight)
    with rows.in_order() if rows else contextlib.nullcontext():
        _apply_rule(weight, state, gradient, settings, spec, rule, stochastic, rows)


@planned
def _apply_rule(
    weight: Tensor,
    state: list[Tensor],
    gradient: list[Tensor],
    settings: Tensor,
    spec: str,
    rule: str,
    stochastic: bool,
    rows: row_cache.RowCache | None,
) -> None:
    meta.update(weight, state, gradient, settings, spec, rule, stochastic)
    counters, *states = state
    per_element = len(RULES[rule].element_states)
    if rows:
        rows.hold_states(states[:per_element], states[per_element:])
    row_state = states[-1] if RULES[rule].row_states else None
    target = Target(rule, weight, states[:per_element], row_state, settings, counters, stochastic)
    _update(weight.device, Layout.of(spec), _gradient(gradient), target, rows)


def for_owner(layout: Layout, output_grad: Tensor, lookups: Sequence[Tensor]) -> list[Tensor]:
    """A call's output gradient and sorted lookups, as a `gradient` argument in the layout of its module."""
    owner, (count, width) = layout.owner, output_grad.shape
    if layout.unit:
        pieces = output_grad.contiguous().unflatten(1, (width // layout.unit, layout.unit))
        return [pieces.flatten(0, 1), *lookups]
    if layout is owner or not owner.pooled:
        return [output_grad, *lookups]
    # Rows or bags of one table take the columns of a run of features as wide, several to a row of the output.
    features, dims = len(owner.feature_dims), owner.feature_dims
    first = end = owner.feature_tables.index(layout.feature_tables[0])
    while first > 0 and dims[first - 1] == width:
        first -= 1
    while end < features and dims[end] == width:
        end += 1
    run, left = end - first, owner.columns[first]
    rows = (count + run - 1) // run
    grad = F.pad(output_grad, (0, 0, 0, rows * run - count)) if run > 1 else output_grad
    grad = grad.reshape(rows, run * width)
    if run == features:
        return [grad, *lookups]
    ids, positions, *raw = lookups[0].unbind(1)
    entries = torch.stack([ids, positions // run * features + positions % run + first, *raw], 1)
    return [F.pad(grad, (left, owner.width - left - run * width)), entries, *lookups[1:]]


def add_gradient(dense: Tensor, gradient: list[Tensor], spec: str) -> None:
    """Adds a gradient to a tensor that is laid out like the weight: that is SGD with a rate of -1."""
    if Sorted(*gradient[1:4]).raw:
        raise dense_gradient_error(Layout.of(spec))
    settings = new_settings(dense.device)
    settings[SETTINGS.index("lr")].fill_(-1)
    update_(dense, [dense.new_zeros(2, dtype=torch.int64)], gradient, settings, Layout.of(spec).unscaled, "SGD", False)
