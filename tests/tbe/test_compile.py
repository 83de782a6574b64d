"""The lookup and its training step under `torch.compile`, CUDA graphs and `torch.export`."""

import copy
import io
import re

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import opspack
from tests.optim.plain import Twin
from tests.tbe import plain

SHAPES, ROWS = [(50, 8), (9, 4)], [50, 9]
OPTIONS = {"lr": 0.05, "eps": 0.1}
ops = torch.ops.opspack
pytestmark = pytest.mark.filterwarnings("error:.*into a dense tensor")


@pytest.mark.parametrize(("pooling", "weighted"), [("sum", False), ("mean", True), ("none", False)])
def test_values_and_gradients(device, pooling, weighted):
    module = plain.build([(50, 8), (9, 8)], device, pooling=pooling)
    indices, offsets = plain.draw(ROWS, 8, 5, device)
    weights = torch.randn(len(indices), device=device) if weighted else None
    plain.check_lookup(module, indices, offsets, weights, pooling=pooling, run=torch.compile(module, fullgraph=True))
    assert isinstance(module.weight.grad, opspack.RowGradient)


def test_fp16_tables(device):
    module = plain.build(SHAPES, device, dtype=torch.float16)
    plain.check_lookup(module, *plain.draw(ROWS, 8, 5, device), run=torch.compile(module, fullgraph=True))


def test_inference(device):
    module, batch = plain.build(SHAPES, device), plain.draw(ROWS, 8, 5, device)
    with torch.inference_mode():
        output = torch.compile(module, fullgraph=True)(*batch)
    plain.assert_close(output, plain.lookup(plain.tables_of(module), *batch), 5)


@pytest.mark.parametrize("in_backward", [False, True])
def test_one_graph_for_all_sizes_and_rates(device, in_backward):
    module = plain.build(SHAPES, device)
    optimizer = opspack.optim.Adam(module.parameters(), **OPTIONS, in_backward=in_backward)
    twin, counter = Twin(module, "Adam", **OPTIONS), CompileCounterWithBackend("inductor")
    loss = torch.compile(lambda *batch: module(*batch).sin().sum(), fullgraph=True, dynamic=True, backend=counter)
    for size in 8, 5, 30, 2:
        batch = plain.draw(ROWS, size, 9, device)
        loss(*batch).backward()
        twin(*batch).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        twin.step()
        twin.options["lr"] = optimizer.param_groups[0]["lr"] = 1 / (10 + size)
    twin.check(optimizer)
    assert counter.frame_count == 1


def test_a_compiled_function_may_step(device):
    module = plain.build(SHAPES, device)
    optimizer, twin = opspack.optim.Adam(module.parameters(), **OPTIONS), Twin(module, "Adam", **OPTIONS)

    @torch.compile(dynamic=True)
    def step(*batch):
        module(*batch).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for size in 8, 5:
        batch = plain.draw(ROWS, size, 9, device)
        step(*batch)
        twin(*batch).sin().sum().backward()
        twin.step()
    twin.check(optimizer)


def test_generated_code_allocates_no_table(device):
    module = plain.build([(100_003, 8), (9, 4)], device)
    first, second = plain.draw(ROWS, 8, 5, device), plain.draw(ROWS, 8, 5, device)
    twin = Twin(module, "SGD", lr=0.1)

    def loss(model):
        return checkpoint(lambda: model(*first).sin() * model(*second), use_reentrant=False).sum()

    _, (forward, backward) = run_and_get_code(lambda: torch.compile(loss, fullgraph=True)(module).backward())
    assert "tbe_lookup" in forward and "tbe_sort" in backward
    for code in forward, backward:
        calls = code.partition("def call(")[2].partition("def get_args")[0].partition("def benchmark")[0]
        assert calls and not re.search(rf"(empty|zeros|clone).*\b{module.weight.numel()}\b|\.item\(\)", calls)
    opspack.optim.SGD(module.parameters(), lr=0.1).step()
    loss(twin).backward()
    twin.step()
    twin.check()


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    module = plain.build(SHAPES, device, pooling="mean")
    sizes = {0: torch.export.Dim("ids")}, {0: 2 * torch.export.Dim("batch") + 1}
    program = torch.export.export(module, plain.draw(ROWS, 8, 5, device), dynamic_shapes=sizes, strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    batch = plain.draw(ROWS, 21, 3, device)
    expected = plain.lookup(plain.tables_of(module), *batch, pooling="mean")
    plain.assert_close(torch.export.load(file).module()(*batch), expected, 3)


def test_opcheck(device):
    module = plain.build(SHAPES, device, pooling="mean")
    indices, offsets = plain.draw(ROWS, 8, 5, device)
    weights, grad, spec = torch.randn(len(indices), device=device), torch.randn(8, 12, device=device), module._spec
    weight = module.weight.detach()
    lookups = list(ops.tbe_sort(indices, offsets, weights, spec))
    state = [torch.zeros(2, dtype=torch.int64, device=device), torch.zeros(sum(ROWS), device=device)]
    settings = torch.full((8,), 0.1, dtype=torch.float64, device=device)
    trained = module.weight, indices, offsets, weights.clone().requires_grad_()
    for op, *arguments in [
        (ops.tbe_lookup, *trained, None, spec, "fp32"),
        (ops.tbe_table_grad, grad, indices, offsets, weights, None, spec, torch.float32),
        (ops.tbe_weights_grad, grad, weight, indices, offsets, spec),
        (ops.tbe_sort, indices, offsets, weights, spec),
        (ops.tbe_merge, lookups, lookups, 16),
        (ops.tbe_norm, [grad, *lookups], spec, 2.0),
        (ops.tbe_update_, weight, state, [grad, *lookups], settings, spec, "RowwiseAdagrad", False),
    ]:
        assert set(torch.library.opcheck(op.default, tuple(arguments)).values()) == {"SUCCESS"}


def fixed_size_batch():
    return plain.draw(ROWS, 16, 0, "cuda", torch.full((2, 16), 3))


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_no_host_sync(compiled):
    module = plain.build(SHAPES, "cuda", dtype=torch.float16)
    optimizer = opspack.optim.RowwiseAdagrad(module.parameters())
    run, batch = torch.compile(module, fullgraph=True) if compiled else module, fixed_size_batch()

    def step():
        run(*batch).sum().backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] *= 0.9
        optimizer.step()
        optimizer.zero_grad()

    step()
    with torch.profiler.profile() as profile:
        with torch.profiler.record_function("step"):
            step()
        torch.cuda.synchronize()
    (span,) = [e.time_range for e in profile.events() if e.name == "step" and e.device_type.name == "CPU"]
    assert not [e.name for e in profile.events() if "Synchronize" in e.name and e.time_range.start < span.end]
    assert any(event.name == "tbe_update" for event in profile.events())


@pytest.mark.gpu
def test_reduce_overhead():
    module = plain.build(SHAPES, "cuda")
    optimizer, twin = opspack.optim.Adam(module.parameters(), **OPTIONS), Twin(module, "Adam", **OPTIONS)
    loss = torch.compile(lambda *batch: module(*batch).sin().sum(), fullgraph=True, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(5):
        batch = fixed_size_batch()
        loss(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        twin(*batch).sin().sum().backward()
        twin.step()
    twin.check(optimizer)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.gpu
@pytest.mark.parametrize("in_backward", [False, True])
def test_whole_step_in_a_cuda_graph(in_backward):
    """With no warm-up, and bit for bit the eager run, whose rate and rounding noise change at each step."""
    graphed = plain.build([(50, 24), (9, 8)], "cuda", dtype=torch.bfloat16)
    eager = copy.deepcopy(graphed)
    optimizers = [opspack.optim.Adam(m.parameters(), in_backward=in_backward) for m in (graphed, eager)]
    indices, offsets = fixed_size_batch()

    def step(module, optimizer):
        module(indices, offsets).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(graphed, optimizers[0])
    for lr in 0.1, 0.01, 0.3:
        indices.copy_(fixed_size_batch()[0])
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = lr
        graph.replay()
        step(eager, optimizers[1])
        assert torch.equal(graphed.weight, eager.weight)
    indices[0] = 50
    graph.replay()
    with pytest.raises(IndexError, match=r"indices\[0\] = 50"):
        opspack.check()
