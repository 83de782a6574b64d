"""Saving and loading dynamic tables, loading into changed tables, and resetting rows."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import opspack
from opspack import DynamicTable, Table, TableBatchedEmbedding
from tests.conftest import CUDA
from tests.dynamic import plain
from tests.dynamic.test_training import batches, churning, train


def stored(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=isinstance(value, dict))


def load_in_place(module, saved, folder):
    dcp.save(saved, checkpoint_id=folder, no_dist=True)
    dcp.load(module.state_dict(), checkpoint_id=folder, no_dist=True)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("way", ["state dict", "assign", "in place", "pickle", "deepcopy"])
def test_training_resumes_bit_for_bit(device, way, tmp_path):
    module, optimizer = churning(device, dtype=torch.bfloat16)
    steps = list(batches(device, 30))
    train(module, optimizer, steps[:15])
    if way in ("pickle", "deepcopy"):
        other, other_optimizer = (stored if way == "pickle" else copy.deepcopy)((module, optimizer))
        other.to(device)
    else:
        other, _ = churning("meta" if way == "assign" else device, dtype=torch.bfloat16)
        if way == "in place":
            load_in_place(other, module.state_dict(), tmp_path)
        else:
            other.load_state_dict(stored(module.state_dict()), assign=way == "assign")
        other_optimizer = opspack.optim.PartialRowwiseAdam(other.to(device).parameters())
        other_optimizer.load_state_dict(stored(optimizer.state_dict()))
    train(module, optimizer, steps[15:])
    train(other, other_optimizer, steps[15:])
    plain.assert_same_state(module, other)


def test_a_checkpoint_moves_between_backends(backend, monkeypatch):
    module, optimizer = churning(backend)
    steps = list(batches("cpu", 30))
    train(module, optimizer, [(batch.values.to(backend), batch.offsets.to(backend)) for batch in steps[:15]])
    monkeypatch.undo()
    opspack.runtime.plans.runner.forget()
    train(module.cpu(), optimizer, steps[15:])
    train(*(other := churning("cpu")), steps)
    plain.assert_same_state(module, other[0], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("made", ["before", "built", "copied"])
def test_a_load_in_inference_mode(device, made, in_place):
    module, optimizer = churning(device)
    train(module, optimizer, batches(device, 9))
    (ids, rows), other = module.entries("t"), churning(device)[0]
    with torch.inference_mode():
        other = {"before": lambda: other, "built": lambda: churning(device)[0], "copied": lambda: copy.deepcopy(other)}[
            made
        ]()
        if in_place:
            for key, entry in other.state_dict().items():
                entry.copy_(module.state_dict()[key])
        else:
            other.load_state_dict(module.state_dict())
        assert torch.equal(other.eval().lookup("t", ids), rows) and len(ids) > 3
        assert torch.equal(opspack.quantize(other, "fp32").lookup("t", ids), rows)


def test_casts_keep_the_ids_and_a_reset_drops_them(device):
    module, optimizer = churning(device)
    train(module, optimizer, batches(device, 9))
    ids, rows = module.entries("t")
    torch.testing.assert_close(module.type(torch.float16).to(device).entries("t"), (ids, rows.half()))
    module.reset_parameters()
    plain.assert_same_state(module, churning(device, dtype=torch.float16)[0])
    assert len(ids) > 3 and not module.eval().lookup("t", ids).any()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda saved: saved.pop("tables.t.records"), "load all three, or none"),
        (lambda saved: saved.pop("tables.t.weight"), "load all three, or none"),
        (lambda saved: saved["tables.t.records"][:2, 0].fill_(9), "gives the id 9 two rows"),
        (lambda saved: saved["tables.t.counters"].zero_(), "does not fit the table's counters"),
        (lambda saved: saved.update({"tables.t.records": saved["tables.t.records"].double()}), "must be torch.int64"),
    ],
)
def test_a_spoilt_checkpoint_changes_nothing(spoil, words):
    module, optimizer = churning("cpu")
    train(module, optimizer, batches("cpu", 9))
    spoil(saved := stored(module.state_dict()))
    with pytest.raises(RuntimeError, match=words):
        (other := churning("cpu")[0]).load_state_dict(saved, strict=False)
    plain.assert_same_state(other, churning("cpu")[0])


def test_other_tables_refuse_a_plain_load():
    saved = churning("cpu")[0].state_dict()
    with pytest.raises(RuntimeError, match="load it into a DynamicTable"):
        TableBatchedEmbedding([Table("t", 16, 4)]).load_state_dict(saved, strict=False)
    with pytest.raises(RuntimeError, match=r"or call opspack\.warm_start"):
        TableBatchedEmbedding([DynamicTable("t", 17, 4)]).load_state_dict(saved)


def model_of(device, *tables, **options):
    model = nn.ModuleDict({"emb": TableBatchedEmbedding(tables, **options), "head": nn.Linear(2, 2)}).to(device)
    ours = opspack.optim.PartialRowwiseAdam(model.emb.parameters(), 0.1)
    return model, opspack.optim.Combined(torch.optim.Adam(model.head.parameters()), ours)


def step(model, optimizer, **ids):
    rows = [model.emb.lookup(name, torch.tensor(own, device=model.emb.weight.device)) for name, own in ids.items()]
    torch.cat(rows).sin().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def states(model, optimizer, name):
    found = optimizer.state[model.emb.weight]
    return [found[f"tables.{name}.{part}"].clone() for part in ("exp_avg", "exp_avg_sq")]


@pytest.mark.parametrize(
    ("rows", "eviction", "kept"), [(9, "lru", [10, 11, 12, 13, 14]), (2, "lru", [11, 14]), (2, "lfu", [11, 13])]
)
def test_a_dynamic_table_loads_into_another_capacity(device, rows, eviction, kept):
    old = model_of(device, DynamicTable("t", 6, 2, init_scale=1))
    for ids in [10, 11, 12, 13], [13], [13, 11], [14, 11]:
        step(*old, t=ids)
    new = model_of(device, DynamicTable("t", rows, 2, init_scale=1, eviction=eviction, min_count=2))
    assert opspack.warm_start(new[0], stored(old[0].state_dict()), new[1], stored(old[1].state_dict())) == {
        "emb.tables.t.weight": "resized"
    }
    assert plain.owners(new[0].emb, "t") == kept
    for own in old, new:  # The state has come along if a further step agrees.
        step(*own, t=kept)
    ids, values = old[0].emb.entries("t")
    assert torch.equal(new[0].emb.entries("t")[1], values[torch.isin(ids, ids.new_tensor(kept))])
    step(*new, t=[77, 77])
    assert 77 in new[0].emb.entries("t")[0]


@pytest.mark.parametrize("options", [{}, {"location": "host", "cache_rows": 3}])
def test_ordinary_tables_grow_come_and_go(device, options):
    old = model_of(device, Table("gone", 3, 2), Table("grows", 4, 2), Table("stays", 2, 2))
    step(*old, gone=[0], grows=[1, 3], stays=[1])
    new = model_of(device, Table("stays", 2, 2), DynamicTable("ids", 3, 2), Table("grows", 7, 2), **options)
    before = new[0].emb.table("grows").clone().to(device)
    changes = opspack.warm_start(new[0], old[0].state_dict(), new[1], old[1].state_dict())
    assert changes == {
        f"emb.tables.{n}.weight": own for n, own in [("gone", "dropped"), ("ids", "added"), ("grows", "resized")]
    }
    assert torch.equal(new[0].head.weight, old[0].head.weight) and not states(*new, "grows")[1][4:].any()
    for own in old, new:
        step(*own, grows=[1, 2], stays=[0, 1])
    assert torch.equal(new[0].emb.table("grows").to(device), torch.cat([old[0].emb.table("grows"), before[4:]]))
    assert torch.equal(new[0].emb.table("stays").to(device), old[0].emb.table("stays"))


def test_a_warm_start_refuses_other_changes():
    model, optimizer = model_of("cpu", Table("t", 4, 2))
    saved = model.state_dict(), optimizer.state_dict()
    for table, words in (
        (Table("t", 3, 2), "may only gain rows"),
        (Table("t", 5, 3), "may only gain rows"),
        (DynamicTable("t", 4, 2), "lacks"),
    ):
        other, other_optimizer = model_of("cpu", table)
        before = copy.deepcopy(other)
        with pytest.raises(ValueError, match=words):
            opspack.warm_start(other, saved[0], other_optimizer, saved[1])
        plain.assert_same_state(other, before)
    with pytest.raises(ValueError, match="load what Adagrad saved"):
        opspack.warm_start(
            model,
            saved[0],
            opspack.optim.Combined(optimizer.optimizers[0], opspack.optim.Adagrad(model.emb.parameters())),
            saved[1],
        )
    with pytest.raises(ValueError, match="go together"):
        opspack.warm_start(model, saved[0], optimizer)


@pytest.mark.parametrize("options", [{}, {"location": "host", "cache_rows": 4}])
@pytest.mark.parametrize("backend", ["cpu", "emulated", CUDA], indirect=True)
def test_resetting_rows_marks_only_those(backend, options):
    device = backend
    given = torch.arange(10.0).view(5, 2)
    tables = DynamicTable("ids", 5, 2), Table("given", 5, 2, init=lambda own: own.copy_(given)), Table("drawn", 5, 2)
    model, optimizer = model_of(device, *tables, **options)
    step(model, optimizer, ids=[50, 60, 70], given=[0, 1, 2], drawn=[0, 1, 2])
    tracker, before = opspack.RowTracker(model.emb), {table.name: model.emb.entries(table.name)[1] for table in tables}
    for name, ids in ("ids", [60, 99, -1, 60]), ("given", [1]), ("drawn", [1, -1]):
        model.emb.reset_rows(name, torch.tensor(ids), optimizer)
        assert (model.emb.entries(name)[1] != before[name]).any(1).nonzero().tolist() == [[1]]
        assert [own.reshape(5, -1).any(1).tolist()[:3] for own in states(model, optimizer, name)] == [[1, 0, 1]] * 2
    changes = tracker.take()
    assert {name: own[0].tolist() for name, own in changes.items()} == {table.name: [1] for table in tables}
    assert torch.equal(changes["ids"][1].cpu()[0], plain.initial_row(tables[0], 60))
    assert torch.equal(model.emb.lookup("given", torch.tensor([1], device=device)).cpu(), given[1:2])
    with pytest.raises(IndexError, match="ids has 5, no row of table 'drawn'"):
        model.emb.reset_rows("drawn", torch.tensor([0, 5]))
    with pytest.raises(ValueError, match="optimizer must be the one"):
        model.emb.reset_rows("drawn", torch.tensor([0]), optimizer.optimizers[0])
    assert tracker.take() == {}
