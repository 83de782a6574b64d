"""A graphed step gives what the plain loop does on a batch with no padding, or is refused."""

import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import opspack
from opspack.capture import padding
from tests.capture.models import DIM, ROWS, close, draw

pytestmark = pytest.mark.filterwarnings("error:the step of opspack.graphed")


class Tokens(nn.Module):
    """A row for each id. `loss` makes a number of them."""

    def __init__(self, loss, device):
        super().__init__()
        torch.manual_seed(0)
        self.tables = opspack.EmbeddingDict(
            [opspack.Table("item", ROWS, DIM)], {"history": opspack.Feature("item", "none")}, device=device
        )
        self.head, self.norm, self.loss = nn.Linear(DIM, ROWS).to(device), nn.BatchNorm1d(ROWS).to(device), loss

    def forward(self, bags):
        rows = self.head(self.tables({"history": bags._replace(weights=None)})["history"])
        return self.loss(self, rows, bags, torch.arange(len(rows), device=rows.device) < bags.offsets[-1])


READING = {
    "mean": lambda m, x, bags, live: x.mean(),
    "mean of a masked loss": lambda m, x, bags, live: (x * live[:, None]).mean(),
    "sum": lambda m, x, bags, live: x.square().sum(),
    "division by the length": lambda m, x, bags, live: (x * live[:, None]).sum() / len(x),
    "cross entropy": lambda m, x, bags, live: F.cross_entropy(x, bags.values),
    "smoothed cross entropy": lambda m, x, bags, live: F.cross_entropy(x, bags.values, label_smoothing=0.1),
    "squared error": lambda m, x, bags, live: F.mse_loss(x[:, 0], bags.weights),
    "joined and flattened": lambda m, x, bags, live: F.softplus(torch.cat([x, -x]).flatten()).mean(),
    "transposed": lambda m, x, bags, live: x.T.std(1).sum(),
    "batch norm": lambda m, x, bags, live: m.norm(x)[0].sum(),
    "softmax over the rows": lambda m, x, bags, live: x.softmax(0)[0].sum(),
    "Gram matrix": lambda m, x, bags, live: (x.T @ x).sum(),
    "least weight": lambda m, x, bags, live: x[0, 0] * bags.weights.min(),
    "division by the elements": lambda m, x, bags, live: (x * live[:, None]).sum() / float(x.numel()),
    "next item": lambda m, x, bags, live: F.cross_entropy(x[:-1], bags.values[1:]),
    "after a first row": lambda m, x, bags, live: torch.cat([x[:1], x]).mean(),
    "einsum": lambda m, x, bags, live: torch.einsum("nd,ne->de", x, x).sum(),
    "in-batch negatives": lambda m, x, bags, live: F.cross_entropy(x @ x.T, torch.arange(len(x), device=x.device)),
    "attention": lambda m, x, bags, live: F.scaled_dot_product_attention(*[x[None, None, :, :8]] * 3)[0, 0, 0].sum(),
    "a metric": lambda m, x, bags, live: x[0, 0] + (x.argmax(1) != bags.values).float().mean(),
}
IGNORING = {
    "masked": lambda m, x, bags, live: (x.square() * live[:, None]).sum() / bags.offsets[-1],
    "masked, joined and flattened": lambda m, x, bags, live: torch.cat([x.T * live, x.T.sin() * live]).flatten().sum(),
    "ignored targets": lambda m, x, bags, live: F.cross_entropy(x, bags.values.where(live, -100)),
    "zero weights": lambda m, x, bags, live: bags.weights @ x.logsumexp(1),
    "pooled": lambda m, x, bags, live: m.norm(opspack.jagged_reduce(x.softmax(1), bags.offsets)).square().mean(),
    "masked softmax": lambda m, x, bags, live: x.masked_fill(~live[:, None], -torch.inf).softmax(0)[0].sum(),
    "running statistics": lambda m, x, bags, live: F.batch_norm(x, m.norm.running_mean, m.norm.running_var)[0].sum(),
    "finite mask": lambda m, x, bags, live: x[:, 0].where(live & (live.cumsum(0) < 3), -1e9).softmax(0)[0],
    "next item, masked": lambda m, x, bags, live: F.cross_entropy(x[:-1], bags.values.where(live, -100)[1:]),
    "normalized": lambda m, x, bags, live: (F.layer_norm(x, [ROWS]).sin() * live[:, None]).sum() / 365.0,
    "cond": lambda m, x, bags, live: x[0].sum() + torch.cond(live[0], torch.sin, torch.cos, (bags.weights[:2],)).sum(),
}


def stepper(loss, device, wrap=lambda model: model):
    model = Tokens(loss, device)
    optimizer, forward = opspack.optim.Adagrad(model.parameters(), 0.01, eps=1e-3), wrap(model)

    def step(bags):
        (loss := forward(bags)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return model, step


def compiled(model):
    return torch.compile(model, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("name", READING)
def test_a_step_that_reads_the_padding_is_refused_before_it_trains(device, name):
    model, step = stepper(READING[name], device)
    before, step = {key: own.clone() for key, own in model.state_dict().items()}, opspack.graphed(step)
    for n in range(2):
        with pytest.raises(RuntimeError, match=rf'refuses line \d+ of .*test_padding.py, `"{name}".* pad bags.values'):
            step(draw(n, device)[0])
    after = dict(model.state_dict())
    del before["norm.num_batches_tracked"], after["norm.num_batches_tracked"]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in IGNORING if name != "cond"])
def test_a_step_that_ignores_it_is_replayed(device, replays, name):
    (ours, step), (plain, plain_step) = stepper(IGNORING[name], device), stepper(IGNORING[name], device)
    step = opspack.graphed(step)
    for n in range(7):
        close(step(bags := draw(n, device)[0]), plain_step(bags))
    close(dict(ours.state_dict()), dict(plain.state_dict()))
    assert len(replays) >= 3


@settings(max_examples=40)
@given(
    name=st.sampled_from([*READING, *IGNORING]),
    size=st.integers(2, 120),
    seed=st.integers(0, 99),
    mode=st.sampled_from([torch.enable_grad, torch.no_grad, torch.inference_mode]),
    autocast=st.booleans(),
)
def test_any_batch_in_any_mode(name, size, seed, mode, autocast):
    model, (bags, _) = Tokens({**READING, **IGNORING}[name], "cpu"), draw(seed, size=size, longest=30)
    with mode(), torch.autocast("cpu", enabled=autocast):
        if name in READING:
            with pytest.raises(RuntimeError, match="refuses line"):
                opspack.graphed(model)(bags)
        else:
            actual, expected = opspack.graphed(model)(bags), model(bags)
            torch.testing.assert_close(
                actual, expected, **{"rtol": 0.02, "atol": 0.02} if autocast else {"rtol": 1e-4, "atol": 1e-4}
            )


def test_a_compiled_step_is_checked_and_then_compiled():
    with pytest.raises(RuntimeError, match="mean takes in the rows"):
        opspack.graphed(stepper(READING["mean"], "cpu", compiled)[1])(draw(0)[0])
    compiles = []
    step = stepper(
        IGNORING["masked"], "cpu", lambda own: torch.compile(own, backend=lambda graph, _: compiles.append(1) or graph)
    )[1]
    step, plain = opspack.graphed(step), stepper(IGNORING["masked"], "cpu")[1]
    for n in range(5):
        close(step(draw(n)[0]), plain(draw(n)[0]))
    assert len(compiles) == 1


@pytest.mark.parametrize(
    "loss",
    [lambda m, x, bags, live: x.sum(), lambda m, x, bags, live: (x[:, 0] / bags.weights).where(live, 0).sum()],
    ids=["a bias at zero", "zero times infinity"],
)
def test_padding_that_reaches_only_a_gradient(device, loss):
    model, step = stepper(loss, device)
    nn.init.zeros_(model.head.bias)
    with pytest.raises(RuntimeError, match=r"backward\(\)`: \w+ in the backward takes in the rows"):
        opspack.graphed(step)(draw(0, device)[0])


def test_two_features_joined():
    for join in lambda a, b: torch.cat([a[2], b[2]]), lambda a, b: opspack.jagged_concat(a[2], a[1], b[2], b[1]):
        with pytest.raises(RuntimeError, match="mean takes in"):
            opspack.graphed(lambda a, b, join=join: join(a, b).mean())(draw(0)[0], draw(1, longest=30)[0])


def test_an_empty_first_batch_proves_nothing():
    step = opspack.graphed(lambda bags: opspack.jagged_reduce(bags.weights.softmax(0), bags.offsets))
    step(draw(0, longest=0)[0])
    with pytest.raises(RuntimeError, match="softmax takes in"):
        step(draw(0)[0])


@pytest.mark.parametrize(("kind", "rule"), [(opspack.Table, "Adam"), (opspack.DynamicTable, "SGD")])
def test_a_lookup_without_offsets_that_would_train_the_padding_is_named(kind, rule):
    tables = opspack.EmbeddingDict([kind("item", ROWS, DIM)], {"item": "item"})
    optimizer = getattr(opspack.optim, rule)(tables.parameters(), 0.1)

    def step(bags, masked):
        ids = bags.values.where(torch.arange(len(bags.values)) < bags.offsets[-1], -1) if masked else bags.values
        opspack.jagged_reduce(tables.lookup("item", ids), bags.offsets).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    opspack.graphed(step)(draw(0)[0], True)
    with pytest.warns(RuntimeWarning, match="padding of bags.values names; give it the id -1"):
        opspack.graphed(step)(draw(0)[0], False)


def test_a_bias_that_starts_at_zero_is_found_once_it_has_moved():
    model, step = stepper(lambda m, x, bags, live: x.square().sum() + x[0, 0], "cpu")
    nn.init.zeros_(model.head.bias)
    (step := opspack.graphed(step))(draw(0)[0])
    with pytest.raises(RuntimeError, match="sum takes in the rows"):
        step(draw(1)[0])


def test_evaluation_is_checked_too():
    model = Tokens(lambda m, x, bags, live: x[0].sum() if m.training else x.mean(), "cpu")
    step = opspack.graphed(model)
    for n in range(3):
        step(draw(n)[0])
    model.eval()
    with pytest.raises(RuntimeError, match="refuses"):
        step(draw(0)[0])


def test_the_error_names_the_feature_that_is_read():
    step = opspack.graphed(lambda batch: batch["a"].weights.sum() + batch["b"].weights.mean())
    with pytest.raises(RuntimeError, match=r"pad batch\['b'\].values"):
        step({"a": draw(0)[0], "b": draw(1, size=9)[0]})


def test_the_programs_own_sizes_are_not_taken_for_padding():
    layer, width, (bags, _) = nn.Linear(1, 2 * 53), 67, draw(0, size=83, longest=1)
    tables = opspack.EmbeddingDict([opspack.Table("a", 20 * 103, 4), opspack.Table("b", 7, 4)], {"a": "a"})

    def step(bags):
        padded = opspack.jagged_to_padded_dense(bags.weights[:, None], [bags.offsets], [width])
        classes = opspack.jagged_reduce(F.one_hot(bags.values + 1, 60).float(), bags.offsets)
        return layer(padded).mean(2).mean(1).mean(0) + tables.matrix("a").mean() + classes.mean()

    close(opspack.graphed(step)(bags), step(bags))


def test_the_check_can_be_left_out():
    step, (bags, _) = opspack.graphed(torch.nn.Identity(), check_padding=False), draw(0)
    assert len(pickle.loads(pickle.dumps(step))(bags).values) == 64
    close(opspack.graphed(lambda bags: bags.weights.mean(), check_padding=False)(bags), bags.weights.sum() / 64)


def test_checks_that_overlap_leave_the_compiler_on():
    inside, done = threading.Event(), threading.Event()
    other = threading.Thread(target=opspack.graphed(lambda _: (inside.set(), done.wait())), args=draw(0)[:1])
    opspack.graphed(lambda _: (other.start(), inside.wait()))(draw(0)[0])
    done.set()
    other.join()
    assert torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(torch.zeros(())) == 1


def test_torch_has_the_ops_that_are_watched():
    assert all(
        hasattr(torch.ops.aten, name) for name in (*padding._PRODUCTS, *padding._REDUCTIONS, *padding._ON_THE_HOST)
    )
