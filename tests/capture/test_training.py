"""A graphed step on opspack trains as the plain loop does on a dense table."""

import copy
import threading
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opspack
from opspack.capture import step as steps
from tests.capture.models import assert_same, close, draw, twins

pytestmark = [
    pytest.mark.filterwarnings("error:the step of opspack.graphed"),
    pytest.mark.filterwarnings("ignore:.*into a dense tensor"),
]
STOCK = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9),
    "Adam": lambda parameters: torch.optim.Adam(parameters, 0.01),
    "Adagrad": lambda parameters: torch.optim.Adagrad(parameters, 0.05, lr_decay=0.1),
}


class Trainer:
    def __init__(self, model, device, head="SGD", scaled=False, clips=False, zeroes="last", schedules="outside"):
        self.model, self.clips, self.zeroes, self.schedules = model, clips, zeroes, schedules
        self.forward = model
        ours = isinstance(model.tables, opspack.TableBatchedEmbedding)
        tables = (opspack.optim if ours else torch.optim).Adagrad(model.tables.parameters(), 0.1, eps=1e-3)
        self.optimizers = [tables, STOCK[head](model.head.parameters())]
        self.schedulers = [torch.optim.lr_scheduler.ExponentialLR(own, 0.9) for own in self.optimizers]
        self.scaler = torch.amp.GradScaler(device, growth_interval=3, enabled=scaled)
        self.steps_taken = 0

    def step(self, *micro_batches):
        if self.zeroes == "first":
            self.model.zero_grad()
        for batch in micro_batches:
            self.scaler.scale(loss := self.forward(*batch)).backward()
        if self.clips:
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        if self.zeroes != "first":
            self.model.zero_grad(set_to_none=self.zeroes == "last")
        if self.schedules == "inside":
            for scheduler in self.schedulers:
                scheduler.step()
        return loss


def after_step(*trainers):
    for trainer in trainers:
        trainer.steps_taken += 1
        for scheduler in trainer.schedulers if trainer.schedules == "outside" else ():
            scheduler.step()


def train(ours, dense, step, batches):
    losses = []
    for micro_batches in batches:
        losses.append((step(*micro_batches), dense.step(*micro_batches).detach()))
        after_step(ours, dense)
    for loss, expected in losses:  # Later calls have left them alone.
        close(loss, expected)
    assert_same(ours.model, dense.model)


def sides(device, tables=None, **options):
    ours, dense = (Trainer(model, device, **options) for model in twins(device, **tables or {}))
    return ours, dense, opspack.graphed(ours.step, ours.optimizers)


@settings(max_examples=12)
@given(
    options=st.fixed_dictionaries(
        {
            "head": st.sampled_from(list(STOCK)),
            "scaled": st.booleans(),
            "clips": st.booleans(),
            "zeroes": st.sampled_from(["first", "last"]),
            "schedules": st.sampled_from(["inside", "outside"]),
        }
    ),
    micro_batches=st.integers(1, 2),
    sizes=st.lists(st.sampled_from([6, 6, 3]), min_size=10, max_size=14),
)
def test_any_loop(device, replays, options, micro_batches, sizes):
    torch.manual_seed(0)
    replays.clear()
    batches = [[draw(10 * n + m, device, size) for m in range(micro_batches)] for n, size in enumerate(sizes)]
    train(*sides(device, **options), batches)
    assert len(replays) >= len(sizes) - 7


def test_a_step_that_overflows_is_skipped(device, replays):
    batches = [[draw(n, device)] for n in range(9)]
    batches[6][0][1].fill_(1e37)
    ours, dense, step = sides(device, scaled=True, clips=True)
    train(ours, dense, step, batches)
    assert ours.scaler.state_dict() == dense.scaler.state_dict() and len(replays) >= 6


def test_batches_outgrow_their_capacity_and_shrink_again(device, replays):
    longest = [2] * 4 + [100] * 4 + [0, 2, 100]
    train(*sides(device), [[draw(n % 4 // 3, device, longest=most)] for n, most in enumerate(longest)])
    assert len(set(replays)) == 2 and replays[-2] is replays[0] and replays[-1] is not replays[0]


@pytest.mark.gpu
@pytest.mark.parametrize("part", ["model", "step"])
def test_compiled_inside(replays, part):
    ours, dense, step = sides("cuda", head="Adam")
    if part == "model":
        ours.forward = torch.compile(ours.model, fullgraph=True)
    else:
        step = opspack.graphed(torch.compile(ours.step), ours.optimizers)
    train(ours, dense, step, [[draw(n, "cuda", 3 if n % 3 == 2 else 6)] for n in range(15)])
    assert len(set(replays)) == 2


def test_one_optimizer_for_the_whole_model(device, replays):
    ours, dense, _ = sides(device)
    ours.optimizers[0] = opspack.optim.Combined(*ours.optimizers)
    del ours.optimizers[1]
    train(ours, dense, opspack.graphed(ours.step), [[draw(n, device)] for n in range(7)])
    assert len(replays) == 4


def test_a_stock_optimizer_on_the_tables(device, replays):
    ours, dense, step = sides(device, schedules="never")
    ours.optimizers[0] = torch.optim.Adagrad(ours.model.tables.parameters(), 0.1, eps=1e-3)
    train(ours, dense, step, [[draw(n, device)] for n in range(7)])
    assert len(replays) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("cache_rows", [None, 20])
def test_host_tables(replays, cache_rows):
    ours, dense, step = sides("cuda", {"location": "host", "cache_rows": cache_rows})
    for start in 0, 6:
        train(ours, dense, step, [[draw(start + n, "cuda")] for n in range(6)])
        with torch.no_grad():
            ours.model.tables.table("item").mul_(0.5)
            dense.model.tables.weight.mul_(0.5)
    assert len(replays) == 9


def test_resuming_between_replays(device, replays):
    ours, dense, step = sides(device, head="Adam")
    batches = [[draw(n, device)] for n in range(4)]
    train(ours, dense, step, batches)
    parts = [part for side in (ours, dense) for part in (side.model, *side.optimizers, *side.schedulers)]
    saved = copy.deepcopy([part.state_dict() for part in parts])
    train(ours, dense, step, batches)
    for part, state in zip(parts, saved, strict=True):
        part.load_state_dict(state)
    train(ours, dense, step, batches)
    assert len(replays) == 9


CHANGES = {
    "eval": lambda side: side.model.head[1].eval(),
    "attribute": lambda side: setattr(side.model, "temperature", 3.0),
    "a library's option": lambda side: setattr(side.model.head[1], "momentum", 0.7),
    "frozen layer": lambda side: side.model.head[0].requires_grad_(False),
    "new memory": lambda side: setattr(side.model.head[0].weight, "data", side.model.head[0].weight.data * 2),
    "new layer": lambda side: side.model.head.append(torch.nn.Sigmoid()),
    "hook": lambda side: side.model.head.register_forward_hook(lambda *given: -given[2]),
    "the trainer's option": lambda side: setattr(side, "clips", True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_takes_effect(device, replays, change):
    ours, dense, step = sides(device)
    batches = [[draw(n, device)] for n in range(4)]
    train(ours, dense, step, batches)
    for side in ours, dense:
        CHANGES[change](side)
    train(ours, dense, step, batches)
    assert len(set(replays)) == 2


def test_an_option_of_our_optimizer_that_picks_its_kernel(device):
    model, _ = twins(device)
    optimizer = opspack.optim.RowwiseAdagrad(model.parameters(), 0.1)

    @opspack.graphed
    def step(batch):
        model(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    for n in range(5):
        optimizer.param_groups[0]["max_norm"] = 0.01 if n == 4 else None
        step(batch := draw(n, device))
    assert model.tables.table("item")[batch[0].values].norm(dim=1).max() < 0.0101


def test_a_tracker_that_comes_after_the_capture(device, replays):
    ours, dense, step = sides(device)
    train(ours, dense, step, [[draw(n, device)] for n in range(5)])
    tracker = opspack.RowTracker(ours.model.tables)
    for n in range(5):
        step(batch := draw(n, device))
        assert tracker.take()["item"][0].tolist() == batch[0].values.unique().tolist()
    assert len(replays) == 5


def test_a_tracker_sees_what_else_a_replay_writes(device, replays):
    tables = twins(device)[0].tables
    tracker, decay = opspack.RowTracker(tables), opspack.graphed(torch.no_grad()(lambda: tables.weight.mul_(0.5)[0]))
    for _ in range(4):
        decay()
        assert len(tracker.take()["item"][0]) == 50
    assert len(replays) == 2


@pytest.mark.parametrize("accumulates", [1, 3])
def test_stepping_outside_with_an_evaluation_between(device, replays, accumulates):
    if accumulates > 1:
        warnings.filterwarnings("ignore", ".*gradient that .* had before the call")
    ours, dense, _ = sides(device)

    def run(model, batch):
        loss = model(*batch)
        if torch.is_grad_enabled():
            loss.backward()
        return loss.detach()

    step = opspack.graphed(run)
    with torch.no_grad():
        for n in range(4):
            close(step(ours.model, draw(n, device)), run(dense.model, draw(n, device)))
    for n in range(8):
        for side, function in (ours, step), (dense, run):
            for m in range(accumulates):
                function(side.model, draw(n + 10 * m, device))
            with torch.no_grad():
                function(side.model, draw(99, device))
            for optimizer in side.optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert_same(ours.model, dense.model)
    assert len(replays) >= 9


def test_gradients_that_are_kept_are_right_and_named(device):
    with pytest.warns(RuntimeWarning, match=r"gradient that .*weight had before the call.*set_to_none=True"):
        train(*sides(device, zeroes="in place"), [[draw(n, device)] for n in range(6)])


def test_the_number_of_graphs_is_bounded(device, monkeypatch, replays):
    monkeypatch.setattr(steps, "MAX_GRAPHS", 2)
    ours, dense, step = sides(device)
    train(ours, dense, step, [[draw(n, device, size)] for size in (4, 5, 6, 4) for n in range(3 + (size == 4))])
    assert len(step._recordings) == 2 and len(set(replays)) == 4


@pytest.mark.gpu
def test_threads_and_streams_share_a_step(replays):
    model = twins("cuda")[0].eval()
    serve, batches, results = opspack.graphed(torch.no_grad()(model.forward)), [draw(n, "cuda") for n in range(20)], {}
    for batch in batches[:4]:
        serve(*batch)
    torch.cuda.synchronize()

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            results[number] = [serve(*batch) for batch in batches[number::2]]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(2)]
    for act in "start", "join":
        for thread in threads:
            getattr(thread, act)()
    torch.cuda.synchronize()
    for number in range(2):
        close(results[number], [model(*batch).detach() for batch in batches[number::2]])
    assert len(replays) == 21


def test_on_the_cpu_it_pads_and_calls(replays):
    train(*sides("cpu", scaled=True), [[draw(n)] for n in range(4)])
    step, (bags, _) = opspack.graphed(lambda bags: bags.values), draw(0)
    values = [step(bags) for _ in range(2)][-1]
    assert len(values) == 64 and values[: len(bags.values)].equal(bags.values) and not values[len(bags.values) :].any()
    assert not replays
