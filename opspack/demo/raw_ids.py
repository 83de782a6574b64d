"""Feeds the demo's model hashed 64-bit ids, as a log would hold them, in place of row numbers."""

from typing import Any

import torch
from torch import Tensor

import opspack
from opspack.demo.data import Batch, Samples
from opspack.demo.model import DIM

_SPREAD = 0.02 * 3**0.5  # Uniform values within this vary as much as the ordinary tables' normal ones.


def hashed(numbers: Tensor) -> Tensor:
    """One to one."""
    for _ in range(2):
        numbers = (numbers + 1) * 0x2545F4914F6CDD1D
        numbers = numbers ^ (numbers >> 32 & 0xFFFFFFFF)
    return numbers


class RawSamples(Samples):
    """`kind` is `"dynamic"`, or `"folded"` to take the ids modulo the rows. `room` is the rows for each item."""

    def __init__(self, kind: str, room: float, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._kind, self._rows = kind, {"user": self.user_count, "item": max(round(room * self.item_count), 1)}

    def batch(self, samples: Tensor) -> Batch:
        batch = super().batch(samples)
        user, item, history = batch.features.values()
        history = history._replace(values=self._ids("item", history.values))
        features = {"user": self._ids("user", user), "item": self._ids("item", item), "history": history}
        return batch._replace(features=features)

    def _ids(self, table: str, numbers: Tensor) -> Tensor:
        """Only the items are folded, since only they may lack room."""
        if self._kind == "dynamic":
            return hashed(numbers)
        return hashed(numbers) % self._rows[table] if table == "item" else numbers

    def embedding(self, seed: int) -> opspack.EmbeddingDict:
        tables = [
            opspack.DynamicTable(name, rows, DIM, eviction="lfu", init_scale=_SPREAD, seed=seed % 2**64)
            if self._kind == "dynamic"
            else opspack.Table(name, rows, DIM, init=lambda table: torch.nn.init.uniform_(table, -_SPREAD, _SPREAD))
            for name, rows in self._rows.items()
        ]
        return opspack.EmbeddingDict(
            tables, {"user": "user", "item": "item", "history": opspack.Feature("item", "mean")}
        )
