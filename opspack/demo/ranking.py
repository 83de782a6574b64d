"""Trains the next-item model on all but each user's last item, and ranks that one among all items."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opspack import Jagged
from opspack.demo.next_item import LONGEST
from opspack.demo.ratings import Ratings
from opspack.demo.training import Run

NEGATIVES = 128
TOP = 10


def generate(seed: int, users: int = 1000, items: int = 500, longest: int = 100) -> Ratings:
    """Histories with a planted signal: half of the time, an item is followed by one of its own four successors."""
    generator = torch.Generator().manual_seed(seed)
    successors = torch.randint(items, (items, 4), generator=generator)
    walks = (torch.rand(longest, users, generator=generator).square() * items).long()
    for step, choices in enumerate(torch.randint(8, (longest - 1, users), generator=generator)):
        walks[step + 1] = successors[walks[step], choices % 4].where(choices < 4, walks[step + 1])
    lengths = 3 + torch.rand(users, generator=generator).square() * (longest - 3)
    times, owners = (torch.arange(longest)[:, None] < lengths).nonzero().T
    return Ratings(owners, walks[times, owners], torch.ones(len(times)), times)


class Batch(NamedTuple):
    history: Jagged
    candidates: Jagged  # For each of its rows, the next item and then random ones.


class Histories:
    """Each user's items in order of time, whatever the ratings. Only users with three or more take part."""

    def __init__(self, ratings: Ratings, device: torch.device) -> None:
        order = ratings.times.argsort(stable=True)
        self.items = ratings.items[order[ratings.users[order].argsort(stable=True)]]
        counts = ratings.users.bincount()
        self.lasts = counts.cumsum(0) - 1
        self.firsts = self.lasts + 1 - counts
        self.training = (counts >= 3).nonzero()[:, 0]
        self.item_count, self.device = int(self.items.max()) + 1, device

    def _rows(self, users: Tensor, ends: Tensor, most: int) -> tuple[Tensor, Tensor]:
        """The places of up to `most` of each user's items before `ends`, and their offsets."""
        lengths = (ends - self.firsts[users]).clamp(max=most)
        offsets = F.pad(lengths.cumsum(0), (1, 0))
        return (ends - offsets[1:]).repeat_interleave(lengths) + torch.arange(int(offsets[-1])), offsets

    def batch(self, users: Tensor) -> Batch:
        """The negatives follow from the users and their order, so a resumed run draws the same."""
        rows, offsets = self._rows(users, self.lasts[users] - 1, LONGEST)
        generator = torch.Generator().manual_seed(hash(tuple(users.tolist())))
        candidates = torch.randint(self.item_count, (len(rows), 1 + NEGATIVES), generator=generator)
        candidates[:, 0] = self.items[rows + 1]
        return Batch(*(Jagged(ids.to(self.device), offsets.to(self.device)) for ids in (self.items[rows], candidates)))

    def most_popular(self, history: Jagged) -> Tensor:
        """Scores each item by its count outside the held-out ones."""
        counts = self.items.bincount() - self.items[self.lasts[self.training]].bincount(minlength=self.item_count)
        return counts.float().expand(len(history.offsets) - 1, -1)

    @torch.no_grad()
    def rank(self, score: Callable[[Jagged], Tensor]) -> str:
        """The hit rate and NDCG of each user's last item, among the items that the user has not had before."""
        ranks = []
        for users in self.training.split(256):
            rows, offsets = self._rows(users, self.lasts[users], LONGEST)
            scores = score(Jagged(self.items[rows].to(self.device), offsets.to(self.device))).cpu()
            own = scores.gather(1, self.items[self.lasts[users], None])
            rivals = ~(scores < own)  # A tie or a NaN counts against it.
            had, offsets = self._rows(users, self.lasts[users] + 1, len(self.items))
            rivals[torch.repeat_interleave(offsets.diff()), self.items[had]] = False
            ranks.append(rivals.sum(1))
        rank = torch.cat(ranks)
        hits = (rank < TOP).double()
        return f"HR@{TOP} {hits.mean():.4f}, NDCG@{TOP} {(hits / (rank + 2).log2()).mean():.4f}"


class NextItemRun(Run):
    batch_size = 32

    @staticmethod
    def loss(model: nn.Module, *batch: Any) -> Tensor:
        result: Tensor = model(*batch)
        return result

    def report(self) -> str:
        result: str = self.samples.rank(self.model.scores)
        return result
