"""A step under a `GradScaler`, which leaves unscaling and skipping to the optimizer."""

import copy

import pytest
import torch

import opspack
from tests import graphs
from tests.optim import programs
from tests.optim.programs import HEADS, Trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*into a dense tensor")


def start(device, location="device"):
    ours = Trainer.of_opspack(device, location, "Adagrad", True)
    return ours, Trainer.plain(ours, "Adagrad", True)


def backward(trainer, seed, factor=1.0):
    trainer.optimizer.zero_grad()
    (trainer.loss(HEADS["two lookups"], trainer.batch(seed)) * factor).backward()


@pytest.mark.parametrize("location", ["device", "cached"])
@pytest.mark.parametrize("dense", [False, True], ids=["lookups", "dense gradient"])
def test_an_overflow_changes_nothing_and_gradients_end_unscaled(backend, location, dense):
    pair = ours, plain = start(backend, location)
    ours.model.position.data = ours.model.position.data.t().contiguous().t()  # The formula takes this one.
    for seed, factor in enumerate([1.0, torch.inf, torch.nan, 1.0]):
        before = copy.deepcopy([ours.values(), ours.optimizer.state_dict()["state"]])
        for trainer in pair:
            backward(trainer, seed, factor)
            if dense:
                trainer.model.tables.weight.grad = trainer.grad.to_dense()
            trainer.step()
        if factor != 1:
            torch.testing.assert_close([ours.values(), ours.optimizer.state_dict()["state"]], before, rtol=0, atol=0)
    programs.assert_same(*pair)
    torch.testing.assert_close(*([t.grad.to_dense().cpu(), t.model.position.grad.cpu()] for t in pair))
    assert ours.scaler.get_scale() == plain.scaler.get_scale() == 1


def test_max_gradient_clamps_after_unscaling(backend):
    parameter, scaler = torch.nn.Parameter(torch.zeros(2, device=backend)), torch.amp.GradScaler(backend)
    scaler.scale((parameter * torch.tensor([0.5, -7], device=backend)).sum()).backward()
    scaler.step(opspack.optim.SGD([parameter], lr=1, max_gradient=2))
    assert parameter.tolist() == [-0.5, 2]


@pytest.mark.parametrize("combined", [False, True])
def test_a_graph_holds_the_step_with_its_skip(monkeypatch, device, combined):
    graphs.install(monkeypatch, device)
    ours, plain = start(device)
    if combined:
        parts = ours.model.tables.parameters(), [ours.model.position]
        ours.optimizer = opspack.optim.Combined(*(opspack.optim.Adagrad(own, 0.125, eps=0.5) for own in parts))
    batch, factor = ours.batch(0), torch.ones((), device=device)
    with graphs.capture(device) as graph:  # It would raise at a wait for the device.
        (ours.loss(HEADS["same shape"], batch) * factor).backward()
        ours.step()
    for value in 1, torch.inf, 1:
        factor.fill_(value)
        graph.replay()
        plain.optimizer.zero_grad()
        (plain.loss(HEADS["same shape"], plain.batch(0)) * value).backward()
        plain.step()
    programs.assert_same(ours, plain)
    assert [int(ours.optimizer.state[p]["step"]) for p in (ours.model.tables.weight, ours.model.position)] == [2, 2]


@pytest.mark.parametrize("combined", [False, True])
def test_a_step_that_raises_can_be_repeated(combined):
    pair = ours, _ = start("cpu")
    ours.optimizer = opspack.optim.Combined(ours.optimizer) if combined else ours.optimizer
    for trainer in pair:
        backward(trainer, 0)
    ours.optimizer.param_groups[0]["amsgrad"] = True
    with pytest.raises(NotImplementedError, match="amsgrad"):
        ours.step()
    del ours.optimizer.param_groups[0]["amsgrad"]
    for trainer in pair:
        trainer.step()
    programs.assert_same(*pair)


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Clipping(opspack.optim.Adagrad):
    def step(self, closure=None):
        clip(self)
        return super().step(closure)


def clip(optimizer, *_):
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.5)


@pytest.mark.parametrize("way", ["hook", "hook on Combined", "subclass", "wrapper"])
def test_code_around_the_step_meets_unscaled_gradients(way):
    pair = ours, plain = start("cpu")
    if way == "subclass":
        ours.optimizer = Clipping(ours.model.parameters(), 0.125, eps=0.5)
    elif way == "wrapper":
        ours.optimizer = Wrapper(ours.optimizer)
    else:
        ours.optimizer = ours.optimizer if way == "hook" else opspack.optim.Combined(ours.optimizer)
        ours.optimizer.register_step_pre_hook(clip)
    for trainer in pair:
        backward(trainer, 0)
        trainer.step(clip=trainer is plain and way != "wrapper")
    programs.assert_same(*pair)
