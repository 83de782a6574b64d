"""The arguments and results of a graphed step, and what it says when it cannot serve."""

import dataclasses
import gc
import itertools
import pickle
import random
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opspack
from opspack.runtime import nvrtc
from opspack.runtime.sources import Source
from tests import emulator
from tests.capture.models import ROWS, close, draw, twins

pytestmark = pytest.mark.filterwarnings("error:the step of opspack.graphed")
gpu = pytest.mark.gpu
SCALE = 1.0


@dataclasses.dataclass(frozen=True, slots=True)
class Request:
    features: dict
    factor: float


def test_nested_arguments_and_results(device, replays):
    @opspack.graphed
    def step(request, *, extra):
        sums = {
            name: opspack.jagged_reduce(own.weights[:, None], own.offsets) for name, own in request.features.items()
        }
        return [Request(sums, request.factor), extra[0] * request.factor]

    for n in range(10):
        features, factor = {f"f{m}": draw(n + m, device)[0] for m in range(12)}, float(n // 5)
        result, product = step(Request(features, factor), extra=(extra := torch.rand(3, 2, device=device).T,))
        for name, bags in features.items():
            close(result.features[name][:, 0], torch.segment_reduce(bags.weights, "sum", offsets=bags.offsets))
        close(product, extra * factor)
    assert len(replays) == 5 and result.factor == 1


@given(
    dtype=st.sampled_from([torch.bool, torch.uint8, torch.float16, torch.int32, torch.float64]),
    width=st.sampled_from([0, 1, 3, 700]),
    lengths=st.lists(st.integers(0, 40), min_size=5, max_size=5),
    start=st.integers(0, 3),
    index=st.sampled_from([torch.int32, torch.int64]),
)
def test_values_arrive_whole_and_padded_with_zeros(device, dtype, width, lengths, start, index):
    step = opspack.graphed(lambda bags: bags)
    for length in lengths:
        values = torch.randint(1, 99, (start + length, width), device=device).to(dtype)[start:]
        offsets = torch.tensor([7, 0, length // 2, length], dtype=index, device=device)[1:]
        padded = step(opspack.Jagged(values, offsets))
        assert padded.values[:length].equal(values) and not padded.values[length:].any()
        assert padded.offsets.equal(offsets) and padded.weights is None


def test_writes_reach_the_callers_tensor(device, replays):
    total, step = torch.zeros(2, device=device), opspack.graphed(lambda total, x: total.add_(x))
    for _ in range(5):
        step(total, torch.ones(2, device=device))
    assert total.tolist() == [5, 5] and len(replays) == 3


def test_globals_closures_and_options_choose_the_graph(device, monkeypatch, replays):
    options, table, shift = types.SimpleNamespace(power=1, unread=0), {"terms": [0.0]}, 0.0
    step = opspack.graphed(lambda x: (x * SCALE + shift) ** options.power + sum(table["terms"]))

    def check():
        for _ in range(3):
            options.unread += 1
            close(step(x := torch.rand(3, device=device)), step.__wrapped__(x))

    check()
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    check()
    shift = 1.0
    check()
    options.power = 2
    check()
    table["terms"].append(5.0)
    check()
    assert len(set(replays)) == len(replays) == 5


def counts_and_reads(state, x):
    state.count += 1
    return x * state.count


def rebinds(state, x):
    state.total = state.total + x
    return state.total


def collects(state, x):
    state.seen.append(x + 1)
    return torch.stack([x] * 2)


UNREPEATABLE = {
    "state.count is new at every call": counts_and_reads,
    "state.total": rebinds,
    "state.seen": collects,
    "draws from .*state.numbers": lambda state, x: x * next(state.numbers),
    "draws from Python's random module": lambda state, x: x * random.random(),
    "returns a SimpleNamespace": lambda state, x: types.SimpleNamespace(y=x + 1),
}


@pytest.mark.parametrize("message", UNREPEATABLE)
def test_what_a_replay_would_not_repeat_runs_directly_and_is_named(device, replays, message):
    results = []
    with pytest.warns(RuntimeWarning, match=f"runs without a CUDA graph, because .*{message}"):
        for function in UNREPEATABLE[message], opspack.graphed(UNREPEATABLE[message]):
            random.seed(0)
            state = types.SimpleNamespace(count=0, total=0, seen=[], numbers=itertools.count())
            returned = [function(state, torch.full((1,), float(n), device=device)) for n in range(18)]
            results.append([*(getattr(own, "y", own) for own in returned), *state.seen])
    close(*results)
    assert not replays


@pytest.mark.parametrize("name", ["factor", "x"])
def test_an_argument_that_never_repeats_is_named(device, name):
    step = opspack.graphed(lambda x, factor: x * factor)
    with pytest.warns(RuntimeWarning, match=f"the argument {name} is new at every call"):
        for n in range(20):
            x, factor = torch.ones(n if name == "x" else 1, device=device), n if name == "factor" else 1
            close(step(x, factor), x * factor)


def test_a_stock_optimizer_that_cannot_be_called_between_graphs(device, replays):
    weight = torch.nn.Parameter(torch.ones(1, device=device))
    optimizer = torch.optim.SGD([weight], 1.0)
    bound = optimizer.step
    ways = {"closure": lambda: optimizer.step(lambda: None), "holds on to the step method": lambda: bound()}
    for message, update in ways.items():
        step = opspack.graphed(lambda update=update: (weight.sum().backward(), update(), optimizer.zero_grad()))
        with pytest.warns(RuntimeWarning, match=message):
            for _ in range(4):
                step()
    assert weight.item() == -7 and not replays


def test_gradients_do_not_cross_its_edge_in_silence(device):
    layer, x = torch.nn.Linear(2, 2).to(device), torch.ones(2, device=device)
    step = opspack.graphed(layer)
    for _ in range(4):
        with pytest.raises(NotImplementedError, match=r"call backward\(\) inside the step"):
            step(x).sum().backward()
    with pytest.warns(RuntimeWarning, match="input requires grad"):
        step(x.requires_grad_()).sum().backward()
    close(x.grad, layer.weight.sum(0))


@pytest.mark.parametrize("functional", [False, True])
def test_torchs_embedding_bag_gets_no_padding(device, functional):
    bag, (bags, _) = torch.nn.EmbeddingBag(ROWS, 2, device=device), draw(0, device)
    weight = bag.weight
    if functional:
        step = opspack.graphed(lambda bags: torch.nn.functional.embedding_bag(bags.values, weight, bags.offsets[:-1]))
    else:
        step = opspack.graphed(lambda bags: bag(bags.values, bags.offsets[:-1]))
    with pytest.warns(RuntimeWarning, match="EmbeddingBag would add the padding"):
        close(step(bags), bag(bags.values, bags.offsets[:-1]))


def test_a_changed_container_is_named():
    with pytest.warns(RuntimeWarning, match="only a copy"):
        opspack.graphed(lambda losses: losses.append(1))([])


def test_a_step_that_waits_names_its_line_and_the_process_goes_on(device, replays):
    model = twins(device)[0]
    optimizer, waits = opspack.optim.SGD(model.parameters(), 0.1), True

    @opspack.graphed
    def step(batch):
        (loss := model(*batch)).backward()
        optimizer.step()
        if waits:
            return optimizer.zero_grad(), loss.item()
        return optimizer.zero_grad(), loss

    for n in range(3):
        step(draw(n, device))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"line \d+ of .*test_calls.py, `return .* loss.item\(\)`"):
            step(draw(2, device))
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert torch.rand(9, device=device).std() > 0 and all(own.grad is None for own in model.parameters())
    waits = False
    for n in range(5):
        step(draw(n, device))
    assert len(replays) == 2


@gpu
@pytest.mark.parametrize(
    "act",
    [lambda x: torch.cuda.synchronize(), lambda x: x[x > 0], lambda x: torch.tensor([1.0], device="cuda"), str],
    ids=["synchronize", "mask", "copy", "print"],
)
def test_other_ways_to_fail(act):
    step, x = opspack.graphed(lambda x: (act(x), torch.rand_like(x))[1]), torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match=r"cannot capture line \d+ of .*test_calls.py"):
        for _ in range(3):
            step(x)
    assert torch.rand(2, device="cuda").isfinite().all() and torch.ones(2).pin_memory().is_pinned()
    torch.cuda.empty_cache()


@gpu
@pytest.mark.filterwarnings("ignore:.*AccumulateGrad node's stream")
def test_a_loss_from_the_plain_loop_is_named(replays):
    layer, x = torch.nn.Linear(2, 2).cuda(), torch.ones(2, device="cuda")
    step, kept = opspack.graphed(lambda x: (layer(x).sum().backward(), layer.zero_grad())), layer(x)
    with pytest.raises(RuntimeError, match="still holds the autograd graph"):
        for _ in range(3):
            step(x)
    del kept
    gc.collect()
    step(x)
    assert len(replays) == 1


@gpu
def test_dropout_draws_as_in_the_plain_loop(replays):
    layer, x = torch.nn.Dropout(), torch.ones(64, device="cuda")
    results = []
    for function in layer, opspack.graphed(layer):
        torch.manual_seed(1)
        results.append([function(x) for _ in range(6)])
    close(*results)
    assert len(replays) == 4


@gpu
def test_an_enclosing_autocast_freezes_no_weight(replays):
    layer, x = torch.nn.Linear(4, 4, bias=False).cuda(), torch.ones(1, 4, device="cuda")
    step = opspack.graphed(layer)
    with torch.autocast("cuda"):
        for _ in range(3):
            step(x)
    with torch.no_grad():
        layer.weight.fill_(1)
    with torch.autocast("cuda"):
        assert step(x).tolist() == [[4] * 4] and len(replays) == 2


@gpu
def test_host_batches_may_be_overwritten_at_once(replays):
    weight = torch.ones(1, device="cuda")
    step, buffer = opspack.graphed(lambda x: (torch.cuda._sleep(10**6), x * weight)[1]), torch.empty(2**20).pin_memory()
    results = [step(buffer.fill_(n)) for n in range(8)]
    assert [own.unique().item() for own in results] == list(range(8)) and len(replays) == 6


@gpu
def test_a_quantized_module_is_served_in_inference_mode(replays):
    served = opspack.QuantizedTableBatchedEmbedding.from_float(twins("cuda")[0].tables, "int8")
    serve = opspack.graphed(lambda bags: served(*bags))
    with torch.inference_mode():
        for n in range(6):
            close(serve(draw(n)[0]), served(*draw(n, "cuda")[0]))
    assert len(replays) == 3


@gpu
def test_a_bad_id_is_reported():
    tables = twins("cuda")[0].tables
    step, (bags, _) = opspack.graphed(torch.no_grad()(lambda bags: tables(*bags))), draw(0, "cuda")
    for _ in range(4):
        expected = step(bags)
    step(bags._replace(values=bags.values + ROWS))
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match="item"):
        step(bags)
    close(step(bags), expected)


def beyond_the_values(step, bags):
    with pytest.raises(
        ValueError, match=rf"bags.offsets has the entry \d+, but there are {len(bags.values) - 1} values"
    ):
        step(opspack.Jagged(bags.values[1:], bags.offsets, bags.weights[1:]))
        opspack.check()


def test_padding_does_not_hide_an_offset_beyond_the_values(device):
    step, (bags, _) = opspack.graphed(lambda bags: bags.values + 1), draw(0, device)
    for _ in range(4):
        step(bags)
    beyond_the_values(step, bags)


def test_nor_on_the_cpu():
    beyond_the_values(opspack.graphed(lambda bags: None), draw(0)[0])


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("values", [1], "values must be a tensor .* got list"),
        ("offsets", torch.zeros(2), "offsets must be a vector of int32 or int64, got torch.float32"),
        ("weights", torch.ones(1), r"weights must be None, or .* got torch.float32 of shape \[1\]"),
    ],
)
def test_a_malformed_jagged(field, value, message):
    with pytest.raises(ValueError, match=rf"batch\['a'\].{message}"):
        opspack.graphed(lambda batch: None)({"a": draw(0)[0]._replace(**{field: value})})


def test_bad_arguments_and_pickles():
    with pytest.raises(TypeError, match="step must be a function or a module, got Tensor"):
        opspack.graphed(torch.ones(1))
    with pytest.raises(TypeError, match="optimizers must hold Optimizers, got GradScaler"):
        opspack.graphed(abs, [torch.amp.GradScaler("cpu")])
    assert pickle.loads(pickle.dumps(opspack.graphed(torch.nn.ReLU())))(-torch.ones(1)) == 0


@pytest.mark.skipif(not emulator.has_nvrtc(), reason="needs NVRTC")
def test_the_kernel_compiles():
    assert b"stage" in nvrtc.binary(Source.of("capture/stage.cu", {}), 90).read_bytes()
