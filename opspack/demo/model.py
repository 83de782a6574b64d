"""A small DLRM over three features: the user, the item, and a bag of the user's earlier items."""

from typing import Any

import torch
from torch import Tensor, nn

import opspack

DIM = 16


class PlainEmbedding(nn.Module):
    """What `EmbeddingDict` replaces: an `nn.EmbeddingBag` call for each feature."""

    def __init__(self, bags: dict[str, nn.EmbeddingBag]) -> None:
        super().__init__()
        self.bags = nn.ModuleDict(bags)

    def forward(self, features: dict[str, Any]) -> dict[str, Tensor]:
        history = features["history"]
        return {
            "user": self.bags["user"](features["user"][:, None]),
            "item": self.bags["item"](features["item"][:, None]),
            "history": self.bags["history"](history.values, history.offsets[:-1]),
        }


def make_embedding(users: int, items: int, plain: bool) -> nn.Module:
    """Either kind starts from the same weights. The item and the history share a table."""
    user, item = (nn.EmbeddingBag(rows, DIM, mode="mean") for rows in (users, items))
    for bag in user, item:
        nn.init.normal_(bag.weight, std=0.02)
    bags = {"user": user, "item": item, "history": item}
    return PlainEmbedding(bags) if plain else opspack.EmbeddingDict.from_modules(bags)


class DLRM(nn.Module):
    def __init__(self, users: int, items: int, plain: bool = False) -> None:
        super().__init__()
        self.bottom = nn.Sequential(nn.Linear(2, DIM), nn.ReLU(), nn.Linear(DIM, DIM))
        self.top = nn.Sequential(nn.Linear(4 * DIM + 16, 64), nn.ReLU(), nn.Linear(64, 1))
        self.embedding = make_embedding(users, items, plain)

    def forward(self, dense: Tensor, features: dict[str, Any]) -> Tensor:
        """The logit of a click for each sample."""
        joined = torch.cat([self.bottom(dense), *self.embedding(features).values()], 1)
        vectors = joined.view(-1, 4, DIM)
        dots = (vectors[:, :, None] * vectors[:, None]).sum(3)
        return self.top(torch.cat([joined, dots.flatten(1)], 1))[:, 0] + dots[:, 1, 2]
