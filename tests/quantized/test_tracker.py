"""Publishing the rows that changed gives the bytes of quantizing afresh."""

import gc
import itertools
import threading

import pytest
import torch

import opspack
from opspack.quantized import QuantizedTableBatchedEmbedding, RowTracker
from opspack.tbe import observers, ops
from opspack.tbe.kernels.records import Sorted
from tests.tbe import concurrency
from tests.tbe import plain as tbe

SHAPES, FEATURES = [(500, 24), (90, 7), (40, 8)], [0, 1, 0, 2]
FORMATS = {"t0": "int8", "t1": "int4", "t2": "fp16"}


def build(device="cpu", scan=True, **options):
    trained = tbe.build(SHAPES, device, feature_table_map=FEATURES, **options)
    return trained, QuantizedTableBatchedEmbedding.from_float(trained, FORMATS), RowTracker(trained, scan=scan)


def draw(device="cpu"):
    """Two ids a bag, with some padding, and none for the last table."""
    lengths = torch.tensor([[2], [2], [2], [0]]).repeat(1, 4)
    indices, offsets = tbe.draw([SHAPES[table][0] for table in FEATURES], 4, 0, device, lengths)
    indices[::5] = -1
    return indices, offsets


def publish(trained, served, tracker, packed=False):
    changes = tracker.take(served.formats if packed else None)
    for name, (rows, values) in changes.items():
        (served.update_packed_rows if packed else served.update_rows)(name, rows, values)
    assert torch.equal(served.weight, QuantizedTableBatchedEmbedding.from_float(trained, FORMATS).weight)
    return {name: rows.tolist() for name, (rows, _) in changes.items()}


def looked_up(batches):
    ids = torch.stack([indices.view(3, 8) for indices, _ in batches], 1)
    return {name: sorted(set(own.flatten().tolist()) - {-1}) for name, own in (("t0", ids[::2]), ("t1", ids[1]))}


@pytest.mark.parametrize("in_backward", [False, True])
def test_just_the_touched_rows(backend, in_backward):
    trained, served, tracker = build(backend, scan=False)
    optimizer = opspack.optim.SGD(trained.parameters(), lr=0.1, in_backward=in_backward)
    for packed in False, True:
        batches = [draw(backend) for _ in range(4)]
        for first, second in batches[:2], batches[2:]:
            trained(*first).sum().backward()
            trained(*second).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        trained(*draw(backend))  # A lookup alone changes nothing.
        assert publish(trained, served, tracker, packed) == looked_up(batches)
        assert tracker.take() == {}


@pytest.mark.parametrize("cache_rows", [None, 64])
def test_tables_in_host_memory(device, cache_rows):
    trained, served, tracker = build(device, location="host", cache_rows=cache_rows)
    optimizer = opspack.optim.RowwiseAdagrad(trained.parameters(), lr=0.1)
    for packed in False, True:
        batches = [draw(device) for _ in range(6)]
        for batch in batches:
            step(trained, optimizer, batch)
        assert publish(trained, served, tracker, packed) == looked_up(batches)


def step(trained, optimizer, batch, penalty=False):
    loss = trained(*batch).sum()
    (loss + trained.weight.square().sum() if penalty else loss).backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("then_step", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.load_state_dict(tbe.build(SHAPES).state_dict()),
        lambda m: m.load_state_dict(tbe.build(SHAPES).state_dict(), assign=True),
        lambda m: m.reset_parameters(),
        lambda m: m.table("t1")[3].fill_(1),
        lambda m: m.half(),
        lambda m: step(m, torch.optim.SGD(m.parameters(), lr=0.1, weight_decay=0.1), draw()),
        lambda m: step(m, opspack.optim.SGD(m.parameters(), lr=0.1), draw(), penalty=True),
    ],
)
def test_other_writes_count_as_every_row(change, then_step):
    trained, served, tracker = build(scan=False)
    change(trained)
    optimizer = opspack.optim.SGD(trained.parameters(), lr=0.1)
    if then_step:
        step(trained, optimizer, draw())
    assert [len(rows) for rows in publish(trained, served, tracker).values()] == [500, 90, 40]
    step(trained, optimizer, batch := draw())
    assert publish(trained, served, tracker) == looked_up([batch])


def test_trackers_are_independent_and_stop_when_deleted():
    trained, served, tracker = build()
    other, optimizer = RowTracker(trained), opspack.optim.SGD(trained.parameters(), lr=0.1)
    with torch.profiler.profile():  # The ops then go through the dispatcher.
        step(trained, optimizer, batch := draw())
    with pytest.raises(ValueError, match="formats"):
        tracker.take("int3")
    assert list(other.take()) == ["t0", "t1"]
    assert publish(trained, served, tracker) == looked_up([batch])
    del tracker, other
    gc.collect()
    assert not observers.UPDATE_OBSERVERS[trained.weight]


@pytest.mark.gpu
def test_steps_in_a_cuda_graph():
    """The capture would fail on a host sync."""
    trained, served, tracker = build("cuda", scan=False)
    optimizer, batch = opspack.optim.RowwiseAdagrad(trained.parameters(), lr=0.1), draw("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(trained, optimizer, batch)
    for _ in range(2):
        batches = [draw("cuda") for _ in range(3)]
        for indices, _ in batches:
            batch[0].copy_(indices)
            graph.replay()
        assert publish(trained, served, tracker) == looked_up(batches)


@pytest.mark.filterwarnings("ignore:.*into a dense tensor")
def test_fused_stock_steps_and_casts_change_every_row():
    trained, _, tracker = build(scan=False)
    trained(*tbe.draw([SHAPES[table][0] for table in FEATURES], 4, 3)).sum().backward()
    for change in torch.optim.AdamW(trained.parameters(), fused=True).step, lambda: trained.half().float():
        change()
        assert [len(rows) for rows, _ in tracker.take().values()] == [rows for rows, _ in SHAPES]


PLACES = pytest.mark.parametrize(
    "place", [{}, {"location": "host"}, {"location": "host", "cache_rows": 64}], ids=["device", "host", "cached"]
)


@PLACES
@pytest.mark.parametrize(
    "view", [lambda m: m.table("t1"), lambda m: m.state_dict()["tables.t1.weight"], lambda m: m.tables.t1.weight]
)
def test_writes_through_views(device, place, view):
    trained, served, tracker = build(device, scan=False, **place)
    held = view(trained)
    for value in 1, 2:
        held[3] = value
        assert 3 in publish(trained, served, tracker)["t1"]
        assert tracker.take() == {}


@PLACES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_writes_that_torch_does_not_report(device, place, dtype):
    trained, served, tracker = build(device, dtype=dtype, **place)
    step(trained, opspack.optim.SGD(trained.parameters(), lr=0.1), draw(device))
    publish(trained, served, tracker)
    trained.flush()
    trained.weight.data[24 * 7 + 5].neg_()
    trained.table("t1").data[3] = trained.table("t1")[3].flip(0)
    if (table := trained.table("t2")).is_cpu:
        table.view(torch.int16).numpy()[39, -2] ^= 1
    assert publish(trained, served, tracker) == {"t0": [7], "t1": [3]} | ({"t2": [39]} if table.is_cpu else {})
    assert tracker.take() == {}


def test_by_default_take_reads_only_the_changed_rows():
    trained = opspack.TableBatchedEmbedding([opspack.Table("t", 1000, 64)])
    tracker = RowTracker(trained)
    step(trained, opspack.optim.SGD(trained.parameters(), lr=0.1), (torch.tensor([3, 7]), torch.tensor([0, 2])))
    with torch.profiler.profile(profile_memory=True) as profile:
        assert tracker.take()["t"][0].tolist() == [3, 7]
    assert max(event.cpu_memory_usage for event in profile.events()) < trained.weight.nbytes / 10


def test_made_on_meta_or_in_inference_mode():
    trained = opspack.TableBatchedEmbedding([opspack.Table("t", 5, 4)], device="meta")
    tracker = RowTracker(trained, scan=True)
    trained.to_empty(device="cpu").reset_parameters()
    with torch.inference_mode():
        assert tracker.take()["t"][0].tolist() == [0, 1, 2, 3, 4]
        other = RowTracker(trained, scan=True)
    trained.weight.data[4] = 9
    assert tracker.take()["t"][0].tolist() == other.take()["t"][0].tolist() == [1]


@PLACES
def test_an_interrupted_take_loses_nothing(device, place):
    trained, served, tracker = build(device, **place)
    optimizer = opspack.optim.SGD(trained.parameters(), lr=0.1)
    for line in itertools.count():
        step(trained, optimizer, draw(device))
        trained.table("t2").data[line % 40] += 1
        if not concurrency.interrupted(tracker.take, line, "tracker.py", "observers.py"):
            break
        assert publish(trained, served, tracker)["t2"] == [line % 40]
    assert line > 20


@PLACES
def test_an_interrupted_update_is_tracked(device, place):
    trained, _, tracker = build(device, scan=False, **place)
    touched = Sorted(*ops.sort(*(batch := draw(device)), None, trained._spec))
    with pytest.raises(KeyboardInterrupt), observers.updating(trained.weight, touched):
        torch._C._increment_version((trained.weight,))  # As an op does.
        raise KeyboardInterrupt
    assert {name: rows.tolist() for name, (rows, _) in tracker.take().items()} == looked_up([batch])


@PLACES
def test_take_waits_for_an_update(device, place):
    trained, served, tracker = build(device, scan=False, **place)
    touched = Sorted(*ops.sort(*(batch := draw(device)), None, trained._spec))
    row = looked_up([batch])["t0"][0]
    taker = threading.Thread(target=lambda: served.update_rows("t0", *tracker.take()["t0"]))
    with observers.updating(trained.weight, touched):
        taker.start()
        taker.join(0.2)
        trained.weight.data[24 * row : 24 * row + 24] = 3
    taker.join()
    assert served.dequantize("t0")[row].tolist() == [3] * 24


@PLACES
def test_a_thread_publishes_during_training(device, place):
    trained, served, tracker = build(device, **place)
    optimizer = opspack.optim.RowwiseAdagrad(trained.parameters(), lr=0.1)

    def send():
        for name, (rows, values) in tracker.take().items():
            served.update_rows(name, rows, values)

    with concurrency.meanwhile(device, send):
        for _ in range(100):
            step(trained, optimizer, draw(device))
    publish(trained, served, tracker)


@pytest.mark.gpu
def test_a_graph_from_before_the_tracker():
    trained, served, _ = build("cuda")
    del _
    optimizer, batch = opspack.optim.SGD(trained.parameters(), lr=0.1), draw("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(trained, optimizer, batch)
    tracker = RowTracker(trained, scan=True)
    graph.replay()
    assert publish(trained, served, tracker) == looked_up([batch])
