"""Reorders and regroups the column blocks of pooled embeddings."""

import functools
from collections.abc import Sequence
from operator import index
from typing import Any

import torch
from torch import Tensor

from opspack.meta import sparse as meta
from opspack.runtime.integers import pin
from opspack.runtime.operators import operator
from opspack.runtime.plans.recorder import planned
from opspack.runtime.plans.tape import refuse
from opspack.runtime.tracing import traceable
from opspack.sparse.kernels.columns import gather_columns, gathers
from opspack.sparse.routing import Routing, spell


@planned
def _layer(inputs: list[Tensor], spelled: str, transposed: bool, output: int, level: int) -> Tensor:
    output, level = pin(output), pin(level)
    out = inputs[0].new_empty((inputs[0].shape[0], Routing.of(spelled, transposed).output_widths[output]))
    if out.numel():
        gather_columns(out.device, out, inputs, gathers(spelled, transposed)[output][level])
    return out


@operator("sparse_regroup", meta.regroup)
def regroup(inputs: list[Tensor], plan: str, transposed: bool) -> list[Tensor]:
    """`plan`, as the schema calls it, is a routing that `spell` has made."""
    routing = Routing.of(plan, transposed)
    meta.check_pooled(inputs, routing.input_widths)
    outputs = []
    for output, layers in enumerate(routing.layers):
        outputs.append(_layer(inputs, plan, transposed, output, 0))
        for level in range(1, len(layers)):
            refuse("torch adds the gradients of repeated columns, so each layer has a plan of its own")
            outputs[-1] += _layer(inputs, plan, transposed, output, level)
    return outputs


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, ctx.spelled, ctx.transposed = inputs


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[list[Tensor], None, None]:
    return regroup(grads, ctx.spelled, not ctx.transposed), None, None


regroup.register_autograd(_backward, setup_context=_save)


def locate_keys(
    keys: Sequence[Sequence[str]], lengths: Sequence[Sequence[int]], groups: Sequence[Sequence[str]]
) -> list[list[tuple[int, int, int]]]:
    """For each key of each group: its tensor, its first column there, and its width."""
    if [len(own) for own in keys] != [len(own) for own in lengths]:
        keys, lengths = [list(own) for own in keys], [list(own) for own in lengths]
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


def _spell_groups(
    keys: Sequence[Sequence[str]], lengths: Sequence[Sequence[int]], groups: Sequence[Sequence[str]]
) -> str:
    return spell([sum(widths) for widths in lengths], locate_keys(keys, lengths, groups))


def spell_permutation(offsets: Sequence[int], permute: Sequence[int]) -> str:
    blocks = len(offsets) - 1
    if blocks < 0 or offsets[0] != 0 or any([offsets[i] > offsets[i + 1] for i in range(blocks)]):
        raise ValueError(f"offset_dim_list is {list(offsets)}; pass the running sum of the blocks' widths, from 0")
    for place, pick in enumerate(permute):
        if not 0 <= pick < blocks:
            raise IndexError(f"permute_list[{place}] = {pick} names no block; it must be from 0 to {blocks - 1}")
    return spell([offsets[-1]], [[(0, offsets[pick], offsets[pick + 1] - offsets[pick]) for pick in permute]])


# Spelling takes longer than a small call does. Dynamo makes a constant of the result, and warns of a cache.
_known_groups, _known_permutation = functools.cache(_spell_groups), functools.cache(spell_permutation)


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
    if torch.compiler.is_dynamo_compiling():
        spelled = _spell_groups(keys, lengths, groups)
    else:
        widths = tuple([tuple(map(index, own)) for own in lengths])
        spelled = _known_groups(tuple(map(tuple, keys)), widths, tuple(map(tuple, groups)))
    return regroup(list(pooled_embs), spelled, False)


@traceable
def permute_pooled_embs(
    pooled_embs: Tensor, offset_dim_list: Sequence[int] | Tensor, permute_list: Sequence[int] | Tensor
) -> Tensor:
    """Output block i is block `permute_list[i]` of the columns. Blocks may repeat or be left out.

    `offset_dim_list` has the first column of each block, then the width. Reading a GPU tensor waits for the device.
    """
    offsets = offset_dim_list.tolist() if isinstance(offset_dim_list, Tensor) else offset_dim_list
    permute = permute_list.tolist() if isinstance(permute_list, Tensor) else permute_list
    if torch.compiler.is_dynamo_compiling():
        spelled = spell_permutation(offsets, permute)
    else:
        spelled = _known_permutation(tuple(map(index, offsets)), tuple(map(index, permute)))
    return regroup([pooled_embs], spelled, False)[0]
