"""Loads CUDA kernels and launches them on torch's current stream.

A kernel is `extern "C" __global__ void name(const Args)`, as `CUDA_KERNEL` in `csrc/common/cuda.cuh` declares it.
"""

import functools
from array import array
from typing import Any

import torch

from opspack.runtime import driver, nvrtc, private
from opspack.runtime.fields import Fields, Packed
from opspack.runtime.integers import pin
from opspack.runtime.plans import runner
from opspack.runtime.plans.tape import Binary, C, current
from opspack.runtime.sources import CompilerMissingError, Define, Source, remembered

_UNFIT = ("CUDA_ERROR_NO_BINARY_FOR_GPU", "CUDA_ERROR_INVALID_IMAGE", "CUDA_ERROR_INVALID_SOURCE")
"""How a driver refuses a binary from a newer CUDA, or for another GPU."""


def architecture(index: int) -> int:
    major, minor = torch.cuda.get_device_capability(index)
    return 10 * major + minor


def load(index: int, binary: bytes) -> Any:
    with driver.setup(index) as api:
        result = api.cuModuleLoadData(binary)
    if result[0] and result[0].name in _UNFIT:
        raise CompilerMissingError(
            f"the driver cannot load kernels that were compiled for sm_{architecture(index)} ({result[0].name}); "
            f"update the driver, or {driver.matching_bindings()}"
        )
    return driver.checked(result)


@functools.cache
def _module(index: int, source: Source) -> Any:
    return load(index, nvrtc.binary(source, architecture(index)).read_bytes())


class Kernel:
    """One entry point of one specialised CUDA file on one device. Constructing it compiles it."""

    def __init__(self, device: torch.device, source: Source, name: str) -> None:
        self._index, self._source, self._name = device.index, source, name
        self._api = driver.api()
        self._context = driver.context(device.index)
        self._context_number = int(self._context)
        with driver.setup(device.index) as api:
            self._function = driver.checked(api.cuModuleGetFunction(_module(device.index, source), name.encode()))

    def addresses(self) -> tuple[int, ...]:
        """For a plan: the driver's launch function, the context, the device's index, and the kernel."""
        return runner.launch_address() or 0, self._context_number, self._index, int(self._function)

    @functools.cached_property
    def binary(self) -> Binary:
        return Binary(nvrtc.binary(self._source, architecture(self._index)).read_bytes(), self._name, on_gpu=True)

    def __call__(self, blocks: int, threads: int, *words: int) -> None:
        if (tape := current.tape) is not None:
            *where, function = (0, 0, 0, tape.link(self.binary)) if tape.is_portable else self.addresses()
            grid = tape.symbol(blocks).register, tape.symbol(threads).register
            tape.step(C.kLaunch, *where, *grid, function, *tape.registers(words))
        elif blocks:
            self.launch(blocks, threads, words)

    def launch(self, blocks: int, threads: int, words: tuple[int, ...]) -> None:
        api = self._api
        # One buffer holds the driver's list of argument addresses, which has one entry, and the argument itself.
        buffer = array("q", (0, *words))
        buffer[0] = (address := buffer.buffer_info()[0]) + 8
        stream = private.raw_stream(self._index)
        switch = int(api.cuCtxGetCurrent()[1]) != self._context_number  # Another device, or a thread new to CUDA.
        if switch:
            driver.checked(api.cuCtxPushCurrent(self._context))
        try:
            driver.checked(api.cuLaunchKernel(self._function, blocks, 1, 1, threads, 1, 1, 0, stream, address, 0))
        finally:
            if switch:
                api.cuCtxPopCurrent()


@remembered
def load_kernel(device: torch.device, path: str, name: str, fields: tuple[str, ...], **defines: Define) -> Kernel:
    return Kernel(device, Source.of(path, defines, fields), name)


class Launch:
    """A kernel and its arguments."""

    def __init__(self, kernel: Kernel, packed: Packed) -> None:
        self._kernel, self._packed = kernel, packed

    def __call__(self, blocks: int, threads: int, /, **changed: Any) -> None:
        """Queues the kernel, unless `blocks` is 0, with other values for the fields that are named."""
        self._kernel(blocks, threads, *self._packed.words(changed))


def kernel(device: torch.device, path: str, name: str, fields: Fields, /, **defines: Define) -> Launch:
    """The kernel `name` of `csrc/<path>`, compiled with `defines` as macros, and ready to be launched with `fields`."""
    pinned = {macro: pin(value) for macro, value in defines.items()}
    packed = Packed(fields)
    return Launch(load_kernel(device, path, name, packed.paths, **pinned), packed)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
