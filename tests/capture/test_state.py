"""Python state around a graphed step: what it reads takes effect, and what it does not read costs no graph."""

import abc
import collections
import copy
import dataclasses
import gc
import pickle
import queue
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import opspack
from tests.capture.models import close, draw, twins

pytestmark = pytest.mark.filterwarnings("error:the step of opspack.graphed")


class Scaled(nn.Identity):
    def __init__(self):
        super().__init__()
        self._scale = 1.0

    def forward(self, x):
        return x * self._scale


class Abstract(nn.Module, abc.ABC):
    _scale = 1.0
    forward = Scaled.forward


class Config:
    def __init__(self):
        self._options = {"scale": 1.0}

    def __getattr__(self, name):
        return self._options[name]


class Defaults:
    scale = scale_0 = 1.0
    chosen = "scale"


class Weights(dict):
    scale = 1.0


@dataclasses.dataclass
class Options:
    other: float = 1.0


def sets(name):
    return lambda state: setattr(state, name, 2.0)


READS = {
    "a subclass's private attribute": (Scaled, lambda own, x: own(x), sets("_scale")),
    "that of an abstract module": (Abstract, lambda own, x: own(x), sets("_scale")),
    "__getattr__": (Config, lambda own, x: x * own.scale, lambda own: own._options.update(scale=2.0)),
    "a class's default": (Defaults, lambda own, x: x * own.scale, sets("scale")),
    "a computed name": (Defaults, lambda own, x: x * getattr(own, f"scale_{x.ndim - 1}"), sets("scale_0")),
    "a stored name": (Defaults, lambda own, x: x * getattr(own, own.chosen), sets("scale")),
    "a dict's attribute": (Weights, lambda own, x: x * own.scale, sets("scale")),
    "vars": (Options, lambda own, x: x.mul(**vars(own)), sets("other")),
    "asdict": (Options, lambda own, x: x.mul(**dataclasses.asdict(own)), sets("other")),
    "an array": (lambda: np.ones(2), lambda own, x: x * own[1], lambda own: own.fill(2)),
    "a set": (lambda: {1}, lambda own, x: x * max(own), lambda own: own.symmetric_difference_update({1, 2})),
    "a UserDict": (lambda: collections.UserDict(a=1), lambda own, x: x * own["a"], lambda own: own.update(a=2)),
}


@pytest.mark.parametrize("way", READS)
def test_what_the_step_reads_takes_effect(device, replays, way):
    make, read, change = READS[way]
    state, x = make(), torch.ones(1, device=device)
    step = opspack.graphed(lambda x: read(state, x))
    assert [step(x).item() for _ in range(3)] == [1] * 3
    change(state)
    assert [step(x).item() for _ in range(3)] == [2] * 3 and len(replays) == 2


HOOKS = {
    "tensor": lambda layer, _, f: layer.weight.register_hook(f),
    "accumulated": lambda layer, _, f: layer.weight.register_post_accumulate_grad_hook(
        lambda own: setattr(own, "grad", f(own.grad))
    ),
    "module": lambda layer, _, f: layer.register_full_backward_pre_hook(lambda _, grads: (f(grads[0]),)),
    "optimizer": lambda layer, opt, f: opt.register_step_pre_hook(
        lambda *_: setattr(layer.weight, "grad", f(layer.weight.grad))
    ),
}


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("kind", HOOKS)
def test_hooks_and_what_they_read_take_effect(device, replays, kind):
    layer, x = nn.Linear(1, 1, bias=False, device=device), torch.ones(1, device=device)
    optimizer, start = opspack.optim.SGD(layer.parameters(), 1.0), layer.weight.item()
    step = opspack.graphed(lambda: (layer(x).sum().backward(), optimizer.step(), optimizer.zero_grad()))
    for factor in 1, 10, 100:
        if factor == 10:
            HOOKS[kind](layer, optimizer, lambda grad: grad * factor)  # noqa: B023
        for _ in range(3):
            step()
    assert layer.weight.item() == pytest.approx(start - 333) and len(replays) == 3


SCRIPT = """
class Trainer:
    def update(self, batch):
        loss = self.model(*[batch[name] for name in ("bags", "labels")])
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

trainer = Trainer()
trainer.model, trainer.optimizer = model, opspack.optim.SGD(model.parameters(), 0.1)
update = opspack.graphed(trainer.update)
for step, (bags, labels) in enumerate(batches):
    trainer.step, trainer.labels = step, labels
    update(batch := {"bags": bags, "labels": labels})
"""


def test_names_that_only_look_like_the_steps_cost_no_graph(device, replays):
    batches = [draw(n, device) for n in range(7)]
    exec(SCRIPT, {"__name__": "script", "opspack": opspack, "model": twins(device)[0], "batches": batches})
    assert len(replays) == 4


def test_a_global_that_the_step_makes(device):
    script = {"__name__": "script"}
    exec("def step(x):\n global last\n last = x + 1", script)
    step = opspack.graphed(script["step"])
    with pytest.warns(RuntimeWarning, match="last"):
        for n in range(20):
            step(torch.full((1,), n, device=device))
            assert script["last"].item() == n + 1


def test_counters_go_on_counting(device, replays):
    calls, meter = 0, types.SimpleNamespace(total=0, samples=0)
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1, device=device))], 1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: calls)

    @opspack.graphed
    def step(x):
        nonlocal calls
        calls += 1
        optimizer.step()
        scheduler.step()
        calls += 10
        meter.total += x.sum()
        meter.samples += len(x)

    for n in range(8):
        step(torch.ones(2 + n % 2, device=device))
        assert scheduler.get_last_lr() == [11 * n + 1]
    assert (calls, meter.total.item(), meter.samples, len(replays)) == (88, 20, 20, 3)


def test_a_queue_is_named(device):
    numbers = queue.Queue()
    step = opspack.graphed(lambda x: x * numbers.get())
    with pytest.warns(RuntimeWarning, match="draws from numbers"):
        for n in range(4):
            numbers.put(n)
            assert step(torch.ones(1, device=device)).item() == n


def test_reading_a_gradient_from_outside_is_right_and_named(device):
    weight = nn.Parameter(torch.zeros(1, device=device))
    step = opspack.graphed(lambda: weight.grad * 2)
    with pytest.warns(RuntimeWarning, match="gradient that weight had before the call"):
        for n in range(5):
            weight.grad = torch.full_like(weight, n)
            assert step().item() == 2 * n


def test_reading_the_rate_after_a_schedulers_step_is_right_and_named(device):
    optimizer = opspack.optim.SGD([nn.Parameter(torch.zeros(1, device=device))], 1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)
    step = opspack.graphed(lambda: (optimizer.step(), scheduler.step(), scheduler.get_last_lr()[0])[2])
    with pytest.warns(RuntimeWarning, match="step the scheduler outside"):
        assert [step() for _ in range(6)] == [1] * 4 + [0.5] * 2


def test_reading_a_stock_optimizers_state_after_a_load(device, replays):
    weight = nn.Parameter(torch.zeros(1, device=device))
    optimizer = torch.optim.SGD([weight], 1.0, momentum=1.0)

    @opspack.graphed
    def step():
        weight.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return optimizer.state[weight]["momentum_buffer"]

    for start in 1, 5:
        assert [step().item() for _ in range(4)] == list(range(start, start + 4))
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert len(replays) == 4


def test_a_stock_optimizer_in_backward_is_right_and_named(device):
    weight = nn.Parameter(torch.zeros(1, device=device))
    optimizer = torch.optim.SGD([weight], 1.0)
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step() or optimizer.zero_grad())
    step = opspack.graphed(lambda: weight.sum().backward())
    with pytest.warns(RuntimeWarning, match="stock optimizer in backward"):
        for _ in range(4):
            step()
    assert weight.item() == -4


@pytest.mark.skipif(not torch.distributed.is_gloo_available(), reason="needs gloo")
def test_ddp_is_right_and_named(device, replays, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, device=device))
        step = opspack.graphed(lambda x: (model.zero_grad(), model(x).sum().backward()))
        with pytest.warns(RuntimeWarning, match="DistributedDataParallel"):
            for n in range(4):
                step(torch.full((1,), float(n), device=device))
        assert model.module.weight.grad.item() == 3 and not replays
    finally:
        torch.distributed.destroy_process_group()


@dataclasses.dataclass
class Server:
    weight: torch.Tensor
    requests: int = 0

    @opspack.graphed
    def serve(self, x):
        self.requests += 1
        return x * self.weight


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda own: pickle.loads(pickle.dumps(own))])
def test_a_method_has_graphs_for_each_object(device, replays, duplicate):
    first, x = Server(torch.full((1,), 2.0, device=device)), torch.ones(1, device=device)
    first.serve(x)
    second = duplicate(first)
    second.weight = x * 3
    for _ in range(4):
        close([first.serve(x), second.serve(x=x)], [x * 2, x * 3])
    assert (first.requests, second.requests, len(replays)) == (5, 5, 5)
    alive = weakref.ref(first)
    replays.clear()
    del first, second
    gc.collect()
    assert alive() is None
