"""FBGEMM's ways to reorder pooled embeddings. They keep a routing in tensors, where opspack keeps it on the host."""

import contextlib
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from opspack.compat.errors import raises_either
from opspack.compat.vectors import is_readable
from opspack.jagged.arguments import last_offset
from opspack.runtime import private
from opspack.sparse.bounds import checked
from opspack.sparse.regroup import locate_keys, regroup, spell_permutation
from opspack.sparse.routing import spell
from opspack.sparse.select import spread

_routings = WeakIdKeyDictionary()  # By tensor, so that a routing is read back from the device once.


def _routing(tensors: Sequence[Tensor], make: Callable[[], str]) -> str:
    if any(tensor.is_inference() for tensor in tensors):  # They have no version to show a change.
        return make()
    versions = [(id(tensor), private.version(tensor)) for tensor in tensors]
    known = _routings.get(tensors[0])
    if known is None or known[0] != versions:
        known = _routings[tensors[0]] = versions, make(), tensors[1:]  # While they are held, their ids stay theirs.
    return known[1]


def _gather(inputs: Tensor, firsts: Tensor, widths: Tensor, total: int, name: str) -> Tensor:
    """The same in ATen ops, for a routing that cannot be read."""
    piece, within = spread(widths.long(), total)
    columns = checked(firsts[piece] + within, inputs.shape[1], f"the columns that {name} gives", "their number")
    return inputs.index_select(1, columns)


def permute_pooled_embs(pooled_embs: Tensor, offsets: Tensor, permute: Tensor, *inverses: Tensor) -> Tensor:
    if is_readable(permute):
        routing = _routing([permute, offsets], lambda: spell_permutation(offsets.tolist(), permute.tolist()))
        return regroup([pooled_embs], routing, False)[0]
    picks = checked(permute, offsets.shape[0] - 1, "permute_list", "the number of blocks")
    return _gather(pooled_embs, offsets[picks], offsets.diff()[picks], pooled_embs.shape[1], "offset_dim_list")


def permute_duplicate_pooled_embs(pooled_embs: Tensor, offsets: Tensor, permute: Tensor, *inverses: Tensor) -> Tensor:
    """The width of the result depends on the routing, so a traced graph waits for the device to learn it."""
    if is_readable(permute):
        return permute_pooled_embs(pooled_embs, offsets, permute)
    picks = checked(permute, offsets.shape[0] - 1, "permute_list", "the number of blocks")
    widths = offsets.diff()[picks]
    return _gather(pooled_embs, offsets[picks], widths, last_offset(widths.sum()[None]), "offset_dim_list")


def kt_regroup_arguments(
    embs: Tensor, keys: list[list[str]], lengths: list[list[int]], groups: list[list[str]]
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    """A row of the routing is: input, output, input column, output column, width, and a link.

    The links chain the uses of one key. The first has the row of the second. Each later one has minus the row of the
    next, or minus the number of rows if it is the last.
    """
    located = locate_keys(keys, lengths, groups)
    rows: list[list[int]] = []
    latest: dict[str, list[int]] = {}
    for output, (group, pieces) in enumerate(zip(groups, located, strict=True)):
        for key, (source, column, width), at in zip(
            group, pieces, accumulate([0, *(p[2] for p in pieces)]), strict=False
        ):
            if key in latest:
                latest[key][5] = -len(rows) if latest[key][5] else len(rows)
            latest[key] = [source, output, column, at, width, -sum(map(len, groups)) if key in latest else 0]
            rows.append(latest[key])
    in_widths, out_widths = [sum(own) for own in lengths], [sum(piece[2] for piece in own) for own in located]
    # Inference tensors have no version, so their routing would be read back from the device on every use.
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
        permutes, in_shapes, out_shapes = (
            torch.tensor(numbers, dtype=torch.int32, device="cpu").to(embs.device, non_blocking=embs.is_cuda)
            for numbers in (rows, in_widths, out_widths)
        )
    if is_readable(permutes):
        _routing([permutes, in_shapes], lambda: spell(in_widths, located))
    return permutes, in_shapes, out_shapes, out_widths


def permute_multi_embedding(
    pooled_embs: list[Tensor], permutes: Tensor, in_shapes: Tensor, out_shapes: Tensor, out_lengths: list[int]
) -> list[Tensor]:
    def read() -> str:
        outputs: list[list[tuple[int, int, int]]] = [[] for _ in out_lengths]
        for source, output, column, _, width, _ in sorted(permutes.tolist(), key=lambda row: row[3]):
            outputs[output].append((source, column, width))
        return spell(in_shapes.tolist(), outputs)

    if is_readable(permutes):
        return regroup(pooled_embs, _routing([permutes, in_shapes], read), False)
    firsts = (in_shapes.cumsum(0) - in_shapes)[permutes[:, 0]] + permutes[:, 2]
    joined = _gather(torch.cat(pooled_embs, 1), firsts, permutes[:, 4], sum(out_lengths), "permutes")
    return [part.contiguous() for part in joined.split(out_lengths, 1)]


@raises_either
class PermutePooledEmbeddings:
    """Output block i is block `permute[i]` of the columns, whose blocks are `embs_dims` wide."""

    def __init__(self, embs_dims: Sequence[int], permute: Sequence[int], device: Any = None) -> None:
        self._plan = spell_permutation([*accumulate([0, *embs_dims])], permute)  # Pickles have this name.

    def __call__(self, pooled_embs: Tensor) -> Tensor:
        return regroup([pooled_embs], self._plan, False)[0]


@raises_either
class PermutePooledEmbeddingsSplit(nn.Module):
    """`PermutePooledEmbeddings` as a module."""

    def __init__(self, embs_dims: Sequence[int], permute: Sequence[int], device: Any = None) -> None:
        super().__init__()
        self._permute = PermutePooledEmbeddings(embs_dims, permute)

    def forward(self, pooled_embs: Tensor) -> Tensor:
        return self._permute(pooled_embs)
