"""Publishing the rows that changed gives the bytes of quantizing afresh."""

import gc

import pytest
import torch

import opspack
from opspack.quantized import QuantizedTableBatchedEmbedding, RowTracker
from opspack.tbe.observers import UPDATE_OBSERVERS
from tests.tbe import plain as tbe

SHAPES, FEATURES = [(500, 24), (90, 7), (40, 8)], [0, 1, 0, 2]
FORMATS = {"t0": "int8", "t1": "int4", "t2": "fp16"}


def build(device="cpu", **options):
    trained = tbe.build(SHAPES, device, feature_table_map=FEATURES, **options)
    return trained, QuantizedTableBatchedEmbedding.from_float(trained, FORMATS), RowTracker(trained)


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
    trained, served, tracker = build(backend)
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
    trained, served, tracker = build()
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
    assert not UPDATE_OBSERVERS[trained.weight]


@pytest.mark.gpu
def test_steps_in_a_cuda_graph():
    """The capture would fail on a host sync."""
    trained, served, tracker = build("cuda")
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
    trained, _, tracker = build()
    trained(*tbe.draw([SHAPES[table][0] for table in FEATURES], 4, 3)).sum().backward()
    for change in torch.optim.AdamW(trained.parameters(), fused=True).step, lambda: trained.half().float():
        change()
        assert [len(rows) for rows, _ in tracker.take().values()] == [rows for rows, _ in SHAPES]
