"""Admission, eviction and expiry against a plain model, on streams that fill and churn the table."""

import random
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opspack
from opspack import DynamicTable, Table
from opspack.runtime import dispatch
from tests.dynamic import plain

pytestmark = pytest.mark.filterwarnings("ignore:a step had more distinct ids")

POLICIES = {
    "lru": {},
    "lfu": {"eviction": "lfu"},
    "ttl": {"ttl": 3},
    "min_count": {"min_count": 3},
    "all": {"eviction": "lfu", "ttl": 5, "min_count": 2},
}


def build(tables, device, **options):
    module = opspack.TableBatchedEmbedding(tables, pooling="none", device=device, **options)
    return module, opspack.optim.Adagrad(module.parameters(), lr=0.5, eps=1e-10, initial_accumulator_value=0.25)


def look_up(module, *features):
    ids = torch.tensor([id_ for own in features for id_ in own], dtype=torch.int64)
    offsets = torch.tensor([0, *map(len, features)]).cumsum(0)
    return module(ids.to(module.weight.device), offsets.to(module.weight.device))


def step(module, optimizer, *features):
    look_up(module, *features).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("policy", POLICIES)
def test_training_follows_the_model(backend, policy):
    table = DynamicTable("t", 24, 4, **POLICIES[policy])
    (module, optimizer), model = build([table], backend), plain.Trained(table, 0.5, 0.25)
    for ids in plain.stream(random.Random(1), 60, 50, 60, drift=2):
        output, grad = look_up(module, ids), torch.randint(-4, 5, (len(ids), 4)) / 4
        torch.testing.assert_close(output.cpu(), model.read(ids))
        output.backward(grad.to(backend))
        optimizer.step()
        optimizer.zero_grad()
        model.train(ids, grad)
        plain.assert_same_map(module, model)
    ids, rows = module.entries("t")
    assert ids.tolist() == model.residents()
    torch.testing.assert_close(rows.cpu(), model.read(model.residents()))
    assert model.counts["admissions"] > 4 * table.rows


@pytest.mark.parametrize("policy", ["lru", "all"])
def test_tables_of_many_tiles_and_windows(backend, policy):
    tables = [DynamicTable("a", 9000, 2, **POLICIES[policy]), Table("b", 7, 2), DynamicTable("c", 700, 2)]
    module, optimizer = build(tables, backend)
    models, rng = [plain.Policy(tables[0]), plain.Policy(tables[2])], random.Random(2)
    filling = [[plain.raw(n) for n in range(start, start + 3000)] * 2 for start in (0, 3000, 6000)]
    for ids in [*filling, *plain.stream(rng, 8, 5000, 6000, drift=900)]:
        others = ids[: rng.randrange(2500)]
        step(module, optimizer, ids, [rng.randrange(7) for _ in range(rng.randrange(3000))], others)
        for model, own in zip(models, (ids, others), strict=True):
            model.step(own)
            plain.assert_same_map(module, model)
    assert models[0].cursor > 0 and models[1].counts["refusals"] > 0
    held = look_up(module.eval(), list(models[0].last), [], []).any(1).tolist()
    assert held == [*map(models[0].holds, models[0].last)]


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_a_long_stream_reaches_the_coarse_ranks(device, eviction):
    table = DynamicTable("t", 900, 1, eviction=eviction)
    (module, optimizer), model = build([table], device), plain.Policy(table)
    for ids in plain.stream(random.Random(3), 1200, 8, 200, drift=3):
        step(module, optimizer, ids)
        model.step(ids)
    plain.assert_same_map(module, model)
    assert model.counts["evictions"] > 500


@given(
    rows=st.integers(1, 9),
    options=st.fixed_dictionaries(
        {
            "eviction": st.sampled_from(["lru", "lfu"]),
            "ttl": st.none() | st.integers(1, 3),
            "min_count": st.integers(1, 3),
        }
    ),
    batches=st.lists(st.lists(st.integers(0, 14).map(plain.raw) | st.just(-1), max_size=12), max_size=15),
)
def test_any_small_table(rows, options, batches):
    table = DynamicTable("t", rows, 2, **options)
    (module, optimizer), model = build([table], "cpu"), plain.Policy(table)
    for ids in batches:
        step(module, optimizer, ids)
        model.step(ids)
        plain.assert_same_map(module, model)


def test_ids_that_share_a_bucket_stay_apart(backend):
    table = DynamicTable("t", 40, 2)
    crowd = [id_ for id_ in range(3000) if plain.mix(id_) >> 60 == 15][:120]  # Their chain wraps around the index.
    (module, optimizer), model, rng = build([table], backend), plain.Policy(table), random.Random(4)
    for _ in range(25):
        step(module, optimizer, ids := rng.sample(crowd, 15))
        model.step(ids)
        assert look_up(module.eval(), crowd).any(1).tolist() == [*map(model.holds, crowd)]
        module.train()


def test_a_step_of_too_many_ids_loses_only_the_overflow(backend):
    module, optimizer = build([DynamicTable("t", 5, 2)], backend)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        step(module, optimizer, [10, 11, 12, 13, 14, 14])
        step(module, optimizer, [20, 21, 22, 23, 24])
        opspack.check()
    with pytest.warns(RuntimeWarning, match="more distinct ids than the 5 rows of table 't'"):
        step(module, optimizer, [1, 2, 3, 4, 5, 1, 23, 24])
        opspack.check()
    assert module.entries("t")[0].tolist() == [1, 2, 3, 23, 24]
    assert module.id_stats("t")["refusals"] == 2


def test_evaluation_reads_zeros_and_admits_nothing(backend):
    table = DynamicTable("t", 5, 2)
    module, optimizer = build([table], backend)
    step(module, optimizer, [7])
    trained = module.entries("t")[1]
    with torch.no_grad():
        assert torch.equal(look_up(module, [8]).cpu(), plain.initial_row(table, 8)[None])
        assert torch.equal(look_up(module.eval(), [7, 8]), torch.cat([trained, 0 * trained]))
    step(module, optimizer, [7, 8])
    ids, rows = module.entries("t")
    assert ids.tolist() == [7] and (rows < trained).all()


def crowded_sightings(device):
    """So many candidates that sightings are forgotten, which the plain model leaves out."""
    module, optimizer = build([DynamicTable("t", 3000, 1, min_count=2)], device)
    draws = torch.randint(300_000, (3, 20_000), generator=torch.Generator().manual_seed(0))
    for ids in draws.tolist():
        step(module, optimizer, ids)
    admitted = module.entries("t")[0].cpu()
    assert len(admitted) > 1000 and (draws.flatten().bincount()[admitted] >= 2).all()
    return {key: value.cpu() for key, value in module.state_dict().items() if "weight" not in key}


def test_backends_forget_the_same_sightings(backend, monkeypatch):
    own = crowded_sightings(backend)
    monkeypatch.setitem(dispatch.NATIVE, "cpu", "cpu")
    opspack.runtime.plans.runner.forget()
    torch.testing.assert_close(own, crowded_sightings("cpu"))


def test_initial_rows_are_uniform_and_depend_on_seed_table_and_id():
    ids = torch.arange(4096) << 32

    def rows(name="t", size=10, **options):
        return opspack.TableBatchedEmbedding([DynamicTable(name, size, 16, **options)]).lookup(name, ids).detach()

    values = rows(init_scale=0.5)
    assert torch.equal(values, rows(size=99, init_scale=0.5)) and len(values.unique(dim=0)) == len(ids)
    assert values.abs().max() < 0.5 and abs(values.std() - 0.5 / 3**0.5) < 0.005 and abs(values.mean()) < 0.005
    together = torch.cat([values, rows(seed=1), rows("u")], 1)
    assert (together.T.corrcoef() - torch.eye(48)).abs().max() < 0.08
    assert not rows(init_scale=0).any()


@pytest.mark.gpu
@pytest.mark.parametrize("policy", ["lru", "all"])
def test_a_gpu_repeats_itself_and_maps_ids_as_the_cpu_does(policy):
    def run(device):
        generator = torch.Generator().manual_seed(0)
        tables = [DynamicTable("a", 200_000, 8, **POLICIES[policy]), DynamicTable("b", 30_000, 8)]
        module, optimizer = build(tables, device)
        for number in range(12):
            ids = (torch.rand(400_000, generator=generator) ** 6 * 300_000).long()
            ids = (ids + (ids > 1000) * number * 50_000) * 0x2545F4914F6CDD1D
            output = module(ids.to(device), torch.tensor([0, 330_000, 400_000], device=device))
            output.square().sum().backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        assert module.id_stats("a")["admissions"] > 200_000
        return module

    first = run("cuda")
    plain.assert_same_state(first, run("cuda"))
    plain.assert_same_state(first, run("cpu"), rtol=1e-3, atol=1e-4)
