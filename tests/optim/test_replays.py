"""What a gradient that CUDA graphs write to refuses. `test_programs.py` has what it does."""

import copy

import pytest
import torch

import opspack
from opspack.optim import state
from opspack.tbe import replays
from tests import graphs
from tests.optim import programs
from tests.optim.programs import HEADS, Trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*into a dense tensor", "ignore:.*AccumulateGrad node's stream")


@pytest.fixture
def sides(device, monkeypatch):
    """The first has gradients of zeros, so a captured backward adds to them."""
    graphs.install(monkeypatch, device)
    ours = Trainer.of_opspack(device, "device", "SGD", False)
    ours.static = ours.batch(0)
    backward(ours)
    ours.optimizer.zero_grad(set_to_none=False)
    return ours, Trainer.plain(ours, "SGD", False)


def backward(side):
    side.backward(HEADS["alone"], getattr(side, "static", None) or side.batch(0))


def captured(side, *actions):
    with graphs.capture(side.device) as graph:
        for action in actions:
            action(side)
    return graph


def test_accumulating_two_replays_is_refused_until_the_gradient_is_zeroed(sides):
    ours, dense = sides
    graph = captured(ours, backward)
    graph.replay()
    graph.replay()
    with pytest.raises(NotImplementedError, match="replaying one backward twice"):
        ours.step()
    programs.assert_same(ours, dense)
    ours.optimizer.zero_grad(set_to_none=False)
    graph.replay()
    backward(dense)
    for side in sides:
        side.step()
    programs.assert_same(ours, dense)


@pytest.mark.parametrize("extra", ["a replay", "an eager backward"])
def test_a_captured_step_reports_what_it_cannot_see(sides, extra):
    ours, dense = sides
    graph, step = captured(ours, backward), captured(ours, Trainer.step)
    graph.replay()
    graph.replay() if extra == "a replay" else backward(ours)
    step.replay()
    with pytest.raises(NotImplementedError, match="That step changed no row"):
        graphs.check()
    programs.assert_same(ours, dense)


def test_the_first_step_of_a_copy_with_host_tables_may_be_captured(device, monkeypatch):
    graphs.install(monkeypatch, device)
    ours = copy.deepcopy(Trainer.of_opspack(device, "host", "Adagrad", False))
    dense, ours.static = Trainer.plain(ours, "Adagrad", False), ours.batch(0)
    captured(ours, backward, Trainer.step).replay()
    backward(dense)
    dense.step()
    programs.assert_same(ours, dense)


def test_state_that_has_yet_to_move_is_not_captured(monkeypatch):
    original = Trainer.of_opspack("cpu", "host", "Adagrad", False)
    _, ours = copy.deepcopy([original.optimizer, original])  # The weight learns only later that it is on the host.
    backward(ours)
    monkeypatch.setattr(state.graphs, "capture_id", lambda device: 1)
    with pytest.raises(RuntimeError, match="once before the capture"):
        ours.step()


def test_a_view_between_replays_is_refused(sides):
    ours, dense = sides
    captured(ours, backward).replay()
    with pytest.raises(NotImplementedError, match=r"work on grad.to_dense\(\) instead"):
        ours.grad[:4]
    backward(dense)
    torch.testing.assert_close(ours.grad.to_dense().cpu(), dense.grad)


def test_a_graph_may_make_its_own_gradient_dense(sides):
    ours, dense = sides
    ours.optimizer.zero_grad()
    graph = captured(ours, backward, lambda side: side.grad[:8].fill_(1))
    for _ in range(2):
        graph.replay()
        backward(dense)
        dense.grad[:8].fill_(1)
        for side in sides:
            side.step()
            side.optimizer.zero_grad(set_to_none=False)
    programs.assert_same(ours, dense)


def test_a_stock_optimizer_in_the_graph(sides):
    ours, dense = sides
    ours.optimizer = torch.optim.SGD(ours.model.parameters(), lr=0.125)
    ours.optimizer.zero_grad()
    graph = captured(ours, backward, Trainer.step)
    for _ in range(2):
        graph.replay()
        dense.optimizer.zero_grad()
        backward(dense)
        dense.step()
    programs.assert_same(ours, dense)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(("dense", "cure"), [(False, r"capture backward\(\) too"), (True, "outside the graph")])
def test_a_step_on_an_eager_gradient_is_not_captured(sides, dense, cure):
    ours, _ = sides
    backward(ours)
    if dense:
        ours.grad.clamp_(-1, 1)
    with graphs.capture(ours.device), pytest.raises(NotImplementedError, match=cure):
        ours.step()


def test_the_number_of_captured_passes_is_limited(monkeypatch):
    graphs.install(monkeypatch, "cpu")
    module = opspack.TableBatchedEmbedding([opspack.Table("a", 2, 1)])
    batch = torch.tensor([1]), torch.tensor([0, 1])
    module(*batch).sum().backward()
    with graphs.capture("cpu"):
        for _ in range(replays.MAX_SLOTS - 1):
            module(*batch).sum().backward()
        with pytest.raises(NotImplementedError, match="255 backward passes"):
            module(*batch).sum().backward()


def test_a_captured_step_ignores_the_memory_of_a_graph_that_was_never_replayed(sides):
    ours, dense = sides
    graph, _, step = captured(ours, backward), captured(ours, backward), captured(ours, Trainer.step)
    for tensor in ours.grad._contents._held._slots[2].total.tensors():
        tensor.fill_(123456789)
    graph.replay()
    step.replay()
    backward(dense)
    dense.step()
    programs.assert_same(ours, dense)
