"""A cached module gives the results of one on the device, whoever else uses it or writes to its tables meanwhile."""

import copy
import itertools
import multiprocessing
import threading

import pytest
import torch

import opspack
from tests.tbe import concurrency, plain
from tests.tbe.test_host import EVEN, MIXED, Run, assert_same, batches, pair, train_both, trained_pair


def in_turn(call, some):
    cycle = itertools.cycle(some)
    return lambda: call(*next(cycle))


@pytest.mark.parametrize("shapes", [EVEN, MIXED], ids=["even", "mixed"])
def test_threads_look_up(device, shapes):
    resident, host = pair(shapes, device, 12)
    train_both(resident, host, some := batches(shapes, device, 8))
    cases = [(batch, resident.module(*batch).detach()) for batch in some]

    @torch.inference_mode()
    def check(batch, expected):
        assert_same(host.module(*batch), expected)

    with concurrency.meanwhile(device, in_turn(check, cases), in_turn(check, cases[::-1])):
        for case in cases * 15:
            check(*case)
    assert_same(host.state(), resident.state())


@pytest.mark.parametrize(
    "job",
    [
        lambda run, batch: run.module.prefetch(*batch),
        lambda run, batch: run.module(*batch),
        lambda run, batch: (run.module.prefetch(*batch), run.module.state_dict(), run.optimizer.state_dict()),
        lambda run, batch: (run.module.cache_stats(), copy.deepcopy(run.module)),
        lambda run, batch: opspack.QuantizedTableBatchedEmbedding.from_float(run.module, "int8"),
    ],
    ids=["prefetch", "lookup", "checkpoint", "copy", "quantize"],
)
def test_training_beside_another_thread(device, job):
    """Trainable per-sample weights make backward read the cache, which on a GPU is from autograd's thread."""
    resident, host = pair(EVEN, device, 12)
    some = batches(EVEN, device, 60)

    def train(run):
        weights = [torch.ones(len(indices), device=device, requires_grad=True) for indices, _ in some]
        return [(run.step((*batch, own)), own.grad) for batch, own in zip(some, weights, strict=True)]

    with concurrency.meanwhile(device, in_turn(lambda *batch: job(host, batch), some)):
        results = train(host)
    assert_same([results, host.state()], [train(resident), resident.state()])


def test_loading_beside_a_loader_thread(device):
    resident, host = trained_pair(device)
    saved, some = resident.state(), batches(EVEN, device, 3)
    options = resident.optimizer.state_dict()["param_groups"]
    with concurrency.meanwhile(device, in_turn(host.module.prefetch, some)):
        for _ in range(15):
            for run in resident, host:
                run.module.load_state_dict(saved[0])
                run.optimizer.load_state_dict({"state": saved[1], "param_groups": options})
            train_both(resident, host, some)
    assert_same(host.state(), resident.state())


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_fork_beside_a_loader_thread():
    resident, host = trained_pair("cpu")
    some = batches(EVEN, "cpu", 4)
    expected = [resident.module(*batch).detach() for batch in some]

    def check():
        torch.set_num_threads(1)
        assert_same([host.module(*batch) for batch in some], expected)

    with concurrency.meanwhile("cpu", in_turn(host.module.prefetch, some)):
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
            child.start()
            child.join(60)
            assert child.exitcode == 0


STATE = "tables.t0.exp_avg"
WRITES = {
    "weight": lambda run, state: run.module.weight.detach().neg_(),
    "data": lambda run, state: run.module.weight.data.neg_(),
    "assigned state": lambda run, state: run.optimizer.state[run.module.weight].__setitem__(STATE, 0.5),
    "held state": lambda run, state: state.fill_(0.5),
    "state's data": lambda run, state: state.data.fill_(0.5),
}


@pytest.mark.parametrize("prefetches", [False, True])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_after_a_flush(device, write, prefetches):
    runs, some = pair(EVEN, device, 25), batches(EVEN, device, 2)
    states = [run.optimizer.state[run.module.weight][STATE] for run in runs]
    train_both(*runs, some)
    for run, state in zip(runs, states, strict=True):
        run.module.flush()
        if prefetches:
            run.module.prefetch(*some[0])
        write(run, state)
    train_both(*runs, some)
    assert_same(*(run.state() for run in runs))


@pytest.mark.parametrize("then", [lambda m, batch: m(*batch), lambda m, _: m.state_dict(), lambda m, _: m.flush()])
def test_a_write_to_state_under_newer_rows_warns(device, then):
    run, (batch,) = Run(EVEN, device, location="host", cache_rows=25), batches(EVEN, device, 1)
    held = run.optimizer.state[run.module.weight][STATE]
    run.step(batch)
    held.zero_()
    with pytest.warns(RuntimeWarning, match=r"call flush\(\) first"):
        then(run.module, batch)


@pytest.mark.parametrize("call", [lambda m, batch: m(*batch), lambda m, _: m.flush()], ids=["lookup", "flush"])
def test_an_interrupt_anywhere_loses_nothing(device, call):
    resident, host = trained_pair(device)
    for point in itertools.count():
        (batch,) = batches(EVEN, device, 1)
        if not concurrency.interrupted(lambda: call(host.module, batch), point, "row_cache.py"):  # noqa: B023
            break
        other = threading.Thread(target=host.module.cache_stats, daemon=True)
        other.start()
        other.join(60)
        assert not other.is_alive()
        train_both(resident, host, batches(EVEN, device, 3))
    assert point > 20
    assert_same(host.state(), resident.state())


@pytest.mark.gpu
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_between_replays(write):
    resident, host = runs = pair(EVEN, "cuda", 25)
    states = [run.optimizer.state[run.module.weight][STATE] for run in runs]
    batch, graph = plain.draw([60, 9], 4, 0, "cuda", torch.full((2, 4), 3)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = host.step(batch)
    for _ in range(3):
        graph.replay()
        assert_same(output, resident.step(batch))
        for run, state in zip(runs, states, strict=True):
            run.module.flush()
            write(run, state)
    assert_same(host.state(), resident.state())


@pytest.mark.gpu
def test_graphs_captured_on_different_streams():
    resident, host = trained_pair("cuda")
    for batch in batches(EVEN, "cuda", 2):
        graph = torch.cuda.CUDAGraph()
        with torch.no_grad(), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            output = host.module(*batch)
        graph.replay()
        assert_same(output, resident.module(*batch))


@pytest.mark.gpu
def test_a_prefetch_waits_for_a_write_on_another_stream():
    (resident, host), (batch,), side = trained_pair("cuda"), batches(EVEN, "cuda", 1), torch.cuda.Stream()
    for run in resident, host:
        run.module.flush()
        torch.cuda._sleep(100_000_000)
        run.module.weight.detach().neg_()
    with torch.cuda.stream(side):
        host.module.prefetch(*batch)
    train_both(resident, host, [batch])
