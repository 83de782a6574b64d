"""A small recommender on opspack, and its twin on a plain dense table."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import opspack

ROWS, DIM = 50, 8


def draw(seed, device="cpu", size=6, longest=5):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(longest + 1, (size,), generator=generator)
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    ids = torch.randint(ROWS, (int(offsets[-1]),), generator=generator)
    weights, labels = torch.rand(len(ids), generator=generator), torch.rand(size, generator=generator)
    return opspack.Jagged(ids.to(device), offsets.to(device), weights.to(device)), labels.to(device)


class Model(nn.Module):
    def __init__(self, tables, head):
        super().__init__()
        self.tables, self.head, self.temperature = tables, head, 1.0

    def forward(self, bags, labels):
        return F.mse_loss(self.head(self.tables(*bags))[:, 0] / self.temperature, labels)


def twins(device, **options):
    tables = opspack.TableBatchedEmbedding([opspack.Table("item", ROWS, DIM)], device=device, **options)
    dense = nn.EmbeddingBag(ROWS, DIM, mode="sum", include_last_offset=True, device=device)
    dense.weight.data.copy_(tables.table("item"))
    head = nn.Sequential(nn.Linear(DIM, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1)).to(device)
    return Model(tables, head), Model(dense, copy.deepcopy(head))


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, check_device=False)


def assert_same(ours, dense):
    close(ours.tables.table("item"), dense.tables.weight)
    close(ours.head.state_dict(), dense.head.state_dict())
