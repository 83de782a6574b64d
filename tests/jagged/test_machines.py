"""The matrix products where Triton, or the GPU's shared memory, cannot serve; and the ops that wait for the GPU."""

import functools
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx

import opspack
from opspack.jagged.kernels import matmul
from opspack.runtime import dispatch
from tests import emulator
from tests.jagged.cases import OPS, Batch, check, moved
from tests.jagged.conftest import interpreted_tiles
from tests.sparse import cases as sparse

PRODUCTS = ["dense_bmm", "jagged_bmm"]


@pytest.fixture
def tiles(device, monkeypatch):
    """The Triton kernels, for a test to replace. On the CPU they are interpreted, beside the emulator."""
    if device == "cpu":
        emulator.install(monkeypatch)
    real = interpreted_tiles() if device == "cpu" else matmul._tiles()
    kernels = SimpleNamespace(**{name: getattr(real, name) for name in ("probe", "multiply_dense", "multiply_jagged")})
    monkeypatch.setattr(matmul, "_tiles", lambda: kernels)
    monkeypatch.setattr(matmul, "_fitted", {})
    monkeypatch.setattr(matmul, "_flaws", {})
    monkeypatch.setattr(dispatch, "_warned", set())
    return kernels


class Guarded:
    """A kernel that first shows `guard` the constants of each launch."""

    def __init__(self, kernel, guard):
        self.kernel, self.guard = kernel, guard

    def __getitem__(self, grid):
        return lambda *arguments, **constants: self.guard(constants) or self.kernel[grid](*arguments, **constants)


def guard(tiles, names, function):
    for name in names:
        setattr(tiles, name, Guarded(getattr(tiles, name), function))


def fail(message, attempts, constants):
    attempts.append(constants)
    raise RuntimeError(message)


def test_a_tile_that_is_too_large_shrinks(tiles, device):
    from triton.runtime.errors import OutOfResources

    refused = []

    def small_gpu(constants):
        if (size := constants["LEFT"] * constants["RIGHT"] * constants["num_stages"]) > 1024:
            refused.append(constants)
            raise OutOfResources(size, 1024, "shared memory")

    guard(tiles, ["multiply_dense", "multiply_jagged"], small_gpu)
    counts = []
    for _ in range(2):
        for name in PRODUCTS:
            check(name, Batch((70, 3), max_length=70, width=40), device)
        counts.append(len(refused))
    assert 0 < counts[0] == counts[1] and not dispatch._warned


def test_triton_without_a_c_compiler(tiles, device):
    attempts = []
    guard(tiles, list(vars(tiles)), functools.partial(fail, "Failed to find C compiler.", attempts))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in PRODUCTS:
            check(name, Batch(), device)
    (warning,) = [str(warning.message) for warning in caught if "opspack" in str(warning.message)]
    assert "for the jagged matrix products: Triton" in warning and "Failed to find C compiler" in warning
    assert len(attempts) == 2  # One kernel and the probe.


def test_a_fault_in_our_kernel_stays_an_error(tiles, device):
    guard(tiles, ["multiply_dense"], functools.partial(fail, "our own fault", []))
    with pytest.raises(RuntimeError, match="our own fault"):
        check("dense_bmm", Batch(), device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_products_are_kept_out_of_cuda_graphs_if_they_wait(dtype):
    def both(x, offsets, y):
        return torch.ops.opspack.jagged_jagged_bmm(x, torch.ops.opspack.jagged_dense_bmm(x, offsets, y, 9), offsets, 9)

    with FakeTensorMode():
        x, y = (torch.empty(shape, dtype=dtype, device="cuda") for shape in [(5, 4), (2, 4, 3)])
        offsets = torch.empty(3, dtype=torch.int64, device="cuda")
    graph = make_fx(dispatch_functionalize(both), tracing_mode="fake")(x, offsets, y).graph
    unsafe = [torch.Tag.cudagraph_unsafe in node.target.tags for node in graph.nodes if node.op == "call_function"]
    assert unsafe == [dtype == torch.float64] * 2
    assert torch.Tag.cudagraph_unsafe in torch.ops.opspack.sparse_unique_indices.default.tags


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*PRODUCTS, "unique"])
def test_ops_that_wait_work_under_reduce_overhead(name):
    if name == "unique":
        function, arguments = opspack.jagged_unique_indices, sparse.arguments()["jagged_unique_indices"]
    else:
        function, arguments = OPS[name].function, OPS[name].arguments(Batch(dtype=torch.float64))
    arguments = moved(arguments, "cuda")
    compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for _ in range(4):
            torch.testing.assert_close(compiled(*arguments), function(*arguments))
