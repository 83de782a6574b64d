"""State dicts of the module and its optimizer."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from expecttest import assert_expected_inline
from safetensors.torch import load, save
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import opspack
from opspack import Table, TableBatchedEmbedding
from tests.tbe import plain

TABLES = [Table("user", 50, 8), Table("item", 9, 8)]


class Run:
    def __init__(self, device="cpu", name="PartialRowwiseAdam", tables=TABLES):
        self.device, self.rows = device, [table.rows for table in tables]
        embedding = TableBatchedEmbedding(tables, dtype=torch.float16, output_dtype=torch.float32)
        self.model = nn.ModuleDict({"embedding": embedding, "head": nn.Linear(8 * len(tables), 1)}).to(device)
        self.optimizer = getattr(opspack.optim, name)(self.model.parameters(), lr=0.05)

    def train(self, *seeds):
        for seed in seeds:
            torch.manual_seed(seed)
            self.model.head(self.model.embedding(*plain.draw(self.rows, 8, 5, self.device))).sin().sum().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def saved(self):
        file = io.BytesIO()
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], file)
        file.seek(0)
        return torch.load(file, weights_only=True, map_location="cpu")

    def load(self, saved):
        self.model.load_state_dict(saved[0])
        self.optimizer.load_state_dict(saved[1])
        return self


def assert_same(first, second):
    torch.testing.assert_close([first[0], first[1]["state"]], [second[0], second[1]["state"]], rtol=0, atol=0)
    assert first[1]["param_groups"] == second[1]["param_groups"]


def test_format():
    model, optimizer = Run().saved()
    entries = [*model.items(), *optimizer["state"][0].items()]
    assert_expected_inline(
        "\n".join(f"{key} {list(value.shape)} {value.dtype}" for key, value in entries),
        """\
embedding.tables.user.weight [50, 8] torch.float16
embedding.tables.item.weight [9, 8] torch.float16
head.weight [1, 16] torch.float32
head.bias [1] torch.float32
step [] torch.int64
seed [] torch.int64
tables.user.exp_avg [50, 8] torch.float32
tables.item.exp_avg [9, 8] torch.float32
tables.user.exp_avg_sq [50] torch.float32
tables.item.exp_avg_sq [9] torch.float32""",
    )
    assert model._metadata["embedding"]["version"] == optimizer["param_groups"][0]["format_version"] == 1


@pytest.mark.parametrize("name", ["RowwiseAdagrad", "PartialRowwiseAdam"])
def test_resume_bit_for_bit(device, name):
    unbroken = Run(device, name).train(1, 2)
    unbroken.optimizer.param_groups[0]["lr"] = 0.2
    resumed = Run(device, name).load(unbroken.saved())
    assert_same(resumed.train(3, 4).saved(), unbroken.train(3, 4).saved())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint(device, tmp_path):
    unbroken = Run(device).train(1, 2)
    unbroken.optimizer.param_groups[0]["lr"] = 0.2
    model, optimizer = get_state_dict(unbroken.model, unbroken.optimizer)
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path)
    resumed = Run(device)
    model, optimizer = get_state_dict(resumed.model, resumed.optimizer)
    dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path)
    set_state_dict(resumed.model, resumed.optimizer, model_state_dict=model, optim_state_dict=optimizer)
    assert_same(resumed.train(3).saved(), unbroken.train(3).saved())


@pytest.mark.gpu
def test_between_gpu_and_cpu():
    saved = Run("cuda").train(1).saved()
    on_cpu = Run().load(saved)
    assert_same(on_cpu.saved(), saved)
    assert_same(Run("cuda").load(on_cpu.train(2).saved()).saved(), on_cpu.saved())


def test_safetensors():
    run, other = Run(), Run()
    other.model.load_state_dict(load(save(run.model.state_dict())))
    assert torch.equal(other.model.embedding.weight, run.model.embedding.weight)


def test_copied_with_its_optimizer(device):
    run = Run(device).train(1)
    assert_same(copy.deepcopy(run).train(2).saved(), run.train(2).saved())


def test_tables_in_another_order():
    saved = Run().train(1).saved()
    assert_same(Run(tables=TABLES[::-1]).load(saved).saved(), saved)


def test_any_table_name():
    tables = [Table(name, 5, 8) for name in ("type", "items", "weight", "größe", "a b;c:d,%2C", "0")]
    run = Run(tables=tables).train(1)
    assert_same(Run(tables=tables).load(run.saved()).saved(), run.saved())
    keys = get_state_dict(run.model, run.optimizer)[0].keys()
    assert {f"embedding.tables.{table.name}.weight" for table in tables} < keys


def test_assign_on_meta():
    source = TableBatchedEmbedding(TABLES)
    target = TableBatchedEmbedding(TABLES, device="meta")
    target.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(target.weight, source.weight)


def test_own_tables_under_swapped_names():
    module = TableBatchedEmbedding([Table("a", 5, 4), Table("b", 5, 4)])
    state, before = module.state_dict(), module.weight.detach().clone()
    module.load_state_dict(dict(zip(state, reversed(state.values()), strict=True)))
    assert torch.equal(module.weight, before.roll(20))


def test_some_tables():
    module = TableBatchedEmbedding(TABLES)
    result = module.load_state_dict({"tables.item.weight": torch.ones(9, 8), "other": torch.ones(1)}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["tables.user.weight"], ["other"])
    assert (module.table("item") == 1).all()


def test_a_wrong_shape_changes_nothing():
    model, optimizer = Run(tables=[TABLES[0], Table("item", 10, 8)]).train(1).saved()
    run = Run()
    model |= {key: value for key, value in run.saved()[0].items() if key.startswith("head")}
    before = run.saved()
    with pytest.raises(
        RuntimeError, match=r"tables.item.weight must be a tensor of shape \[9, 8\], got shape \[10, 8\]"
    ):
        run.model.load_state_dict(model)
    with pytest.raises(ValueError, match=r"tables.item.exp_avg'\] must be a tensor of shape \[9, 8\]"):
        run.optimizer.load_state_dict(optimizer)
    assert_same(run.saved(), before)


def test_another_optimizers_state_is_refused():
    with pytest.raises(ValueError, match="load what RowwiseAdagrad saved"):
        Run(name="RowwiseAdagrad").load(Run().saved())


def test_a_later_format_is_refused():
    run = Run()
    model, optimizer = run.saved()
    model._metadata["embedding"]["version"] = optimizer["param_groups"][0]["format_version"] = 2
    with pytest.raises(RuntimeError, match=r"format version 2.*upgrade opspack"):
        run.model.load_state_dict(model)
    with pytest.raises(ValueError, match=r"format version 2.*upgrade opspack"):
        run.optimizer.load_state_dict(optimizer)
