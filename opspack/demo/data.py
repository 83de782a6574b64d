"""Turns ratings into batches for the model, and makes up ratings where there is no file."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opspack import Jagged
from opspack.demo.ratings import Ratings

HISTORY = 32  # A bag holds at most this many of the user's earlier items.


def generate(seed: int, count: int = 200_000, users: int = 2000, items: int = 1000) -> Ratings:
    """Clicks with a planted signal: each user and item has a bias and four hidden factors."""
    generator = torch.Generator().manual_seed(seed)
    user = torch.randint(users, (count,), generator=generator)
    item = (torch.rand(count, generator=generator).square() * items).long()
    u, v = torch.randn(users, 5, generator=generator)[user], torch.randn(items, 5, generator=generator)[item]
    logits = u[:, 0] + v[:, 0] + (u[:, 1:] * v[:, 1:]).sum(1)
    return Ratings(user, item, logits.sigmoid().bernoulli(generator=generator), torch.arange(count))


class Batch(NamedTuple):
    dense: Tensor
    features: dict[str, Any]  # The "user", the "item", and the "history": a `Jagged` of the user's earlier items.
    clicks: Tensor


class Samples:
    """Ratings in order of user and time, so that a sample's history is the items just before it."""

    def __init__(self, ratings: Ratings, seed: int, device: torch.device) -> None:
        order = ratings.times.argsort(stable=True)
        order = order[ratings.users[order].argsort(stable=True)]
        self.users, self.items, self.clicks = (column[order] for column in ratings[:3])
        self.earlier = torch.arange(len(order)) - torch.searchsorted(self.users, self.users)
        self.user_count, self.item_count, self.device = int(self.users.max()) + 1, int(self.items.max()) + 1, device
        shuffled = torch.randperm(len(order), generator=torch.Generator().manual_seed(seed))
        self.held_out, self.training = shuffled[: len(order) // 10], shuffled[len(order) // 10 :]

    def batch(self, samples: Tensor) -> Batch:
        earlier = self.earlier[samples]
        lengths = earlier.clamp(max=HISTORY)
        ends = lengths.cumsum(0)
        history = self.items[(samples - ends).repeat_interleave(lengths) + torch.arange(int(ends[-1]))]
        dense = torch.stack([earlier.float().log1p() / 4, lengths / HISTORY], 1)
        tensors = dense, self.users[samples], self.items[samples], history, F.pad(ends, (1, 0)), self.clicks[samples]
        dense, user, item, history, offsets, clicks = (tensor.to(self.device) for tensor in tensors)
        return Batch(dense, {"user": user, "item": item, "history": Jagged(history, offsets)}, clicks)
