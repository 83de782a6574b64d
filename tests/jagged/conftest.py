import functools
import importlib.util

import numpy
import pytest
from packaging.version import Version

from opspack.jagged.kernels import matmul
from opspack.runtime import dispatch
from tests.guards import guarding


@functools.cache
def interpreted(name):
    """Another copy of a module of Triton kernels, which the interpreter runs."""
    triton = pytest.importorskip("triton")
    if Version(triton.__version__) < Version("3.8") and Version(numpy.__version__) >= Version("2.4"):
        pytest.skip("this Triton's interpreter needs an older NumPy")
    spec = importlib.util.find_spec(name)
    module = importlib.util.module_from_spec(spec)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        spec.loader.exec_module(module)
    return module


def interpreted_tiles():
    return interpreted("opspack.jagged.kernels.tiles")


@pytest.fixture
def guarded():
    with guarding():
        yield


@pytest.fixture
def backend(backend, guarded, monkeypatch):
    """Beside the emulator, Triton's interpreter runs the matrix products."""
    if dispatch.NATIVE.get("cpu") == "cuda":
        monkeypatch.setattr(matmul, "_tiles", interpreted_tiles)
    return backend
