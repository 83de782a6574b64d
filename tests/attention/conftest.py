import numpy
import pytest

from opspack.attention.kernels import cuda
from opspack.runtime import dispatch
from tests.guards import guarding
from tests.jagged.conftest import interpreted


def _interpreted_flash():
    masks = interpreted("opspack.attention.kernels.masks")
    cuda._flash()  # First, so that what `flash` imports is not left interpreted.
    flash = interpreted("opspack.attention.kernels.flash")
    for name in "meets", "plan_walk", "step_start":
        setattr(flash, name, getattr(masks, name))
    return flash


def interpret(monkeypatch, architecture=90):
    """Beside the emulator, Triton's interpreter runs the attention kernels."""
    flash, constants = _interpreted_flash(), cuda._constants
    monkeypatch.setattr(cuda, "_flash", lambda: flash)
    monkeypatch.setattr(cuda, "_architecture", lambda device: architecture)
    monkeypatch.setattr(cuda, "_constants", lambda problem: constants(problem) | {"TANH": False})  # It has no PTX.
    monkeypatch.setattr(cuda, "_launch", numpy.errstate(all="ignore")(cuda._launch))  # Masked lanes may overflow.
    # These two are themselves compiled functions, unless the whole process is interpreted.
    tl = flash.tl
    monkeypatch.setattr(tl, "max", lambda x, axis: tl.reduce(x, axis, tl.standard._elementwise_max))
    monkeypatch.setattr(tl, "sum", lambda x, axis: tl.reduce(x, axis, tl.standard._sum_combine))


@pytest.fixture
def backend(backend, monkeypatch):
    if dispatch.NATIVE.get("cpu") == "cuda":
        interpret(monkeypatch)
    with guarding():
        yield backend
