"""Reorders and regroups the column blocks of pooled embeddings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opspack.meta import sparse as meta
from opspack.runtime.eager import refuse_tangents, unobserved
from opspack.runtime.tracing import refuse_batched_grads, traceable
from opspack.sparse.kernels.columns import gather_columns, gathers
from opspack.sparse.plan import spell


def _run(inputs: list[Tensor], plan: str, transposed: bool) -> list[Tensor]:
    outputs = meta.regroup(inputs, plan, transposed)
    for out, (first, *others) in zip(outputs, gathers(plan, transposed), strict=True):
        if out.numel():
            gather_columns(out.device, out, inputs, first)
            for gather in others:
                layer = out.new_empty(out.shape)
                gather_columns(out.device, layer, inputs, gather)
                out += layer
    return outputs


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, ctx.plan, ctx.transposed = inputs


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[list[Tensor], None, None]:
    return regroup(grads, ctx.plan, not ctx.transposed), None, None


_regroup = torch.library.custom_op("opspack::sparse_regroup", _run, mutates_args=())
_regroup.register_fake(meta.regroup)
_regroup.register_autograd(_backward, setup_context=_save)


class _Regroup(torch.autograd.Function):
    """The op for eager calls that nothing observes."""

    @staticmethod
    def forward(ctx: Any, plan: str, transposed: bool, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.plan, ctx.transposed = plan, transposed
        return tuple(_run(list(inputs), plan, transposed))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_batched_grads(grads)
        return None, None, *regroup(grads, ctx.plan, not ctx.transposed)


def regroup(inputs: Sequence[Tensor], plan: str, transposed: bool = False) -> list[Tensor]:
    """Runs a plan that `spell` has made."""
    refuse_tangents(*inputs)
    if unobserved(*inputs):
        return list(_Regroup.apply(plan, transposed, *inputs))
    return _regroup(list(inputs), plan, transposed)


def locate_keys(
    keys: Sequence[Sequence[str]], lengths: Sequence[Sequence[int]], groups: Sequence[Sequence[str]]
) -> list[list[tuple[int, int, int]]]:
    """For each key of each group: its tensor, its first column there, and its width."""
    if [len(own) for own in keys] != [len(own) for own in lengths]:
        raise ValueError(f"keys is {keys} but lengths is {lengths}; give a length for each key")
    homes = {}
    for number, (own_keys, widths) in enumerate(zip(keys, lengths, strict=True)):
        column = 0
        for key, width in zip(own_keys, widths, strict=True):
            homes[key] = number, column, width
            column += width
    for group in groups:
        for key in group:
            if key not in homes:
                raise ValueError(f"groups names {key!r}, which is not in keys; use some of {list(homes)}")
    return [[homes[key] for key in group] for group in groups]


@traceable
def regroup_keyed_tensor(
    pooled_embs: Sequence[Tensor],
    keys: Sequence[Sequence[str]],
    lengths: Sequence[Sequence[int]],
    groups: Sequence[Sequence[str]],
) -> list[Tensor]:
    """A `[batch, ...]` tensor for each of `groups`, with the columns of its keys side by side. A key may recur.

    `pooled_embs[i]` has `lengths[i][k]` columns for each key `keys[i][k]`, in order.
    """
    return regroup(pooled_embs, spell([sum(widths) for widths in lengths], locate_keys(keys, lengths, groups)))


def permutation_plan(offsets: Sequence[int], permute: Sequence[int]) -> str:
    blocks = len(offsets) - 1
    if blocks < 0 or offsets[0] != 0 or any([offsets[i] > offsets[i + 1] for i in range(blocks)]):
        raise ValueError(f"offset_dim_list is {list(offsets)}; pass the running sum of the blocks' widths, from 0")
    for place, pick in enumerate(permute):
        if not 0 <= pick < blocks:
            raise IndexError(f"permute_list[{place}] = {pick} names no block; it must be from 0 to {blocks - 1}")
    return spell([offsets[-1]], [[(0, offsets[pick], offsets[pick + 1] - offsets[pick]) for pick in permute]])


@traceable
def permute_pooled_embs(
    pooled_embs: Tensor, offset_dim_list: Sequence[int] | Tensor, permute_list: Sequence[int] | Tensor
) -> Tensor:
    """Output block i is block `permute_list[i]` of the columns. Blocks may repeat or be left out.

    `offset_dim_list` has the first column of each block, then the width. Reading a GPU tensor waits for the device.
    """
    offsets, permute = [ints.tolist() if isinstance(ints, Tensor) else ints for ints in (offset_dim_list, permute_list)]
    return regroup([pooled_embs], permutation_plan(offsets, permute))[0]
