"""A small model around a lookup, with opspack's tables or with a plain parameter, and what a program does to either."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

import opspack

ROWS, DIM, BATCH, LOOKUPS = (12, 5), 4, 3, 9
WIDTH = DIM * len(ROWS)
LOCATIONS = {"device": {}, "host": {"location": "host"}, "cached": {"location": "host", "cache_rows": 6}}


class PlainTables(nn.Module):
    """The same flat weight as the module's, looked up by `F.embedding_bag`."""

    def __init__(self, module):
        super().__init__()
        self.weight, self.split = nn.Parameter(module.weight.detach().cpu().clone()), module._layout.split

    def forward(self, indices, offsets):
        bounds = [offsets[feature * BATCH : (feature + 1) * BATCH + 1] for feature in range(len(ROWS))]
        bags = [
            F.embedding_bag(indices[own[0] : own[-1]], table, own - own[0], mode="sum", include_last_offset=True)
            for own, table in zip(bounds, self.split(self.weight), strict=True)
        ]
        return torch.cat(bags, 1)


# In most of these, autograd gives the lookup and a dense parameter the same memory as their gradient.
HEADS = {
    "alone": lambda m, batch: m.tables(*batch),
    "broadcast": lambda m, batch: m.tables(*batch).view(1, BATCH, WIDTH) + m.position.unsqueeze(0),
    "same shape": lambda m, batch: m.tables(*batch) + m.position,
    "slice": lambda m, batch: m.position[:BATCH] + m.tables(*batch),
    "cat": lambda m, batch: torch.cat([m.first, m.tables(*batch)]),
    "transposed": lambda m, batch: m.tables(*batch).t().flatten() + m.position.flatten(),
    "two lookups": lambda m, batch: m.tables(*batch) + m.position + m.tables(batch[0].flip(0) % min(ROWS), batch[1]),
}


@functools.cache
def compiled(head, **options):
    return torch.compile(HEADS[head], fullgraph=True, **options)


class Model(nn.Module):
    def __init__(self, tables, device):
        super().__init__()
        self.tables = tables
        self.position = nn.Parameter(torch.linspace(-1, 1, BATCH * WIDTH, device=device).view(BATCH, WIDTH))
        self.first = nn.Parameter(torch.linspace(0, 1, WIDTH, device=device).view(1, WIDTH))


def draw_batch(seed):
    generator = torch.Generator().manual_seed(seed)
    offsets = torch.randint(LOOKUPS + 1, (len(ROWS) * BATCH + 1,), generator=generator).sort().values
    offsets[0], offsets[-1] = 0, LOOKUPS
    rows = torch.where(torch.arange(LOOKUPS) < offsets[BATCH], *ROWS)
    return torch.randint(1000, (LOOKUPS,), generator=generator) % rows, offsets


class Trainer:
    """A model, its optimizer and its scaler."""

    def __init__(self, tables, optimizers, rule, scaled):
        self.device = tables.weight.device.type
        self.model = Model(tables, self.device)
        options = {"eps": 0.5} if rule == "Adagrad" else {}
        self.optimizer = getattr(optimizers, rule)(self.model.parameters(), lr=0.125, **options)
        self.scaler = torch.amp.GradScaler(self.device, init_scale=4, growth_interval=3, enabled=scaled)
        self.scaler.scale(torch.zeros((), device=self.device))  # It makes its scale at first use.
        self.view = None

    @classmethod
    def of_opspack(cls, device, location, rule, scaled):
        tables = [opspack.Table(f"t{number}", rows, DIM) for number, rows in enumerate(ROWS)]
        module = opspack.TableBatchedEmbedding(tables, device=device, **LOCATIONS[location])
        return cls(module, opspack.optim, rule, scaled)

    @classmethod
    def plain(cls, other, rule, scaled):
        return cls(PlainTables(other.model.tables), torch.optim, rule, scaled)

    @property
    def grad(self):
        return self.model.tables.weight.grad

    def batch(self, seed):
        return tuple(tensor.to(self.device) for tensor in draw_batch(seed))

    def loss(self, head, batch):
        return self.scaler.scale(head(self.model, batch).sin().sum())

    def backward(self, head, batch):
        self.loss(head, batch).backward()

    def clip(self, order=2):
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.5, order)

    def step(self, clip=False):
        if all(parameter.grad is None for parameter in self.model.parameters()):
            return  # A scaler refuses that.
        if clip:
            self.scaler.unscale_(self.optimizer)
            self.clip()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def values(self):
        tables = self.model.tables
        if isinstance(tables, PlainTables):
            stored = tables.split(tables.weight)
        else:
            stored = [tables.table(table.name) for table in tables.tables]
        return [tensor.detach().cpu() for tensor in (*stored, self.model.position, self.model.first)]


def assert_same(ours, plain):
    torch.testing.assert_close(ours.values(), plain.values(), rtol=1e-3, atol=1e-4)
