"""Dynamic tables with the other features of training: each is right, or refused by name."""

import copy
import itertools
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opspack
from opspack import DynamicTable, EmbeddingDict, Jagged
from tests.capture.conftest import device as graph_device  # noqa: F401
from tests.dynamic import plain, twins
from tests.dynamic.test_lookup import FEATURES, by_name

OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.1},
    "Adagrad": {"initial_accumulator_value": 0.5, "max_gradient": 0.01},
    "RowwiseAdagrad": {"max_norm": 0.5, "in_backward": True},
    **{name: {} for name in ("Adam", "AdamW", "PartialRowwiseAdam", "LAMB", "PartialRowwiseLAMB", "LARS")},
}


def build(device, **options):
    return twins.build(twins.tables(4, 4, 8), device=device, **options)


def churning(device, **options):
    """A table that evicts at most steps, and its optimizer."""
    table = DynamicTable("t", 16, 4, ttl=6, min_count=2, init_scale=0.5)
    module = opspack.TableBatchedEmbedding([table], device=device, **options)
    return module, opspack.optim.PartialRowwiseAdam(module.parameters(), 0.1, seed=0)


def batches(device, count, seed=0):
    for ids in plain.stream(random.Random(seed), count, 16, 24, drift=1):
        offsets = torch.tensor([0, len(ids) // 3, len(ids)])
        yield Jagged(torch.tensor(ids, dtype=torch.int64, device=device), offsets.to(device))


def train(module, optimizer, steps):
    for batch in steps:
        module(*batch).float().sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_treats_a_reused_row_as_new(device, name):
    pair = build(device)
    optimizers = twins.optimizers(pair, name, **OPTIMIZERS[name])
    for start in 1000, 2000:  # Other ids leave their values and states in every row.
        strangers = torch.arange(start, start + 64, device=device)
        (pair[0].lookup("t0", strangers).sum() + pair[0].lookup("t2", strangers).sum()).backward()
        optimizers[0].step()
        optimizers[0].zero_grad()
    optimizers[0].state[pair[0].weight]["step"] = 0
    twins.train(pair, optimizers)
    twins.assert_same_rows(*pair)
    assert pair[0].id_stats("t0")["evictions"] > 64 + 10


def test_many_passes_and_a_kept_gradient(device):
    """The parts outgrow the tables, and some are applied again after their ids have been admitted."""
    pair = build(device)
    optimizers = twins.optimizers(pair)
    for number in range(14):
        for module, optimizer, batch in zip(pair, optimizers, twins.draw(pair[0]), strict=True):
            module(*batch).square().sum().backward()
            if number in (9, 11, 13):
                optimizer.step()
            if number == 11:
                optimizer.zero_grad(set_to_none=False)
    twins.assert_same_rows(*pair)


def test_a_gradient_follows_its_id_when_the_row_changes_hands(device):
    table = DynamicTable("t", 1, 2)
    module = opspack.TableBatchedEmbedding([table], device=device)
    optimizer, ids = opspack.optim.SGD(module.parameters(), 1.0), torch.tensor([[5], [6]], device=device)

    def step(output):
        output.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(module.lookup("t", ids[0]))
    early = module.lookup("t", ids[0])
    step(module.lookup("t", ids[1]))
    step(early)
    held, rows = module.entries("t")
    assert held.tolist() == [5] and torch.equal(rows.cpu()[0], plain.initial_row(table, 5) - 1)


@pytest.mark.parametrize("unscales", [False, True])
def test_a_skipped_step_leaves_no_trace(device, unscales):
    (module, optimizer), (other, other_optimizer) = churning(device), churning(device)
    scaler = torch.amp.GradScaler(device, init_scale=256)
    for number, batch in enumerate(batches(device, 12)):
        skips = number % 3 == 1 and (batch.values != -1).any()
        scaler.scale(module(*batch).sin().sum() * (torch.inf if skips else 1)).backward()
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        train(other, other_optimizer, [] if skips else [batch])
    assert scaler.get_scale() < 256
    plain.assert_same_state(module, other)
    torch.testing.assert_close(optimizer.state_dict()["state"], other_optimizer.state_dict()["state"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    def loss(module, batch):
        scale = torch.ones((), requires_grad=True, device=device)
        return checkpoint(lambda scale: (module(*batch) * scale).sin(), scale, use_reentrant=reentrant).square().sum()

    twins.train(pair := build(device), twins.optimizers(pair), loss=loss)
    twins.assert_same_rows(*pair)


def test_compiled(device):
    pair = twins.build(twins.tables(4, 4, 8), FEATURES, kind=EmbeddingDict, device=device)
    optimizers = twins.optimizers(pair)

    def loss(module, batch):
        outputs = checkpoint(module, batch, use_reentrant=False)
        return sum(output.sin().sum() for output in outputs.values())

    losses = torch.compile(loss, fullgraph=True), loss
    for training in True, True, True, False:
        results = []
        for module, optimizer, own, batch in zip(pair, optimizers, losses, by_name(device), strict=True):
            results.append(own(module, batch) if training else None)
            (results[-1] if training else own(module.eval(), batch) * 0).backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(*results)
    twins.assert_same_rows(pair[0].train(), pair[1])


def test_compiled_with_any_batch_size(device):
    (module, optimizer), (other, other_optimizer) = churning(device), churning(device)
    steps = [batch for batch in batches(device, 12) if len(batch.values) > 1]
    train(torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager"), optimizer, steps)
    train(other, other_optimizer, steps)
    plain.assert_same_state(module, other)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_exported_and_traced(device):
    module, optimizer = churning(device)
    train(module, optimizer, batches(device, 8))
    first, second = [batch[:2] for batch in batches(device, 8) if len(batch.values) > 4][:2]
    shapes = {0: torch.export.Dim.DYNAMIC}, None
    exported = torch.export.export(module.eval(), first, dynamic_shapes=shapes).module()
    for own in exported, torch.fx.symbolic_trace(module), torch.jit.trace(module, first):
        assert torch.equal(own(*second), module(*second)) and own(*second).any()


@pytest.mark.filterwarnings("error:the step of opspack.graphed")
@pytest.mark.parametrize("scaled", [False, True])
def test_graphed(graph_device, scaled, monkeypatch):  # noqa: F811
    replay, replays = opspack.capture.recording.Recording.replay, []
    monkeypatch.setattr(opspack.capture.recording.Recording, "replay", lambda own: (replays.append(1), replay(own))[1])

    def run(wrap):
        module, optimizer = churning(graph_device)
        scaler = torch.amp.GradScaler(graph_device, enabled=scaled)

        def step(first, second):
            for batch in first, second:
                scaler.scale(module(*batch).sin().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        step = wrap(step, [optimizer])
        for number, pair in enumerate(zip(batches(graph_device, 24), batches(graph_device, 24, 1), strict=True)):
            step(*pair)
            if number == 8:
                saved = copy.deepcopy(module.state_dict())
            if number == 14:
                module.load_state_dict(saved)
            if number == 19:  # As distributed checkpoint loads.
                for key, entry in module.state_dict().items():
                    entry.copy_(saved[key])
        return module.state_dict()

    torch.testing.assert_close(run(opspack.graphed), run(lambda step, _: step))
    assert len(replays) > 12


@pytest.mark.parametrize("cache_rows", [None, 5, 16])
def test_host_tables(backend, cache_rows):
    module, optimizer = churning(backend, location="host", cache_rows=cache_rows)
    other, other_optimizer = churning(backend)
    steps = list(batches(backend, 20))
    for batch, ahead in itertools.pairwise(steps):
        module.prefetch(*ahead[:2])
        train(module, optimizer, [batch])
    train(other, other_optimizer, steps[:-1])
    assert other.id_stats("t")["admissions"] > 20
    plain.assert_same_state(module, other)
    states = (own.state_dict()["state"] for own in (optimizer, other_optimizer))
    torch.testing.assert_close(*states, rtol=0, atol=0, check_device=False)


def test_modules_that_share_a_weight_share_its_ids(device):
    (module, optimizer), (other, _) = churning("cpu"), churning("cpu")
    other.weight = module.weight
    train(module.to(device), optimizer, batches(device, 5))
    assert len(module.entries("t")[0]) > 0
    torch.testing.assert_close(other.to(device).entries("t"), module.entries("t"))


@pytest.mark.filterwarnings("ignore:.*into a dense tensor")
def test_what_needs_a_dense_gradient_is_refused(device):
    module, optimizer = churning(device)
    batch = torch.tensor([3, 3], device=device), torch.tensor([0, 2], device=device)
    module(*batch).sum().backward()
    before = copy.deepcopy(module)
    with pytest.raises(NotImplementedError, match="Adam cannot train a module with the dynamic table 't'"):
        torch.optim.Adam(module.parameters()).step()
    for use in (
        module.weight.grad.to_dense,
        lambda: torch.nn.utils.clip_grad_value_(module.parameters(), 1),
        lambda: module.weight.square().sum().backward(),
        lambda: torch.autograd.grad(module(*batch).square().sum(), module.weight, create_graph=True),
    ):
        with pytest.raises(NotImplementedError, match="dynamic table 't' has no dense gradient"):
            use()
    plain.assert_same_state(module, before)
    optimizer.step()
    assert module.entries("t")[0].tolist() == [3]
    module.weight.grad = torch.ones_like(module.weight)
    with pytest.raises(NotImplementedError, match="has no dense gradient"):
        optimizer.step()


def test_other_misuse_is_told():
    module, optimizer = churning("cpu")
    train(module, optimizer, batches("cpu", 2))
    train(module, opspack.optim.Adam(module.parameters()), batches("cpu", 2))
    with pytest.warns(RuntimeWarning, match="another optimizer has stepped"):
        train(module, optimizer, batches("cpu", 2))
    with pytest.raises(NotImplementedError, match="in shared memory cannot be trained"):
        train(module.share_memory(), optimizer, batches("cpu", 1))


def test_an_averaged_model_is_refused():
    model = torch.nn.Sequential(churning("cpu")[0], torch.nn.Linear(4, 1))
    with pytest.raises(NotImplementedError, match="AveragedModel would mix the ids of the dynamic table 't'"):
        torch.optim.swa_utils.AveragedModel(model)
    torch.optim.swa_utils.AveragedModel(model[1])


def test_an_average_of_state_dicts_is_refused_until_a_load():
    module, optimizer = churning("cpu")
    average, batch = copy.deepcopy(module), next(batches("cpu", 1))
    train(module, optimizer, batches("cpu", 8))
    for mean, entry in zip(average.state_dict().values(), module.state_dict().values(), strict=True):
        mean.copy_(0.99 * mean + 0.01 * entry)
    for use in lambda: average(*batch), lambda: opspack.quantize(average, "int8"):
        with pytest.raises(RuntimeError, match=r"a write has spoilt .* tables\.t\.records"):
            use()
    average.load_state_dict(module.state_dict())
    assert torch.equal(average(*batch), module(*batch))


def test_ops_pass_opcheck(device):
    module, optimizer = churning(device)
    train(module, optimizer, batches(device, 4))
    ids, offsets = torch.arange(5, device=device) - 1, torch.tensor([0, 2, 5], device=device)
    maps, spec, ops = module._maps.clone(), module._spec, torch.ops.opspack
    for mode in "train", "read":
        torch.library.opcheck(ops.dynamic_find, (maps, ids, offsets, spec, mode))
    located = ops.dynamic_find(maps, ids, offsets, spec, "train")
    torch.library.opcheck(ops.tbe_lookup, (module.weight.detach(), located, offsets, None, None, spec, "fp32"))
    raw, checks = ops.tbe_sort(located, offsets, None, spec), ("test_schema", "test_faketensor")
    torch.library.opcheck(ops.dynamic_admit_, (maps, *raw, spec), test_utils=checks)
    admitted = list(ops.dynamic_admit_(maps, *raw, spec)[3:])
    torch.library.opcheck(ops.dynamic_start_, (module.weight.detach(), [], [], maps, admitted, spec, 0.0))
