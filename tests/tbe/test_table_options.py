"""A `Table`'s `init`, `lr_scale` and `trainable`."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn

import opspack
from opspack import EmbeddingDict, Feature, Table, TableBatchedEmbedding
from tests.tbe import by_name, plain

TABLES = [
    Table("a", 9, 6, trainable=False),
    Table("b", 7, 8, lr_scale=0.25),
    Table("c", 5, 3),
    Table("d", 4, 8, trainable=False),
]
ROWS = [table.rows for table in TABLES]


def build(tables=TABLES, **options):
    module = TableBatchedEmbedding(tables, **options)
    for table in tables:
        module.table(table.name).copy_(torch.arange(table.rows * table.dim).sin().view(table.rows, table.dim))
    return module


def check_training(device, name, dense=False, tables=TABLES, **options):
    """Each trainable table must go the way of a module of its own, at its own rate."""
    module, make = build(tables, device=device, **options), getattr(opspack.optim, name)
    alone = [build([replace(table, lr_scale=1, trainable=True)], device=device) for table in tables]
    optimizers = [make(module.parameters(), lr=0.1, weight_decay=0.1)]
    optimizers += [
        make(own.parameters(), lr=0.1 * t.lr_scale, weight_decay=0.1)
        for own, t in zip(alone, tables, strict=True)
        if t.trainable
    ]
    for _ in range(3):
        indices, offsets = plain.draw(ROWS, 4, 3, device)
        module(indices, offsets).sin().sum().backward()
        sum(own(indices, offsets[4 * n : 4 * n + 5]).sin().sum() for n, own in enumerate(alone)).backward()
        for own, actual, table in zip(alone, plain.dense_grads(module), tables, strict=True):
            torch.testing.assert_close(actual, plain.dense_grads(own)[0] * table.trainable)
        if dense:
            module.weight.grad = module.weight.grad.to_dense()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    for own, table in zip(alone, tables, strict=True):
        torch.testing.assert_close(module.table(table.name).cpu(), own.table(table.name).cpu())


@pytest.mark.parametrize("name", ["RowwiseAdagrad", "Adam"])
def test_rates_and_frozen_tables(backend, name):
    check_training(backend, name)


def test_with_a_dense_gradient():
    check_training("cpu", "PartialRowwiseAdam", dense=True)


@pytest.mark.parametrize("tables", [TABLES, [replace(table, dim=8) for table in TABLES]], ids=["mixed", "one dim"])
def test_with_a_row_cache(device, tables):
    check_training(device, "PartialRowwiseAdam", tables=tables, location="host", cache_rows=11)


def test_a_frozen_table_has_no_state_and_is_not_sorted(backend):
    module = build(device=backend)
    optimizer = opspack.optim.PartialRowwiseAdam(module.parameters())
    state = optimizer.state_dict()["state"][0]
    assert {key.split(".")[1] for key in state if key.startswith("tables.")} == {"b", "c"}
    assert sum(value.numel() for key, value in state.items() if key.startswith("tables.")) == 7 * 9 + 5 * 4
    optimizer.load_state_dict(optimizer.state_dict())
    module(*plain.draw(ROWS, 2, 0, backend, [[1, 2]] * 4)).sum().backward()
    assert module.weight.grad._contents.read().parts[0].lookups[2][:, 1].tolist() == [0, 3, 3, 0]
    assert not module.matrix("a").requires_grad


def test_features_of_frozen_tables(backend):
    features = {
        "a": "a",
        "b": "b",
        "rows of a": Feature("a", "none"),
        "d": Feature("d", "none"),
        "rows of b": Feature("b", "none"),
    }
    module = by_name.build(backend, TABLES, features)
    by_name.check(module, by_name.draw(module, forms=["weighted"]))


@pytest.mark.parametrize("options", [{}, {"location": "host", "cache_rows": 3}])
def test_a_module_of_frozen_tables(options):
    module = build([replace(table, trainable=False) for table in TABLES], **options)
    before, optimizer = module.weight.clone(), opspack.optim.PartialRowwiseAdam(module.parameters(), weight_decay=1)
    assert not module(*plain.draw(ROWS, 2, 3)).requires_grad
    module.requires_grad_()(*plain.draw(ROWS, 2, 3)).sum().backward()
    optimizer.step(), module.flush()
    assert torch.equal(module.weight, before)


def test_stock_optimizers_honour_the_options_or_refuse():
    frozen = [replace(table, lr_scale=1) for table in TABLES]
    for tables, decay, message in (TABLES, 0, "SGD would ignore lr_scale=0.25 of table 'b'"), (frozen, 1, "decay.*'a'"):
        module = build(tables)
        module(*plain.draw(ROWS, 2, 3)).sum().backward()
        with pytest.raises(NotImplementedError, match=message):
            torch.optim.SGD(module.parameters(), weight_decay=decay).step()
    before = copy.deepcopy(module)
    for regularised in False, True:
        module.zero_grad()
        (module(*plain.draw(ROWS, 2, 3)).sum() + (module.weight.sum() if regularised else 0)).backward()
        torch.optim.Adam(module.parameters()).step()
    assert [torch.equal(module.table(name), before.table(name)) for name in "abcd"] == [True, False, False, True]


def test_combined_and_compiled_optimizers():
    module, other = build(), nn.Parameter(torch.ones(2))
    (module.matrix("b").sum() + other.sum()).backward()
    before, stock = module.table("b").clone(), torch.optim.SGD([other], lr=1)
    opspack.optim.Combined(opspack.optim.SGD(module.parameters(), lr=1), stock).step()
    torch.testing.assert_close(module.table("b"), before - 0.25)
    torch.compile(stock.step, backend="eager")()
    assert other.tolist() == [-1, -1]
    with pytest.raises(NotImplementedError, match="would ignore lr_scale"):
        torch.compile(torch.optim.SGD(module.parameters()).step, backend="eager")()


def test_init_fills_a_table_and_refills_it():
    values = torch.randn(4, 2)
    tables = [Table("a", 4, 2, init=lambda table: table.copy_(values)), Table("b", 3, 2, init=nn.init.ones_)]
    module = EmbeddingDict(tables, {"a": Feature("a", padding_idx=0)}, device="meta").to_empty(device="cpu")
    for own in module, copy.deepcopy(module), TableBatchedEmbedding(module.tables, location="host"):
        own.table("a").zero_()
        own.reset_parameters()
        assert torch.equal(own.table("a"), values) and own.table("b").sum() == 6
    unpickled = pickle.loads(pickle.dumps(module))
    with pytest.raises(RuntimeError, match="init of table 'a' could not be pickled"):
        unpickled.reset_parameters()
    assert torch.equal(unpickled.table("a"), values)
    pickle.loads(pickle.dumps(TableBatchedEmbedding(tables[1]))).reset_parameters()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": torch.ones(3, 2)}, "init of table 'a' must be a function"),
        ({"init": torch.randn_like}, "init of table 'a' returned a new tensor"),
        ({"lr_scale": -1}, "lr_scale of table 'a' must be a number"),
        ({"lr_scale": float("nan")}, "lr_scale of table 'a' must be a number"),
        ({"lr_scale": "1"}, "lr_scale of table 'a' must be a number"),
        ({"trainable": "no"}, "trainable of table 'a' must be True or False"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TableBatchedEmbedding([Table("a", 3, 2, **options)])
