"""The arguments of one call: what of them chooses a graph, and how far each `Jagged` is padded."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from opspack.capture.trees import CONSTANTS, Tree

_GROWTH = 1.25
_ALIGNMENT = 64

Capacities = tuple[int, ...]
"""A number of values for each `Jagged` of a batch."""


def beyond_values(name: str, offset: int, count: int) -> ValueError:
    return ValueError(f"{name} has the entry {offset}, but there are {count} values; no offset may be above that")


def _is_plain(leaf: Any) -> bool:
    return type(leaf) is Tensor and leaf.layout is torch.strided and not (leaf.is_nested or leaf.is_quantized)


class Batch(Tree):
    """`tensors` has the numbers of the leaves that are copied for a graph, and `objects` of those that it refers to."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(arguments)
        self.padded: dict[int, int] = {}  # For each leaf that is padded, the number of its `Jagged`.
        for number, first in enumerate(self.jagged):
            self._check(first)
            self.padded |= {at: number for at in (first, first + 2) if self.leaves[at] is not None}
        self.lengths: Capacities = tuple(self.leaves[first].shape[0] for first in self.jagged)
        self.tensors = [at for at, leaf in enumerate(self.leaves) if _is_plain(leaf)]
        self.objects = [
            at for at, leaf in enumerate(self.leaves) if not (_is_plain(leaf) or isinstance(leaf, CONSTANTS))
        ]
        self.signature: tuple[Hashable, ...] = tuple(map(self._describe, range(len(self.leaves))))

    def _check(self, first: int) -> None:
        values, offsets, weights = self.leaves[first : first + 3]
        if not isinstance(values, Tensor) or values.ndim == 0:
            wrong, rule = 0, "a tensor with a row for each value"
        elif not _is_plain(offsets) or offsets.ndim != 1 or offsets.dtype not in (torch.int32, torch.int64):
            wrong, rule = 1, "a vector of int32 or int64"
        elif weights is not None and not (isinstance(weights, Tensor) and weights.shape[:1] == values.shape[:1]):
            wrong, rule = 2, f"None, or a tensor with an entry for each of the {len(values)} values"
        else:
            return
        given = self.leaves[first + wrong]
        found = f"{given.dtype} of shape {list(given.shape)}" if isinstance(given, Tensor) else type(given).__name__
        raise ValueError(f"{self.paths()[first + wrong]} must be {rule}, got {found}")

    def _describe(self, at: int) -> Hashable:
        leaf = self.leaves[at]
        if _is_plain(leaf):
            return leaf.dtype, leaf.shape[1:] if at in self.padded else leaf.shape
        return repr(leaf) if isinstance(leaf, CONSTANTS) else id(type(leaf))

    def capacities(self, known: list[Capacities]) -> Capacities:
        """The first of `known` that it fits. If there is none, one is added that is at least as large as the last."""
        for capacities in known:
            if all(length <= capacity for length, capacity in zip(self.lengths, capacities, strict=True)):
                return capacities
        wanted = [(int(length * _GROWTH) // _ALIGNMENT + 1) * _ALIGNMENT for length in self.lengths]
        known.append(tuple(map(max, wanted, known[-1] if known else wanted)))
        return known[-1]

    def padded_shape(self, at: int, capacities: Capacities) -> Sequence[int]:
        shape = self.leaves[at].shape
        return (capacities[self.padded[at]], *shape[1:]) if at in self.padded else shape  # type: ignore[no-any-return]

    def with_padding(self, capacities: Capacities) -> list[Any]:
        """The leaves, for a step on the CPU."""
        leaves = list(self.leaves)
        for first, length in zip(self.jagged, self.lengths, strict=True):
            if len(offsets := leaves[first + 1]) and (highest := int(offsets.max())) > length:
                raise beyond_values(self.paths()[first + 1], highest, length)
        for at in self.padded:
            rows, *rest = self.padded_shape(at, capacities)
            leaves[at] = torch.cat([leaves[at], leaves[at].new_zeros(rows - len(leaves[at]), *rest)])
        return leaves
