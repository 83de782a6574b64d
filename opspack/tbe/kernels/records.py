"""The groups of tensors that the ops hand to their backends."""

from typing import NamedTuple, Protocol

from torch import Tensor

from opspack.runtime.fields import Fields
from opspack.tbe.layout import RAW_COLUMNS


class Lookups(NamedTuple):
    """A batch. All are contiguous, and the weights are fp32."""

    indices: Tensor
    offsets: Tensor
    weights: Tensor | None
    located: Tensor | None = None  # int32 [3, lookups], as in `csrc/tbe/dynamic/shape.h`. `indices` is its first row.
    sources: Tensor | None = None  # int32, for a sort of lookups that have been listed already.

    @classmethod
    def of(cls, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> "Lookups":
        indices, located = indices.contiguous(), None
        if indices.ndim == 2:
            indices, located = indices.narrow(0, 0, 1).view(indices.shape[1]), indices
        return cls(indices, offsets.contiguous(), None if weights is None else weights.float().contiguous(), located)


class Sorted(NamedTuple):
    """Lookups sorted by table and row, as in `csrc/tbe/sorted.h`."""

    entries: Tensor  # int32 [lookups, 2]: the row, and where its gradient is. Raw entries have 4 columns.
    scales: Tensor  # fp32 [lookups], or [0] if all are 1.
    segments: Tensor  # int32 [tables, 2]: where a table's entries start, and how many it has.

    @property
    def raw(self) -> bool:
        """Whether they are only listed by table, and wait for their rows."""
        return self.entries.shape[1] == RAW_COLUMNS


class Gradient(NamedTuple):
    """The gradient of the tables, unreduced."""

    output_grad: Tensor
    lookups: Sorted
    factor: Tensor | None  # An fp32 scalar that multiplies it.


class Target(NamedTuple):
    """What a rule writes to. A norm has only a row state, which is its output."""

    rule: str
    weight: Tensor | None
    element_states: list[Tensor]
    row_state: Tensor | None
    settings: Tensor | None
    counters: Tensor | None
    stochastic: bool


class Cache(Protocol):
    """What a backend needs of a `RowCache`."""

    def fields(self) -> Fields: ...

    def empty(self) -> None: ...
