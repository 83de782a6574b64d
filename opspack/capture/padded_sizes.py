"""Tells from its size alone whether a dimension ends in the padding of a `Jagged`.

For one call each `Jagged` is padded to a prime that divides no other size in sight. A dimension whose size is a
multiple of it then ends in padding, however the step has reshaped its rows. Slices and concatenations are noted as they
appear.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opspack.capture.batch import Batch
from opspack.capture.guards import Guards
from opspack.tbe.layout import SPEC_ATTRIBUTE, Layout

_SMALLEST = 50


class Padding(NamedTuple):
    """At least the last `rows` entries of a dimension come from the padding of the values at `path`."""

    rows: int
    path: str


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested


def _unusual_primes(start: int) -> Iterator[int]:
    """Programs have sizes such as 13, 96, 101 and 127 of their own."""
    for n in itertools.count(max(start, _SMALLEST)):
        if n % 10 in (3, 7) and n % 8 != 1 and n % 32 != 31 and all(n % d for d in range(2, math.isqrt(n) + 1)):
            yield n


class PaddedSizes:
    def __init__(self, batch: Batch, guards: Guards) -> None:
        tensors = [*guards.tensors.values(), *(batch.leaves[at] for at in batch.tensors)]
        tables = [table for own in guards.tables for table in Layout.of(getattr(own, SPEC_ATTRIBUTE)).tables]
        self._taken = {size for tensor in filter(is_plain, tensors) for size in tensor.shape}
        self._taken |= {size for table in tables for size in (table.rows, table.dim)}
        self._taken |= {len(batch.leaves[first + 1]) - 1 for first in batch.jagged}
        self._spelled = {*guards.values.values(), *batch.signature}  # The program's numbers are among these.
        self._primes: dict[int, Padding] = {}
        self._derived: dict[int, Padding] = {}
        capacities, paths = dict[int, int](), batch.paths()
        for first, length in zip(batch.jagged, batch.lengths, strict=True):
            if length not in capacities:  # Values of one length may meet in an elementwise op.
                free = (n for n in _unusual_primes(length + 2) if self._is_free(n) and self._is_free(n - 1))
                capacities[length] = prime = next(n for n in free if all(size % n for size in self._taken if size))
                self._primes[prime] = Padding(prime - length, paths[first])
        self.capacities = tuple(capacities[length] for length in batch.lengths)

    def _is_free(self, size: int) -> bool:
        return size >= _SMALLEST and size not in self._taken and str(size) not in self._spelled and not self.of(size)

    def of(self, *sizes: int) -> Padding | None:
        """The padding in the first of `sizes` that has any."""
        for size in filter(None, sizes):
            if padding := next((own for n, own in self._primes.items() if size % n == 0), self._derived.get(size)):
                return padding
        return None

    def follow(self, name: str, given: dict[str, Any], result: Any) -> None:
        """Notes the size of an op's result, if that is a part of padded rows or ends in them."""
        if name == "slice" and given["step"] == 1:
            source, dim, stop = given["self"], given["dim"], given["end"]
        elif name in ("cat", "jagged_concat"):
            source, dim, stop = given["tensors"][-1] if name == "cat" else given["right"], given.get("dim", 0), None
        else:
            return
        if is_plain(source) and source.ndim == result.ndim and (padding := self.of(size := source.shape[dim])):
            rows = padding.rows - (size - slice(stop).indices(size)[1])
            if 0 < rows <= result.shape[dim] and self._is_free(result.shape[dim]):
                self._derived[result.shape[dim]] = padding._replace(rows=rows)
