"""A model that attends from the item to each of the user's earlier items, with no padding."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import opspack
from opspack import jagged
from opspack.demo.data import HISTORY
from opspack.demo.model import DIM

HEADS = 4


class PlainRows(nn.Module):
    """What `TableBatchedEmbedding(pooling="none")` replaces."""

    def __init__(self, user: nn.EmbeddingBag, item: nn.EmbeddingBag) -> None:
        super().__init__()
        self.user, self.item = user.weight, item.weight

    def forward(self, indices: Tensor, offsets: Tensor) -> Tensor:
        size = (offsets.shape[0] - 1) // 3
        return torch.cat([F.embedding(indices[:size], self.user), F.embedding(indices[size:], self.item)])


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
        user, item = (nn.EmbeddingBag(rows, DIM) for rows in (users, items))
        for bag in user, item:
            nn.init.normal_(bag.weight, std=0.02)
        bags = {"user": user, "item": item, "history": item}
        self.embedding = (
            PlainRows(user, item) if plain else opspack.TableBatchedEmbedding.from_embedding_bags(bags, pooling="none")
        )

    def forward(self, dense: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
        """The logit of a click for each sample."""
        size, rows = dense.shape[0], self.embedding(indices, offsets)
        user, item, history = rows.split([size, size, rows.shape[0] - 2 * size])
        interests = self.attend(history, offsets[2 * size :] - 2 * size, self.query(item).view(size, DIM, HEADS))
        vectors = torch.stack([self.bottom(dense), user, item], 1)
        dots = (vectors[:, :, None] * torch.cat([vectors, interests], 1)[:, None]).sum(3)
        return self.top(torch.cat([vectors.flatten(1), dots.flatten(1)], 1))[:, 0] + dots[:, 1, 2]
