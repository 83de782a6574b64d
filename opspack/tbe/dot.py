"""`dot`: each query's products with its own rows of a table, which are never gathered.

It has no kernel of its own. A bag's product with a query is linear in the per-sample weights, and the scores are its
gradient for those. So the gradient of the queries is a weighted bag, and that of the table is that bag's.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from opspack.meta import tbe as meta
from opspack.meta.tbe_pack import DENSE
from opspack.runtime import private
from opspack.runtime.operators import operator
from opspack.tbe import autograd, ops
from opspack.tbe.host import row_cache
from opspack.tbe.kernels.records import Lookups
from opspack.tbe.layout import FLOAT_NAMES, FLOATS, Layout, Use, spell_uses
from opspack.tbe.pack import pack
from opspack.tbe.parts import CLAMPED


@operator("tbe_dot", meta.dot, pure=False)
def dot(weight: Tensor, indices: Tensor, offsets: Tensor, queries: Tensor, token: Tensor | None, spec: str) -> Tensor:
    """For each lookup, its row times its bag's query, in fp32. `token` is as for `tbe_lookup`."""
    meta.dot(weight, indices, offsets, queries, token, spec)
    if token is not None and CLAMPED and Layout.of(spec).owner.spec in CLAMPED.values():
        raise NotImplementedError(
            "max_gradient clamps the gradient of a lookup's rows, which dot never forms; "
            "leave it out of the tables' optimizer, and use clip_grad_norm_"
        )
    with row_cache.using(weight) as rows:
        if rows:
            rows.admit(Layout.of(spec), Lookups.of(indices, offsets, None))
        return ops.differentiate_weights(queries, weight, indices, offsets, spec, rows)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    weight, indices, offsets, queries, token, spec = inputs
    ctx.save_for_backward(indices, offsets, queries, autograd.note_tables(ctx, weight, token, spec, queries, output))


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    indices, offsets, queries, weight = ctx.saved_tensors
    weight, of_tables, of_queries = autograd.noted_tables(ctx, weight), None, None
    if ctx.needs_input_grad[0]:
        of_tables = autograd.tables_gradient(ctx, queries, indices, offsets, grad, grad)
    if weight is not None:
        of_queries = ops.lookup(weight, indices, offsets, grad, None, ctx.spec, FLOAT_NAMES[queries.dtype])
    return of_tables, None, None, of_queries, None, None


dot.register_autograd(_backward, setup_context=_setup)


@functools.cache
def _find_call(spec: str, name: str) -> tuple[str, int, bool]:
    layout = Layout.of(spec)
    table = layout.tables[number := layout.number(name)]
    return f"|{spell_uses([Use(name, number, 'sum', -1)])}", table.dim, table.trainable


@private.called_while_tracing
def _call(spec: str, name: str) -> tuple[str, int, bool]:
    """The end of the spec of a call that sums bags of one table; the table's dim, and whether it is trainable."""
    return _find_call(spec, name)


def check(spec: str, name: str, device: torch.device, queries: Tensor, ids: Tensor) -> None:
    for argument, tensor in ("queries", queries), ("ids", ids):
        if not isinstance(tensor, Tensor) or tensor.is_nested:
            raise TypeError(f"{argument} must be a tensor that is not nested, got {type(tensor).__name__}")
        if tensor.device != device:
            raise ValueError(f"{argument} is on {tensor.device} but the tables are on {device}; move it there")
    if queries.dtype not in FLOATS:
        raise TypeError(f"queries must be fp32, fp16 or bf16, got {queries.dtype}; convert it with .to()")
    if torch.jit.is_tracing():  # Sizes are tensors there, and the op checks them too.
        return
    dim = _call(spec, name)[1]
    if queries.ndim != 2 or ids.ndim != 2 or queries.shape[1] != dim or queries.shape[0] != ids.shape[0]:
        raise ValueError(
            f"dot with table {name!r} takes queries of shape [N, {dim}] and ids of shape [N, K], "
            f"got {list(queries.shape)} and {list(ids.shape)}; flatten their leading dimensions, or expand shared ids"
        )


def bags(spec: str, name: str, ids: Tensor) -> tuple[Tensor, Tensor, None, str, bool]:
    """The arguments of a `features.Run` in which each row of `ids` is a bag."""
    suffix, _, trainable = _call(spec, name)
    _, indices, offsets = pack([ids], DENSE, spec + suffix)
    return indices, offsets, None, suffix, trainable
