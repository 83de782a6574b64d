"""A model that predicts each user's next item: HSTU's layers, one table for inputs and outputs, and no padding."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import opspack
from opspack import Jagged

DIM, HEADS, LAYERS = 64, 2, 2
LONGEST = 200  # A history holds at most this many of the user's latest items.


def attend(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, activation: str, divisor: float) -> Tensor:
    return opspack.jagged_attention(q, k, v, offsets, activation=activation, divisor=divisor, max_length=LONGEST)


def attend_padded(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, activation: str, divisor: float) -> Tensor:
    """The same in plain PyTorch. The causal mask hides the padding, since that comes last."""
    rows = (offsets[:-1, None] + torch.arange(LONGEST, device=q.device)).clamp(max=len(q) - 1)
    queries, keys, values = (x[rows].transpose(1, 2) for x in (q, k, v))
    if activation == "softmax":
        padded = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
    else:
        padded = F.silu(queries @ keys.mT * q.shape[2] ** -0.5).tril() @ values
    users, positions = _locate(offsets, len(q))
    return padded[users, :, positions] / divisor


def _locate(offsets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's history and position, in plain PyTorch."""
    rows = torch.arange(count, device=offsets.device)
    users = torch.bucketize(rows, offsets, right=True) - 1
    return users, rows - offsets[users]


class PlainItems(nn.Module):
    """What `EmbeddingDict` replaces."""

    def __init__(self, items: nn.Embedding) -> None:
        super().__init__()
        self.weight = items.weight

    def lookup(self, name: str, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)

    def dot(self, name: str, queries: Tensor, ids: Tensor) -> Tensor:
        return (self.lookup(name, ids) * queries[:, None]).sum(2)

    def matrix(self, name: str) -> Tensor:
        return self.weight


class Layer(nn.Module):
    def __init__(self, activation: str, plain: bool) -> None:
        super().__init__()
        self.inner, self.outer = nn.Linear(DIM, 4 * DIM), nn.Linear(DIM, DIM)
        self.activation, self.attend = activation, attend_padded if plain else attend

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        gate, v, q, k = F.silu(self.inner(F.layer_norm(x, [DIM]))).view(-1, 4, HEADS, DIM // HEADS).unbind(1)
        attended = self.attend(q, k, v, offsets, self.activation, LONGEST if self.activation == "silu" else 1)
        return x + self.outer(gate.flatten(1) * F.layer_norm(attended.flatten(1), [DIM]))


class NextItemModel(nn.Module):
    def __init__(self, items: int, activation: str = "silu", plain: bool = False) -> None:
        super().__init__()
        table, self.plain = nn.Embedding(items, DIM), plain
        nn.init.normal_(table.weight, std=0.02)
        self.positions = nn.Parameter(torch.randn(LONGEST, DIM) * 0.02)
        # They are named for the activation, so that the other's checkpoint is refused.
        self.layers = nn.ModuleDict({f"{activation}{number}": Layer(activation, plain) for number in range(LAYERS)})
        self.embedding = PlainItems(table) if plain else opspack.EmbeddingDict.from_modules({"item": table})

    def encode(self, history: Jagged) -> Tensor:
        """For each row, a query for the item after it."""
        items, offsets, _ = history
        positions = _locate(offsets, len(items))[1] if self.plain else opspack.offsets_range(offsets[:-1], len(items))
        if not self.plain:  # `graphed` adds rows, which must train no item.
            items = items.where(torch.arange(len(items), device=items.device) < offsets[-1], -1)
        x = self.embedding.lookup("item", items) * DIM**0.5 + F.embedding(
            positions.clamp(max=LONGEST - 1), self.positions
        )
        for layer in self.layers.values():
            x = layer(x, offsets)
        return F.layer_norm(x, [DIM])

    def forward(self, history: Jagged, candidates: Jagged) -> Tensor:
        """The sampled softmax's loss. Each row's first candidate is the true next item."""
        ids, count = candidates.values, history.offsets[-1]
        live = torch.arange(len(ids), device=ids.device) < count  # `graphed` adds rows.
        scores = self.embedding.dot("item", self.encode(history), ids if self.plain else ids.where(live[:, None], -1))
        return ((scores.logsumexp(1) - scores[:, 0]) * live).sum() / count

    def scores(self, history: Jagged) -> Tensor:
        """`[users, items]`, for the item after each whole history."""
        return self.encode(history)[history.offsets[1:] - 1] @ self.embedding.matrix("item").T
