"""Compiles the Triton kernels for a GPU that is not there, with the arguments that the launcher gives them."""

from types import SimpleNamespace

from opspack.attention.kernels import cuda
from tests import emulator

SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 90: 227 << 10}


class _Compiler:
    def __init__(self, kernel, architecture, compiled):
        self._kernel, self._architecture, self._compiled = kernel, architecture, compiled

    def __getitem__(self, grid):
        return self._compile

    def _compile(self, *arguments, **constants):
        from triton.runtime.errors import OutOfResources

        binary = self._kernel.warmup(*arguments, grid=(1,), **constants)
        if binary.metadata.shared > (limit := SHARED_BYTES[self._architecture]):
            raise OutOfResources(binary.metadata.shared, limit, "shared memory")
        self._compiled.append((binary, constants))


def install(monkeypatch, architecture):
    """Sends CPU tensors down the CUDA path. The list that it returns gains each kernel, and its constants."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    gpu = SimpleNamespace(
        get_current_device=lambda: f"absent sm_{architecture}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    emulator.install(monkeypatch)
    compiled, names = [], ("attend", "differentiate", "sum_deltas")
    kernels = SimpleNamespace(
        **{name: _Compiler(getattr(cuda._flash(), name), architecture, compiled) for name in names}
    )
    monkeypatch.setattr(driver, "_active", gpu)
    monkeypatch.setattr(cuda, "_flash", lambda: kernels)
    monkeypatch.setattr(cuda, "_architecture", lambda device: architecture)
    monkeypatch.setattr(cuda, "_fitted", {})
    monkeypatch.setattr(cuda, "_check_triton", lambda like: None)
    return compiled
