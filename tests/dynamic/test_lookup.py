"""With room to spare, a dynamic table looks up and trains as an ordinary one does."""

import pytest
import torch

import opspack
from opspack import DynamicTable, EmbeddingDict, Feature, Jagged, Table
from opspack.runtime import cuda, nvrtc
from opspack.runtime.plans import recorder
from opspack.runtime.sources import Source
from tests import emulator
from tests.dynamic import twins
from tests.dynamic.twins import COUNT, RAW

CASES = {
    "sum": ((8, 3, 264), {"kernel": "v1"}, True),
    "mean": ((16, 8, 40), {"kernel": "v2", "pooling": "mean", "dtype": torch.float16}, False),
    "none": ((12, 12, 12), {"pooling": "none", "dtype": torch.bfloat16}, False),
}


@pytest.mark.parametrize("case", CASES)
def test_training_equals_an_ordinary_tables(backend, case):
    dims, options, weighted = CASES[case]
    pair = twins.build(twins.tables(*dims), [2, 0, 1, 0], device=backend, **options)
    optimizers = twins.optimizers(pair, "RowwiseAdagrad", stochastic_rounding=False)
    for _ in range(3):
        results, batches = [], [twins.draw(pair[0]) for _ in range(2)]
        factors = [torch.rand(len(batch[0][0]), device=backend) for batch in batches]
        for side, (module, optimizer) in enumerate(zip(pair, optimizers, strict=True)):
            weights = [own.clone().requires_grad_() if weighted else None for own in factors]
            outputs = [module(*batch[side], own) for batch, own in zip(batches, weights, strict=True)]
            for output in outputs:
                output.float().square().sum().backward()
            norm = torch.nn.utils.clip_grad_norm_(module.parameters(), 2.0)
            optimizer.step()
            optimizer.zero_grad()
            results.append([outputs, norm, [own.grad for own in weights if weighted]])
        torch.testing.assert_close(*results)
    twins.assert_same_rows(*pair)


FEATURES = {
    "one": "t0",
    "bag": Feature("t2", "mean"),
    "plain": Feature("t1", padding_idx=3),
    "row": Feature("t0", "none"),
    "plain_row": Feature("t1", "none", padding_idx=3),
}


def by_name(device):
    rows = {name: torch.randint(-1, COUNT, (5, 3)) for name in FEATURES}
    offsets = torch.tensor([1, 3, 3, 7, 8, 13], device=device)
    batches = [{name: own if "plain" in name else RAW[own] for name, own in rows.items()}, rows]
    batches = [{name: own.to(device) for name, own in batch.items()} for batch in batches]
    return [{**batch, "one": batch["one"][:, 0], "bag": Jagged(batch["bag"].flatten(), offsets)} for batch in batches]


def test_features_by_name(backend):
    pair = twins.build(twins.tables(4, 4, 8), FEATURES, kind=EmbeddingDict, device=backend)
    optimizers = twins.optimizers(pair)
    for _ in range(3):
        results = [module(batch) for module, batch in zip(pair, by_name(backend), strict=True)]
        torch.testing.assert_close(*results)
        for outputs, optimizer in zip(results, optimizers, strict=True):
            sum(output.square().sum() for output in outputs.values()).backward()
            optimizer.step()
            optimizer.zero_grad()
    twins.assert_same_rows(*pair)


def test_lookup_and_dot_add_to_the_gradient(device):
    pair = twins.build(twins.tables(4, 4, 8), device=device)
    rows = torch.randint(COUNT, (3, 5), device=device)

    def loss(module, batch):
        ids = RAW.to(device)[rows] if module is pair[0] else rows
        scores = module.dot("t2", module.lookup("t2", ids[:, 0]), ids)
        others = module.lookup("t0", ids).exp().sum() + module.matrix("t1").sin().sum()
        return module(*batch).square().sum() + scores.square().sum() + others

    twins.train(pair, twins.optimizers(pair), loss=loss)
    twins.assert_same_rows(*pair)


def test_bad_ids_and_offsets_are_still_refused(backend):
    module = twins.build(twins.tables(4, 4), device=backend)[0]
    with pytest.raises(IndexError, match=r"indices\[1\] = 1099511627776 is no row of table 't1'"):
        module(torch.tensor([2**40, 2**40], device=backend), torch.tensor([0, 1, 2], device=backend))
        opspack.check()
    with pytest.raises(ValueError, match=r"offsets\[1\] = 9"):
        module(torch.tensor([1, 1], device=backend), torch.tensor([0, 9, 2], device=backend))
        opspack.check()
    with pytest.raises(ValueError, match=r"indices must have shape \[any\]"):
        module(torch.zeros(3, 2, dtype=torch.int32, device=backend), torch.tensor([0, 1, 2], device=backend))


def test_int32_ids_are_the_same_ids(device):
    module = opspack.TableBatchedEmbedding([DynamicTable("t", 4, 4)], device=device)
    ids, offsets = torch.tensor([-(2**31), -2, 2**31 - 1, -1], device=device), torch.arange(5, device=device)
    assert torch.equal(module(ids.int(), offsets.int()), module(ids, offsets))


def test_a_frozen_dynamic_table_admits_nothing(device):
    module = opspack.TableBatchedEmbedding([DynamicTable("a", 4, 2, trainable=False), DynamicTable("b", 4, 2)])
    optimizer = opspack.optim.Adam(module.to(device).parameters())
    output = module(torch.tensor([5, 6], device=device), torch.arange(3, device=device))
    output.sum().backward()
    optimizer.step()
    assert not output[:, :2].any() and [module.entries(name)[0].tolist() for name in "ab"] == [[], [6]]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"eviction": "fifo"}, ValueError, "eviction of table 't' must be 'lru' or 'lfu', got 'fifo'"),
        ({"ttl": 0}, ValueError, "ttl of table 't' must be from 1"),
        ({"ttl": 1.5}, TypeError, "ttl of table 't' must be an int"),
        ({"min_count": 256}, ValueError, "min_count of table 't' must be from 1 to 255"),
        ({"seed": -1}, ValueError, "seed of table 't' must be from 0"),
        ({"init_scale": float("nan")}, ValueError, "init_scale of table 't'"),
        ({"init": torch.nn.init.normal_}, ValueError, "use init_scale"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words):
        DynamicTable("t", 4, 4, **options)


def test_what_needs_row_numbers_is_refused():
    table = DynamicTable("t", 4, 4, ttl=7, min_count=2, eviction="lfu", init_scale=0.3, seed=2**63, lr_scale=2)
    module = opspack.TableBatchedEmbedding([table, Table("plain", 3, 4)])
    assert module.tables[0] == table
    with pytest.raises(NotImplementedError, match="'t' is dynamic, and has no matrix"):
        module.matrix("t")
    with pytest.raises(ValueError, match="pad with the id -1"):
        EmbeddingDict([table], {"f": Feature("t", padding_idx=0)})
    with pytest.raises(ValueError, match="'plain' is no DynamicTable"):
        module.id_stats("plain")


@pytest.mark.parametrize("options", [{}, {"eviction": "lfu", "ttl": 9, "min_count": 2}])
def test_a_map_takes_under_32_bytes_a_row(options):
    module = opspack.TableBatchedEmbedding([DynamicTable("t", 2**25, 128, **options)], device="meta")
    assert 16 < sum(buffer.nbytes for buffer in module.buffers()) / 2**25 < 32


def test_every_launcher_has_plans(device):
    pair = twins.build(twins.tables(4, 4), device=device)
    twins.train(pair, twins.optimizers(pair), 6, after=lambda own: torch.nn.utils.clip_grad_norm_(own.weight, 1))
    assert not recorder.oversights
    assert all(recorder.recorded[f"opspack.tbe.dynamic.ops.{name}"] for name in ("_find_rows", "admit_", "_start_rows"))


@pytest.mark.skipif(not emulator.has_nvrtc(), reason="needs NVRTC")
@pytest.mark.parametrize(("architecture", "case"), [(75, "sum"), (90, "mean"), (120, "none")])
def test_kernels_compile(monkeypatch, architecture, case):
    built = set()

    def compile_only(device, path, name, fields, **defines):
        if "dynamic" in path or any(map(defines.get, ("FRESH", "SOURCED", "RAW"))):
            assert name.encode() in nvrtc.binary(Source.of(path, defines, fields), architecture).read_bytes()
            built.add(name.removeprefix("dynamic_"))
        return lambda *fields: None

    emulator.install(monkeypatch)
    monkeypatch.setattr(cuda, "load_kernel", compile_only)
    dims, options, weighted = CASES[case]
    module = twins.build(twins.tables(*dims), **options)[0]
    for _ in range(2):
        ids, offsets = twins.draw(module, 3000)[0]
        module(ids, offsets, torch.ones(len(ids), requires_grad=True) if weighted else None).sum().backward()
    opspack.optim.Adam(module.parameters()).step()
    module.load_state_dict(module.state_dict())
    assert built >= {"find", "list", "touch", "follow", "start", "assign", "tbe_merge", "tbe_sort_keys"}
