"""A model that attends from the item to each of the user's earlier items, with no padding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import opspack
from opspack import jagged
from opspack.demo.data import HISTORY
from opspack.demo.model import DIM

HEADS = 4


class PlainRows(nn.Module):
    """What `EmbeddingDict` replaces."""

    def __init__(self, user: nn.Embedding, item: nn.Embedding) -> None:
        super().__init__()
        self.user, self.item = user.weight, item.weight

    def forward(self, features: dict[str, Any]) -> dict[str, Tensor]:
        user, item = F.embedding(features["user"], self.user), F.embedding(features["item"], self.item)
        return {"user": user, "item": item, "history": F.embedding(features["history"].values, self.item)}


def attend(history: Tensor, offsets: Tensor, queries: Tensor) -> Tensor:
    """From `[total, DIM]` and `[batch, DIM, HEADS]` to `[batch, HEADS, DIM]`. An empty history gives 0."""
    weights = jagged.jagged_softmax(jagged.jagged_dense_bmm(history, offsets, queries), offsets, HISTORY)
    return jagged.jagged_jagged_bmm(weights, history, offsets, HISTORY)


def attend_padded(history: Tensor, offsets: Tensor, queries: Tensor) -> Tensor:
    """The same in plain PyTorch, with every history padded to the longest."""
    rows = offsets[:-1, None] + torch.arange(HISTORY, device=offsets.device)
    held = (rows < offsets[1:, None])[..., None]
    padded = F.pad(history, (0, 0, 0, HISTORY))[rows] * held
    return (padded @ queries).masked_fill(~held, -1e30).softmax(1).mT @ padded


class SequenceModel(nn.Module):
    def __init__(self, users: int, items: int, plain: bool = False) -> None:
        super().__init__()
        self.query = nn.Linear(DIM, DIM * HEADS)
        self.bottom = nn.Sequential(nn.Linear(2, DIM), nn.ReLU(), nn.Linear(DIM, DIM))
        self.top = nn.Sequential(nn.Linear(3 * DIM + 3 * (3 + HEADS), 64), nn.ReLU(), nn.Linear(64, 1))
        self.attend = attend_padded if plain else attend
        user, item = (nn.Embedding(rows, DIM) for rows in (users, items))
        for table in user, item:
            nn.init.normal_(table.weight, std=0.02)
        modules = {"user": user, "item": item, "history": item}
        self.embedding = PlainRows(user, item) if plain else opspack.EmbeddingDict.from_modules(modules)

    def forward(self, dense: Tensor, features: dict[str, Any]) -> Tensor:
        """The logit of a click for each sample."""
        user, item, history = self.embedding(features).values()
        interests = self.attend(history, features["history"].offsets, self.query(item).view(-1, DIM, HEADS))
        vectors = torch.stack([self.bottom(dense), user, item], 1)
        dots = (vectors[:, :, None] * torch.cat([vectors, interests], 1)[:, None]).sum(3)
        return self.top(torch.cat([vectors.flatten(1), dots.flatten(1)], 1))[:, 0] + dots[:, 1, 2]
