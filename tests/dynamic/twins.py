"""A module with dynamic tables that have room to spare, and an ordinary one that must train alike."""

import torch

import opspack
from opspack import DynamicTable, Table
from tests.dynamic import plain

COUNT = 40
RAW = torch.tensor([*map(plain.raw, range(COUNT)), -1])
"""The raw id for each row of the ordinary twin, and for -1."""


def ordinary(table):
    if not isinstance(table, DynamicTable):
        values = torch.randn(table.rows, table.dim, generator=torch.Generator().manual_seed(table.dim))
    else:
        values = torch.stack([plain.initial_row(table, id_) for id_ in RAW[:-1].tolist()])
    options = {"lr_scale": table.lr_scale, "trainable": table.trainable}
    return Table(table.name, COUNT, table.dim, init=lambda own: own.copy_(values), **options)


def build(tables, *arguments, kind=opspack.TableBatchedEmbedding, **options):
    """Ordinary tables among `tables` must have `COUNT` rows."""
    mixed = [table if isinstance(table, DynamicTable) else ordinary(table) for table in tables]
    twin_options = {name: value for name, value in options.items() if name not in ("location", "cache_rows")}
    return kind(mixed, *arguments, **options), kind([*map(ordinary, tables)], *arguments, **twin_options)


def tables(*dims):
    """The second is ordinary."""
    return [
        Table("t1", COUNT, dim) if number == 1 else DynamicTable(f"t{number}", 64, dim, init_scale=0.5)
        for number, dim in enumerate(dims)
    ]


def draw(module, batch=6, longest=5):
    """A batch for the dynamic module, and one for its twin. Some ids lie before and after all bags."""
    layout, device = module._layout, module.weight.device
    lengths = torch.randint(longest + 1, (len(layout.feature_tables), batch))
    offsets = torch.cat([torch.tensor([2]), lengths.flatten()]).cumsum(0)
    rows = torch.randint(-1, COUNT, (int(offsets[-1]) + 3,))
    ids = rows.clone()
    for feature, table in enumerate(layout.feature_tables):
        own = slice(offsets[feature * batch], offsets[(feature + 1) * batch])
        ids[own] = RAW[rows[own]] if table in layout.dynamic else rows[own]
    return (ids.to(device), offsets.to(device)), (rows.to(device), offsets.to(device))


def assert_same_rows(module, twin, **tolerance):
    for table in module.tables:
        rows = torch.arange(COUNT, device=module.weight.device)
        ids = RAW.to(rows.device)[rows] if isinstance(table, DynamicTable) else rows
        with torch.no_grad():
            torch.testing.assert_close(module.lookup(table.name, ids), twin.lookup(table.name, rows), **tolerance)


def train(pair, optimizers, steps=3, loss=lambda module, batch: module(*batch).square().mean(), after=None):
    for _ in range(steps):
        for module, optimizer, batch in zip(pair, optimizers, draw(pair[0]), strict=True):
            loss(module, batch).backward()
            if after:
                after(module)
            optimizer.step()
            optimizer.zero_grad()


def optimizers(pair, name="Adagrad", **options):
    return [getattr(opspack.optim, name)(module.parameters(), **{"lr": 0.1, **options}) for module in pair]
