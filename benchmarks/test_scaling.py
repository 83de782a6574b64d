"""How time and memory grow from the usual size to ten times the batch, the bags, the tables or the rows."""

import gc
import time
from itertools import accumulate, count

import pytest
import torch

import opspack
from benchmarks.conftest import RESULTS
from benchmarks.workloads import Shape, Workload


def workload(tables=8, rows=100_000, bag=20, batch=4096):
    return Workload([Shape(rows, 64, bag)] * tables, batch, ragged=True)


USUAL = workload()
TENFOLD = {
    "batch": workload(batch=40_960),
    "bag": workload(bag=200),
    "tables": workload(tables=80),
    "rows": workload(rows=1_000_000),
}


def training_step(work, batch, device):
    module = work.module(device)
    optimizer = opspack.optim.RowwiseAdagrad(module.parameters())
    grad = torch.randn(work.output_shape(batch), device=device)

    def step():
        module(batch.indices, batch.offsets).backward(grad)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _step_by_name(table, work, batch, device, turn=lambda ids: ids):
    names = [f"t{number}" for number in range(len(work.shapes))]
    tables = [table(name, shape.rows, shape.dim) for name, shape in zip(names, work.shapes, strict=True)]
    module = opspack.EmbeddingDict(tables, dict(zip(names, names, strict=True)), device=device)
    optimizer = opspack.optim.RowwiseAdagrad(module.parameters())
    offsets = batch.offsets.unfold(0, work.batch + 1, work.batch)
    features = {name: (batch.indices[own[0] : own[-1]], own - own[0]) for name, own in zip(names, offsets, strict=True)}

    def step():
        outputs = module({name: opspack.Jagged(turn(ids), own) for name, (ids, own) in features.items()})
        torch.cat([*outputs.values()], 1).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def step_by_name(work, batch, device):
    return _step_by_name(opspack.Table, work, batch, device)


def dynamic_step(work, batch, device):
    """Every id is new."""
    turns = count()
    return _step_by_name(opspack.DynamicTable, work, batch, device, lambda ids: ids + (next(turns) << 32))


def publishing(work, batch, device):
    """A step, and its delta applied to a quantized copy."""
    module = work.module(device)
    optimizer, tracker = opspack.optim.SGD(module.parameters(), lr=0.01), opspack.RowTracker(module)
    served = opspack.quantize(module, "int8")

    def publish():
        module(batch.indices, batch.offsets).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        served.apply(tracker.publish("int8"))

    return publish


def attention(work, batch, device):
    """One feature's bags are the sequences. With a window, the work is linear in their length."""
    offsets = batch.offsets[: work.batch + 1]
    qkv = torch.randn(3, int(offsets[-1]), 2, 32, device=device, requires_grad=True)
    return lambda: torch.autograd.grad(opspack.jagged_attention(*qkv, offsets, window=32).sum(), qkv)


def dot(work, batch, device):
    """A query has as many negatives as a bag has ids."""
    (rows, dim, negatives), module = work.shapes[0], work.module(device)
    optimizer = opspack.optim.RowwiseAdagrad(module.parameters())
    queries = torch.randn(8 * work.batch, dim, device=device, requires_grad=True)
    ids = torch.randint(rows, (len(queries), negatives), device=device)

    def step():
        module.dot("t0", queries, ids).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def quantized_lookup(work, batch, device):
    module = opspack.QuantizedTableBatchedEmbedding.from_float(work.module(device), "int8")
    return lambda: module(batch.indices, batch.offsets)


def padding(work, batch, device):
    values = torch.randn(len(batch.indices), 16, device=device)
    return lambda: opspack.jagged_2d_to_dense(values, batch.offsets, 2 * work.shapes[0].bag)


def softmax(work, batch, device):
    values = torch.randn(len(batch.indices), 16, device=device)
    return lambda: opspack.jagged_softmax(values, batch.offsets)


def index_select(work, batch, device):
    values, lengths = torch.randn(len(batch.indices), 16, device=device), batch.offsets.diff()
    picks = torch.randperm(len(lengths), device=device)
    return lambda: opspack.jagged_index_select(values, lengths, picks, len(values))


def permute_2D(work, batch, device):
    lengths, picks = batch.offsets.diff().view(-1, work.batch), torch.randperm(len(work.shapes), device=device)
    return lambda: opspack.permute_2D_sparse_data(picks, lengths, batch.indices, None, len(batch.indices))


def bucketize(work, batch, device):
    lengths, sizes = batch.offsets.diff(), torch.tensor([shape.rows // 8 for shape in work.shapes], device=device)
    return lambda: opspack.block_bucketize_sparse_features(lengths, batch.indices, False, False, sizes, 8)


def permute_pooled(work, batch, device):
    pooled = torch.randn(work.output_shape(batch), device=device)
    starts, picks = [*accumulate([0, *(shape.dim for shape in work.shapes)])], [*reversed(range(len(work.shapes)))]
    return lambda: opspack.permute_pooled_embs(pooled, starts, picks)


AXES = {
    **dict.fromkeys([training_step, step_by_name, dynamic_step, publishing, quantized_lookup], tuple(TENFOLD)),
    **dict.fromkeys([padding, softmax, index_select, attention], ("batch", "bag")),
    dot: ("batch", "bag", "rows"),
    **dict.fromkeys([permute_2D, bucketize], ("batch", "bag", "tables")),
    permute_pooled: ("batch", "tables"),
}


def cpu_peak_bytes(call):
    """The most that a call holds of torch's memory. The C++ kernels' own workspaces are not seen."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate((event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())), initial=0))


@pytest.fixture(scope="module")
def lines(summary):
    summary.append("At ten times the usual size:")
    return summary


@pytest.fixture(scope="module")
def baselines():
    return {}


@pytest.mark.parametrize(
    ("make", "axis"),
    [pytest.param(make, axis, id=f"{make.__name__}-{axis}") for make in AXES for axis in ("usual", *AXES[make])],
)
def test_ops(measure, device, lines, baselines, make, axis):
    torch.manual_seed(0)
    work, known = TENFOLD.get(axis, USUAL).on(device), len(RESULTS)
    call = make(work, work.draw(device), device)
    measure("scaling", f"{make.__name__}, {axis}", "opspack", call, 0)
    for result in RESULTS[known:]:
        on_gpu = device == "cuda"
        figures = (result.kernel_us, result.peak_bytes) if on_gpu else (result.wall_us, cpu_peak_bytes(call))
        if axis == "usual":
            baselines[make] = figures
        elif usual := baselines.get(make):
            time_ratio, memory_ratio = (large / small for large, small in zip(figures, usual, strict=True))
            lines.append(f"{result.case:32} time {time_ratio:5.1f}x   peak memory {memory_ratio:5.1f}x")


def host_seconds(table_count, device):
    """The processor time of each thing that Python does for every table."""
    seconds = {}

    def timed(name, function, *arguments, **options):
        start = time.process_time()
        result = function(*arguments, **options)
        if device == "cuda":
            torch.cuda.synchronize()
        seconds[name] = time.process_time() - start
        return result

    tables = [opspack.Table(f"t{number}", 100, 8) for number in range(table_count)]
    module = timed("constructing", opspack.TableBatchedEmbedding, tables, device=device)
    optimizer = timed("making Adam", opspack.optim.Adam, module.parameters())
    served = timed("from_float", opspack.QuantizedTableBatchedEmbedding.from_float, module, "int8")
    for name, owner in ("module", module), ("optimizer", optimizer), ("quantized", served):
        timed(f"{name} load_state_dict", owner.load_state_dict, timed(f"{name} state_dict", owner.state_dict))
    cached = opspack.TableBatchedEmbedding(tables, device=device, location="host", cache_rows=1000)
    timed("from_float of host tables", opspack.QuantizedTableBatchedEmbedding.from_float, cached, "int8")
    return seconds


def test_many_tables(device, lines):
    host_seconds(10, device)  # Compiles and imports.
    gc.disable()  # A full collection takes longer than most of these.
    try:
        usual, tenfold = host_seconds(1000, device), host_seconds(10_000, device)
    finally:
        gc.enable()
    for name, seconds in tenfold.items():
        lines.append(f"{name:32} time {seconds / usual[name]:5.1f}x   {seconds * 1e3:.0f} ms for 10,000 tables")
