"""Compiles the CUDA kernels that the ops launch, which needs no GPU."""

import pytest
import torch

from opspack import jagged
from opspack.jagged.kernels import matmul
from opspack.runtime import cuda, dispatch, nvrtc
from opspack.runtime.sources import CSRC, Source
from tests import emulator, plans
from tests.jagged.cases import OPS, Batch, moved, tensors

pytestmark = pytest.mark.skipif(not emulator.has_nvrtc(), reason="needs NVRTC")


class TritonCompiler:
    """Stands in for a Triton kernel, and compiles it for the arguments of each launch."""

    def __init__(self, kernel, architecture):
        self.kernel, self.architecture, self.ptx = kernel, architecture, []

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, num_warps, num_stages, **constants):
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.runtime.jit import mangle_type

        types = [*map(mangle_type, arguments), *["constexpr"] * len(constants)]
        signature = dict(zip(self.kernel.arg_names, types, strict=True))
        source = triton.compiler.ASTSource(self.kernel, signature, constants)
        options = {"num_warps": num_warps, "num_stages": num_stages}
        self.ptx.append(triton.compile(source, GPUTarget("cuda", self.architecture, 32), options).asm["ptx"])


@pytest.fixture
def launched(monkeypatch):
    """Sends CPU tensors down the CUDA path, and collects the sources in place of running them."""
    sources = set()

    def load_kernel(device, path, name, fields, **defines):
        sources.add(Source.of(path, defines, fields))
        return lambda *words: None

    monkeypatch.setitem(dispatch.NATIVE, "cpu", "cuda")
    monkeypatch.setattr(cuda, "load_kernel", load_kernel)
    monkeypatch.setattr(cuda, "multiprocessors", lambda device: 132)
    with plans.directly():
        yield sources


def run_with_backward(name, batch):
    result = tensors(OPS[name].function(*moved(OPS[name].arguments(batch), "cpu")))[0]
    result.backward(torch.ones_like(result))


def test_every_cuda_source_compiles(launched):
    batch = Batch((2000, 3), max_length=2000, dtype=torch.bfloat16)
    for name in OPS:
        if not name.endswith("bmm"):
            run_with_backward(name, batch)
    jagged.jagged_jagged_bmm(batch.values()[:, :0], batch.values(), batch.offsets())  # It only lists pieces.
    jagged.asynchronous_complete_cumsum(batch.offsets().int())
    jagged.offsets_range(batch.offsets(), 5)
    jagged.dense_to_jagged(torch.ones(2, 3, 3), [batch.offsets()] * 2, 5)
    torch.ops.opspack.jagged_checked_offsets(batch.offsets(), 5, "offsets", "the limit")
    torch.ops.opspack.jagged_slots([batch.offsets()], [3], 5, "the limit")
    assert {source.path for source in launched} == {f"jagged/{path.name}" for path in (CSRC / "jagged").glob("*.cu")}
    for source in launched:
        assert nvrtc.binary(source, 90).read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize(("dtype", "width"), [(torch.float16, 3), (torch.float64, 2)], ids=str)
def test_other_types_compile_for_an_older_gpu(launched, dtype, width):
    for name in ("mul", "softmax"):
        run_with_backward(name, Batch(width=width, dtype=dtype))
    assert launched
    for source in launched:
        assert nvrtc.binary(source, 75).read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 56), (torch.float32, 8)], ids=str)
def test_products_use_tensor_cores_where_precision_allows(launched, monkeypatch, dtype, width):
    pytest.importorskip("triton")
    tiles, compilers = matmul._tiles(), []
    for name in ("multiply_dense", "multiply_jagged"):
        compilers.append(TritonCompiler(getattr(tiles, name), 90))
        monkeypatch.setattr(tiles, name, compilers[-1])
    run_with_backward("dense_bmm", Batch((2000, 3), max_length=2000, width=width, dtype=dtype))
    for compiler in compilers:
        assert {"mma" in ptx for ptx in compiler.ptx} == {dtype != torch.float32}
