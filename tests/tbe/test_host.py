"""Tables in host memory equal tables on the device, bit for bit, whatever their cache does."""

import copy
import gc
import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opspack
from opspack import Table, TableBatchedEmbedding
from opspack.runtime import dispatch
from opspack.transfer import rows
from tests import emulator
from tests.tbe import plain

EVEN, MIXED = [(60, 8), (9, 8)], [(60, 6), (9, 264), (30, 4), (5, 6)]


class Run:
    def __init__(self, shapes, device, optimizer="PartialRowwiseAdam", **options):
        torch.manual_seed(0)
        tables = [Table(f"t{i}", *shape) for i, shape in enumerate(shapes)]
        self.module = self.call = TableBatchedEmbedding(tables, device=device, dtype=torch.float16, **options)
        self.optimizer = getattr(opspack.optim, optimizer)(self.module.parameters(), lr=0.05)

    def step(self, batch, between=lambda: None):
        output = self.call(*batch)
        output.float().sin().sum().backward()
        between()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return output.detach()

    def state(self):
        return copy.deepcopy([self.module.state_dict(), self.optimizer.state_dict()["state"]])


def pair(shapes, device, cache_rows, **options):
    return Run(shapes, device, **options), Run(shapes, device, location="host", cache_rows=cache_rows, **options)


def batches(shapes, device, count, size=4):
    return [plain.draw([count for count, _ in shapes], size, 4, device) for _ in range(count)]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, check_device=False)


def train_both(resident, host, some):
    for batch in some:
        assert_same(host.step(batch), resident.step(batch))


@pytest.mark.parametrize("cache_rows", [None, 1, 25, 1000])
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (EVEN, {"kernel": "v1"}),
        (EVEN, {"pooling": "none"}),
        (MIXED, {"kernel": "v2", "optimizer": "Adam"}),
    ],
    ids=["v1", "unpooled", "mixed v2"],
)
def test_equals_device_tables(backend, cache_rows, shapes, options):
    resident, host = pair(shapes, backend, cache_rows, **options)
    train_both(resident, host, batches(shapes, backend, 8))
    assert_same(host.state(), resident.state())
    stats, cached = host.module.cache_stats(), bool(cache_rows) and backend in dispatch.NATIVE
    assert (stats["misses"] > 0) == cached
    if cache_rows != 1:  # Its one row may be in every batch.
        assert (stats["evictions"] > 0) == (cached and cache_rows < 1000)


@given(data=st.data())
def test_any_order_of_calls(device, data):
    resident, host = pair(EVEN, device, data.draw(st.integers(1, 70)))
    some = batches(EVEN, device, 6)
    actions = {
        "nothing": lambda run: None,
        "prefetch": lambda run: run.module.prefetch(*other),
        "flush": lambda run: run.module.flush(),
        "lookup": lambda run: run.module(*other).float().sum().backward(),
        "write": lambda run: run.module.table("t0")[::2].neg_(),
        "reload": lambda run: run.optimizer.load_state_dict(run.optimizer.state_dict()),
    }
    for batch in some:
        other, action = data.draw(st.sampled_from(some)), actions[data.draw(st.sampled_from(list(actions)))]
        assert_same(*(run.step(batch, lambda: action(run)) for run in (host, resident)))  # noqa: B023
    assert_same(host.state(), resident.state())


@pytest.mark.parametrize("emulated", [False, True], ids=["native", "emulator"])
def test_least_recently_used_rows_go_first(device, emulated, monkeypatch):
    if emulated and device == "cpu":
        emulator.install(monkeypatch)
    module = Run([(60, 8)], device, location="host", cache_rows=3).module

    def lookup(*ids, call=module):
        before = module.cache_stats()
        call(torch.tensor(ids, device=device), torch.tensor([0, len(ids)], device=device))
        return [count - before[name] for name, count in module.cache_stats().items()]

    assert [lookup(1, 1, -1), lookup(2), lookup(3), lookup(1)] == [[0, 2, 0], [0, 1, 0], [0, 1, 0], [1, 0, 0]]
    assert [lookup(4), lookup(1, 3, 4), lookup(2)] == [[0, 1, 1], [3, 0, 0], [0, 1, 1]]
    assert [lookup(7, 8, call=module.prefetch), lookup(2, 7, 8)] == [[0, 0, 2], [3, 0, 0]]
    assert lookup(2, 10, 11, 12, 13, 14) == [1, 5, 2]
    assert lookup(2, 10, 11, 12, 13, 14) == [3, 3, 0]
    module.flush()
    assert lookup(2, 10, 11, 12, 13, 14) == [0, 6, 0]


def test_many_moves(backend):
    """Enough for several blocks, a sort of several tiles, and rows that are written back before they are evicted."""
    shapes = [(40_000, 8), (9, 8)]
    resident, host = pair(shapes, backend, 14_000, kernel="v1")
    train_both(resident, host, [batches(shapes, backend, 1, size)[0] for size in [1200] + [500] * 20 + [1200]])
    assert_same(host.state(), resident.state())


def test_per_sample_weights_see_cached_rows(backend):
    runs = pair(EVEN, backend, 25)
    (indices, offsets), grads = batches(EVEN, backend, 1)[0], []
    for run in runs:
        run.step((indices, offsets))
        weights = torch.ones(len(indices), device=backend, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            run.step((indices, offsets, weights))
        grads.append(weights.grad)
    assert_same(*grads)


def test_compiled(device):
    resident, host = pair(EVEN, device, 25)
    host.call = torch.compile(host.module, fullgraph=True, dynamic=True)
    train_both(resident, host, batches(EVEN, device, 5))
    assert_same(host.state(), resident.state())
    assert host.module.cache_stats()["hits"] > 0


def test_checkpoint_loads_over_a_dirty_cache(device):
    resident, host = pair(EVEN, device, 25)
    some = batches(EVEN, device, 6)
    resident.step(some[0])
    host.step(some[1])
    host.module.load_state_dict(resident.module.state_dict())
    host.step(some[2])
    host.optimizer.load_state_dict(resident.optimizer.state_dict())
    host.module.load_state_dict(resident.module.state_dict())
    train_both(resident, host, some)
    assert_same(host.state(), resident.state())


def test_optimizer_state_outlives_the_module(device):
    resident, host = pair(EVEN, device, 25)
    train_both(resident, host, batches(EVEN, device, 2))
    optimizer = host.optimizer
    del host
    gc.collect()
    assert_same(optimizer.state_dict()["state"], resident.optimizer.state_dict()["state"])


def test_a_new_optimizer_takes_over(device):
    runs = pair(EVEN, device, 25)
    train_both(*runs, batches(EVEN, device, 2))
    old = [run.optimizer for run in runs]
    for run in runs:
        run.optimizer = opspack.optim.SGD(run.module.parameters(), lr=0.1)
    train_both(*runs, batches(EVEN, device, 2))
    for run, optimizer in zip(runs, old, strict=True):
        run.optimizer = optimizer
    train_both(*runs, batches(EVEN, device, 2))
    assert_same(*(run.state() for run in runs))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_copies(device, duplicate):
    resident, host = pair(EVEN, device, 25)
    train_both(resident, host, batches(EVEN, device, 2))
    other, before = duplicate(host), resident.state()
    train_both(resident, other, batches(EVEN, device, 2))
    assert_same([other.state(), host.state()], [resident.state(), before])
    assert other.module.table("t0").is_cpu


def test_conversions(device):
    runs = pair(EVEN, device, 25)
    for target in [("cpu",), (device,), (device,), (torch.bfloat16,), ()]:
        train_both(*runs, batches(EVEN, runs[0].module.weight.device, 2))
        for run in runs if target else ():
            run.module.to(*target)
    assert_same(*(run.state() for run in runs))
    assert runs[1].module.table("t0").is_cpu and runs[1].module.cache_stats()["misses"] > 0


def test_from_embedding_bags(device):
    bag = torch.nn.EmbeddingBag(9, 8, mode="sum")
    module = TableBatchedEmbedding.from_embedding_bags([bag], location="host", cache_rows=4, device=device)
    assert_same(module(torch.arange(9, device=device), torch.arange(10, device=device)), bag.weight)


@pytest.mark.filterwarnings("ignore:.*into a dense tensor")
@pytest.mark.parametrize("fused", [False, True])
def test_stock_optimizer_leaves_no_stale_rows(device, fused):
    runs = pair(EVEN, device, 1000)
    for run in runs:
        run.module.float()
        run.optimizer = torch.optim.SGD(run.module.parameters(), lr=0.1, fused=fused)
    train_both(*runs, batches(EVEN, device, 4))


def trained_pair(device):
    runs = pair(EVEN, device, 25)
    train_both(*runs, batches(EVEN, device, 4))
    return runs


@pytest.mark.parametrize("copies_made", range(6))
def test_an_interrupted_lookup_loses_nothing(device, copies_made, monkeypatch):
    resident, host = trained_pair(device)
    calls, copy_rows = iter(range(copies_made + 1)), rows.copy_rows

    def interrupted(*arguments, **options):
        if next(calls, None) == copies_made:
            raise KeyboardInterrupt
        copy_rows(*arguments, **options)

    monkeypatch.setattr(rows, "copy_rows", interrupted)
    with pytest.raises(KeyboardInterrupt):
        host.module(*batches(EVEN, device, 1)[0])
    train_both(resident, host, batches(EVEN, device, 2))
    assert_same(host.state(), resident.state())


@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_cached_updates(strict):
    (resident, host), (batch,), file = trained_pair("cpu"), batches(EVEN, "cpu", 1), io.BytesIO()
    torch.export.save(torch.export.export(host.module, batch, strict=strict), file)
    file.seek(0)
    assert_same(torch.export.load(file).module()(*batch), resident.module(*batch))


def test_copy_that_reaches_the_optimizer_first(device):
    resident, host = trained_pair(device)
    assert_same(copy.deepcopy((host.optimizer, host.module))[1].state_dict(), resident.module.state_dict())


def test_a_shallow_copy_shares_the_cache(device):
    resident, host = trained_pair(device)
    host.call = copy.copy(host.module)
    train_both(resident, host, batches(EVEN, device, 2))
    assert host.call.cache_stats() == host.module.cache_stats()
    assert_same(copy.deepcopy(host.module).state_dict(), resident.module.state_dict())


def test_sharing_a_state_dict_leaves_the_tables_in_place(device):
    resident, host = trained_pair(device)
    address = host.module.weight.data_ptr()
    for tensor in host.module.state_dict().values():
        tensor.share_memory_()
    gc.collect()
    assert host.module.weight.data_ptr() == address
    train_both(resident, host, batches(EVEN, device, 2))
    assert_same(host.state(), resident.state())


def test_share_memory_is_refused():
    with pytest.raises(RuntimeError, match="cannot be put in shared memory"):
        Run(EVEN, "cpu", location="host").module.share_memory()


def test_a_write_under_newer_rows_warns(device):
    run = Run(EVEN, device, location="host", cache_rows=25)
    held, (batch,) = run.module.table("t0"), batches(EVEN, device, 1)
    run.step(batch)
    held.zero_()
    with pytest.warns(RuntimeWarning, match="write through a fresh table"):
        run.module(*batch)


def test_bad_ids(backend):
    module = Run(EVEN, backend, location="host", cache_rows=25, kernel="v1").module
    batch = torch.tensor([1, 9], device=backend), torch.tensor([0, 1, 2], device=backend)
    module.prefetch(*batch)
    with pytest.raises(IndexError, match=r"indices\[1\] = 9 is no row of table 't1'"):
        module(*batch)
        opspack.check()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"location": "ssd"}, "location must be 'device' or 'host', got 'ssd'"),
        ({"cache_rows": 5}, "cache_rows=5 needs location='host'"),
        ({"location": "host", "cache_rows": -1}, "cache_rows must be from 0 to .* got -1"),
        ({"location": "host", "cache_rows": 0.1}, "cache_rows must be an int or None, got 0.1"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Run(EVEN, "cpu", **options)


@pytest.mark.gpu
def test_tables_and_state_take_no_device_memory():
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run = Run([(200_000, 128)], "cuda", "Adam", location="host", cache_rows=1000)
    run.step(batches([(200_000, 128)], "cuda", 1)[0])
    assert all(tensor.is_pinned() for tensor in run.module.state_dict().values())
    assert torch.cuda.max_memory_allocated() - held < run.module.weight.nbytes / 10


@pytest.mark.gpu
@pytest.mark.parametrize("cache_rows", [2000, 50_000])
def test_prefetch_on_a_side_stream(cache_rows):
    shapes, side = [(100_000, 64), (50, 64)], torch.cuda.Stream()
    resident, host = pair(shapes, "cuda", cache_rows)
    some = batches(shapes, "cuda", 21, size=4000)
    torch.cuda.synchronize()

    def prefetch(batch, delay):
        with torch.cuda.stream(side):
            torch.cuda._sleep(delay)
            host.module.prefetch(*batch)

    outputs = []
    for i in range(20):
        torch.cuda._sleep(i % 3 * 3_000_000)
        outputs.append(host.step(some[i], lambda i=i: prefetch(some[i + 1], i % 4 * 2_000_000)))
    assert_same(outputs, [resident.step(batch) for batch in some[:20]])
    assert_same(host.state(), resident.state())


@pytest.mark.gpu
def test_step_in_a_cuda_graph():
    resident, host = pair(EVEN, "cuda", 25)
    some = [plain.draw([60, 9], 4, 0, "cuda", torch.full((2, 4), 3)) for _ in range(6)]
    indices, offsets = some[0][0].clone(), some[0][1]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = host.step((indices, offsets))
    for batch in some:
        indices.copy_(batch[0])
        host.module.prefetch(*some[0])
        graph.replay()
        assert_same(output, resident.step(batch))
    assert_same(host.state(), resident.state())
    with pytest.raises(RuntimeError, match="make the optimizer before the capture"):
        opspack.optim.Adam(host.module.parameters())
