import functools
import importlib.util
import math

import numpy
import pytest
import torch
from packaging.version import Version

from opspack.jagged.kernels import matmul
from opspack.runtime import dispatch

MARGIN = 4096  # Bytes.
POISON = 0xFF  # NaN in every floating dtype.


@functools.cache
def _interpreted_tiles():
    triton = pytest.importorskip("triton")
    if Version(triton.__version__) < Version("3.8") and Version(numpy.__version__) >= Version("2.4"):
        pytest.skip("this Triton's interpreter needs an older NumPy")
    spec = importlib.util.find_spec("opspack.jagged.kernels.tiles")
    module = importlib.util.module_from_spec(spec)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        spec.loader.exec_module(module)
    return module


@pytest.fixture
def guarded(monkeypatch):
    """Poisons each output and workspace, and checks afterwards that nothing was written on either side of it."""
    buffers = []

    def new_empty(like, shape, dtype=None, device=None):
        shape, dtype = [shape] if isinstance(shape, int) else shape, dtype or like.dtype
        size = math.prod(shape) * dtype.itemsize
        buffers.append(torch.full((size + 2 * MARGIN,), POISON, dtype=torch.uint8, device=like.device))
        empty = torch.empty(0, dtype=dtype, device=like.device)
        return empty.set_(buffers[-1].untyped_storage(), MARGIN // dtype.itemsize, shape)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    yield
    assert all(buffer[:MARGIN].eq(POISON).all() and buffer[-MARGIN:].eq(POISON).all() for buffer in buffers)


@pytest.fixture
def backend(backend, guarded, monkeypatch):
    """Beside the emulator, Triton's interpreter runs the matrix products."""
    if dispatch.NATIVE.get("cpu") == "cuda":
        monkeypatch.setattr(matmul, "_tiles", _interpreted_tiles)
    return backend
