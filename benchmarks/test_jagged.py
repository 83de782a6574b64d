"""The jagged ops, beside FBGEMM and beside padded PyTorch under Inductor. Choose among them with -k."""

import itertools
import time

import pytest
import torch

from benchmarks import timing
from benchmarks.jagged_cases import CASES, CHAINS, ID_CASES, SHAPES, SINGLE, TINY, Batch

each_shape = pytest.mark.parametrize("shape", SHAPES)
INPUT_SETS = 2  # Calls take them in turn, so that none finds its input in the cache.
SLOW_SECONDS = {"cuda": 0.003, "cpu": 0.05}


def contenders(cases, names):
    return [(name, who) for name, case in cases.items() for who in names if getattr(case, who)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch._functorch.config.patch(donated_buffer=False):  # Each backward runs many times.
        yield


@pytest.fixture
def measure(measure, monkeypatch, device):
    """A slow peer gets fewer calls: some take seconds on the CPU."""

    def run(group, case, contender, call, floor_bytes):
        timing.copy_rate(device)
        start = time.perf_counter()
        call()
        if device == "cuda":
            torch.cuda.synchronize()
        if contender != "opspack" and time.perf_counter() - start > SLOW_SECONDS[device]:
            monkeypatch.setattr(timing, "CALLS", 1 if device == "cpu" else INPUT_SETS)
            monkeypatch.setattr(timing, "ROUNDS", 3)
        measure(group, case, contender, call, floor_bytes)

    return run


def floats(values):
    values = values if isinstance(values, tuple | list) else [values]
    return [value for value in values if torch.is_tensor(value) and value.is_floating_point()]


def implementation(request, case, contender):
    if contender == "fbgemm":
        request.getfixturevalue("fbgemm")
    return torch.compile(case.inductor, fullgraph=True) if contender == "inductor" else getattr(case, contender)


def prepare(case, shape, device):
    """Sets of arguments, with the same lengths, and the floors in bytes."""
    batch = Batch(shape.for_cpu() if device == "cpu" and shape != TINY else shape, device, seed=0)
    sets = [case.arguments(batch)]
    sets += [[x.clone() if torch.is_tensor(x) else x for x in sets[0]] for _ in range(INPUT_SETS - 1)]
    return sets, case.floors(batch, sets[0])


def assert_same_work(found, expected):
    """The first results agree, to within what sums in 16 bits can lose."""
    found, expected = (result if torch.is_tensor(result) else result[0] for result in (found, expected))
    if not expected.is_floating_point():
        assert torch.equal(found, expected)
        return
    error, size = (torch.linalg.vector_norm(x.detach(), dtype=torch.float32) for x in (found - expected, expected))
    assert error <= 0.1 * size


def time_forward(measure, group, label, contender, function, case, sets, floor):
    assert_same_work(function(*sets[0]), case.opspack(*sets[0]))
    turns = itertools.cycle(sets)
    measure(group, label, contender, lambda: function(*next(turns)), floor)


def time_backward(measure, group, label, contender, function, case, sets, floor):
    def recorded(function, arguments, grads=None):
        inputs = [x.requires_grad_() for x in floats(arguments)]
        outputs = floats(function(*arguments))
        return outputs, inputs, grads or [torch.randn_like(output) for output in outputs]

    graphs = [recorded(function, arguments) for arguments in sets]
    expected = torch.autograd.grad(*recorded(case.opspack, sets[0], graphs[0][2]))
    assert_same_work(torch.autograd.grad(*graphs[0], retain_graph=True), expected)
    del expected
    turns = itertools.cycle(graphs)
    measure(group, label, contender, lambda: torch.autograd.grad(*next(turns), retain_graph=True), floor)


@each_shape
@pytest.mark.parametrize(("name", "contender"), contenders(CASES, ["opspack", "fbgemm", "inductor"]))
def test_forward(request, measure, device, name, shape, contender):
    if (name, contender) == ("gram", "fbgemm") and shape != "short":
        pytest.skip("FBGEMM's bf16 result is off by over a tenth on segments this long")
    case = CASES[name]
    function, (sets, floors) = implementation(request, case, contender), prepare(case, SHAPES[shape], device)
    time_forward(measure, "jagged forward", f"{name} {shape}", contender, function, case, sets, floors[0])


@each_shape
@pytest.mark.parametrize(
    ("name", "contender"), [pair for pair in contenders(CASES, ["opspack", "fbgemm", "inductor"]) if pair[0] != "gram"]
)
def test_backward(request, measure, device, name, shape, contender):
    case = CASES[name]
    function, (sets, floors) = implementation(request, case, contender), prepare(case, SHAPES[shape], device)
    try:
        time_backward(measure, "jagged backward", f"{name} {shape}", contender, function, case, sets, floors[1])
    except NotImplementedError as error:
        if contender != "fbgemm":
            raise
        pytest.skip(f"FBGEMM: {error}")


@pytest.mark.parametrize("shape", ["long", "short"])
@pytest.mark.parametrize(("name", "contender"), contenders(ID_CASES, ["opspack", "fbgemm"]))
def test_ids(request, measure, device, name, shape, contender):
    if (contender, device) == ("fbgemm", "cuda") and name in ("slice_ids", "masked_select_ids"):
        pytest.skip("FBGEMM has no CUDA kernel")
    case = ID_CASES[name]
    function, (sets, floors) = implementation(request, case, contender), prepare(case, SHAPES[shape], device)
    time_forward(measure, "jagged ids", f"{name} {shape}", contender, function, case, sets, floors[0])


@pytest.mark.parametrize("name", ["index_select", "concat", "sum", "softmax", "dense_bmm", "jagged_bmm"])
def test_single_segment(measure, device, name):
    """As many rows as "long" has, all in one segment. The dense matrices of the empty ones are never read."""
    case = CASES[name]
    sets, floors = prepare(case, SINGLE, device)
    floor = floors[0] - sets[0][2].nbytes if name == "dense_bmm" else floors[0]
    time_forward(measure, "jagged single segment", name, "opspack", case.opspack, case, sets, floor)


@pytest.mark.parametrize("contender", ["opspack", "fbgemm"])
@pytest.mark.parametrize("name", ["cumsum", "pad", "unpad", "index_select", "vector_product", "softmax", "dense_bmm"])
def test_tiny(request, measure, device, name, contender):
    """Dispatch dominates, so read the wall clock."""
    case = {**CASES, **ID_CASES}[name]
    function, (sets, floors) = implementation(request, case, contender), prepare(case, TINY, device)
    time_forward(measure, "jagged tiny", name, contender, function, case, sets, floors[0])


@each_shape
@pytest.mark.parametrize("contender", ["opspack", "unfused"])
@pytest.mark.parametrize("name", CHAINS)
def test_fusion(measure, device, name, shape, contender):
    """Both are compiled. "unfused" keeps opspack's kernel apart from Inductor's."""
    case = CHAINS[name]
    sets, floors = prepare(case, SHAPES[shape], device)
    with torch._functorch.config.patch(decompose_custom_triton_ops=contender == "opspack"):
        function = torch.compile(case.opspack, fullgraph=True)
        time_forward(measure, "jagged fusion", f"{name} {shape}", contender, function, case, sets, floors[0])
