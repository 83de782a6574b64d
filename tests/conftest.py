import pytest
import torch
from hypothesis import HealthCheck, settings

import opspack
from opspack.runtime import dispatch
from opspack.runtime.plans import runner
from opspack.tbe import ownership
from tests import emulator

settings.register_profile(
    "quick", derandomize=True, max_examples=20, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
ownership.WATCHED_BYTES = (0, 0)  # Or the small gradients of tests would all be copied, and sharing would go untested.

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    runner.forget()  # Plans hold kernels, and tests replace backends.
    yield
    torch.compiler.reset()
    opspack.check()


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    """Each device, with its own kernels."""
    return request.param


@pytest.fixture(params=["cpu", "reference", "emulated", CUDA])
def backend(request, monkeypatch):
    """Each implementation: C++, the PyTorch reference, CUDA on the emulator, and CUDA. The value is the device."""
    if request.param == "reference":
        monkeypatch.delitem(dispatch.NATIVE, "cpu")
    if request.param == "emulated":
        emulator.install(monkeypatch)
    return "cuda" if request.param == "cuda" else "cpu"
