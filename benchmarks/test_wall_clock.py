"""What a user feels: the wall clock, with the libraries taking turns, since a host's speed drifts."""

import functools
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves

import opspack
from benchmarks import test_quantized
from benchmarks.jagged_cases import CASES, ID_CASES, TINY, Batch, Case, fb
from benchmarks.tbe_contenders import Fbgemm, Opspack, Torch
from benchmarks.test_jagged import assert_same_work
from benchmarks.workloads import CPU_WORKLOADS, WORKLOADS, Shape, Workload

BATCHES = 61  # Their sizes differ.
KEYS = 8


def _keyed(b):
    """The segments as keys of equal batch size."""
    return torch.randperm(KEYS, device=b.device).int(), b.lengths.view(KEYS, -1), b.ids(), None, b.rows


SMALL_CALLS = {
    "prefix sum": ID_CASES["cumsum"],
    **{name: CASES[name] for name in ("pad", "unpad", "add", "softmax", "vector_product", "index_select")},
    "permute": Case(_keyed, None, opspack.permute_2D_sparse_data, lambda *given: fb.permute_2D_sparse_data(*given)),
    "quantize": Case(
        lambda b: (b.values().float(),),
        None,
        opspack.FloatToFused8BitRowwiseQuantized,
        lambda values: fb.FloatToFused8BitRowwiseQuantized(values),
    ),
}
NO_GRADIENT = ("prefix sum", "permute", "quantize")


def _with_backward(function, arguments):
    leaves = [x.requires_grad_() for x in arguments if torch.is_tensor(x) and x.is_floating_point()]
    grad = torch.ones_like(tree_leaves(function(*arguments))[0])

    def call():
        result = function(*arguments)
        torch.autograd.grad(result if torch.is_tensor(result) else result[0], leaves, grad)

    return call


@pytest.mark.parametrize("name", SMALL_CALLS)
@pytest.mark.parametrize("way", ["eager", "with backward", "compiled"])
def test_small_calls(take_turns, fbgemm, device, way, name):
    if way == "with backward" and name in NO_GRADIENT:
        pytest.skip("has no gradient")
    shape = TINY if device == "cuda" else replace(TINY, batch=8, dtype=torch.float32)
    case = SMALL_CALLS[name]
    drawn = [case.arguments(Batch(shape, device, seed)) for seed in range(BATCHES)]
    functions = {"opspack": case.opspack, "fbgemm": case.fbgemm}
    assert_same_work(*(function(*drawn[0]) for function in functions.values()))
    if way == "compiled":
        torch.compiler.reset()
        functions = {own: torch.compile(function, fullgraph=True, dynamic=True) for own, function in functions.items()}
        try:
            for given in drawn:
                functions["fbgemm"](*given)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit):
            # Not all of its ops compile with dynamic sizes.
            del functions["fbgemm"]
    bind = _with_backward if way == "with backward" else lambda function, given: functools.partial(function, *given)
    take_turns(f"small calls, {way}", name, {own: [bind(f, given) for given in drawn] for own, f in functions.items()})


def _given(contender, batch, grad):
    contender.step(batch, grad)


def _from_a_loss(contender, batch, grad):
    (contender.forward(batch) * grad).sum().backward()
    contender.update()


@pytest.mark.parametrize("step", [_given, _from_a_loss], ids=["gradient given", "from a loss"])
@pytest.mark.parametrize("size", [512, 8192])
def test_eager_step(request, take_turns, fbgemm, device, size, step):
    torch.manual_seed(0)
    workload = replace(WORKLOADS["criteo"], batch=size, ragged=True).on(device)
    drawn = [workload.draw(device) for _ in range(BATCHES)]
    grad = torch.randn(workload.output_shape(drawn[0]), dtype=workload.dtype, device=device)
    contenders = {"opspack": Opspack(workload, device), "fbgemm": Fbgemm(workload, device)}
    calls = {name: [functools.partial(step, own, batch, grad) for batch in drawn] for name, own in contenders.items()}
    take_turns("eager step on criteo with uneven bags", request.node.callspec.id, calls)


def _forward(contender, batch, grad):
    with torch.no_grad():
        contender.forward(batch)


def _draw(workload, device, count):
    """Batches, each with a gradient."""
    torch.manual_seed(0)
    drawn = [workload.draw(device) for _ in range(count)]
    return [(batch, torch.randn(workload.output_shape(batch), dtype=workload.dtype, device=device)) for batch in drawn]


@pytest.mark.parametrize("case", [*WORKLOADS, *CPU_WORKLOADS])
def test_cpu_embeddings(take_turns, fbgemm, device, case):
    if device != "cpu":
        pytest.skip("test_tbe.py times a GPU")
    workload = CPU_WORKLOADS.get(case) or WORKLOADS[case].on(device)
    drawn = _draw(workload, device, 8)
    runs = {
        "opspack": (Opspack(workload, device), drawn),
        # Its fp16 tables are several times as fast with an fp32 output.
        "fbgemm": (Fbgemm(workload, device, "fp32"), [(batch, grad.float()) for batch, grad in drawn]),
        "torch": (Torch(workload, device), drawn),
    }
    for what, call, names in ("forward", _forward, runs), ("step", _given, ("opspack", "fbgemm")):
        calls = {name: [functools.partial(call, runs[name][0], *given) for given in runs[name][1]] for name in names}
        take_turns(f"embedding {what}", case, calls)


@pytest.mark.parametrize("case", ["zipf", "criteo"])
def test_accumulation(take_turns, device, case):
    workload = WORKLOADS[case].on(device)
    contender, drawn = Opspack(workload, device), _draw(workload, device, 16)

    def accumulate():
        for batch, grad in drawn:
            contender.forward(batch).backward(grad)
        contender.update()

    def step_each():
        for given in drawn:
            contender.step(*given)

    take_turns("sixteen batches, accumulated", case, {"opspack": [accumulate], "steps": [step_each]})


@pytest.mark.parametrize("tables", [500, 2000, 8000])
def test_many_tables(measure, device, tables):
    workload = Workload([Shape(1000, 32, 3)] * tables, 256)
    contender, (given,) = Opspack(workload, device), _draw(workload, device, 1)
    measure("a step on many tables", f"{tables} tables", "opspack", lambda: contender.step(*given), 0)


def test_int8_lookup_of_one_sample(take_turns, fbgemm, device):
    torch.manual_seed(0)
    workload = replace(WORKLOADS["criteo"].on(device), batch=1, ragged=True)
    drawn = [[tensor.int() for tensor in workload.draw(device)[:2]] for _ in range(BATCHES)]
    builders = {"opspack": test_quantized.build_opspack, "fbgemm": test_quantized.build_fbgemm}
    modules = {name: build(workload, "int8", device) for name, build in builders.items()}
    calls = {name: [functools.partial(module, *batch) for batch in drawn] for name, module in modules.items()}
    take_turns("int8 lookup", "criteo, batch 1", calls)
