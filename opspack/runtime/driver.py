"""The CUDA driver, through cuda-bindings: contexts, and memory that outlives torch's allocators."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch

from opspack.runtime.sources import CompilerMissingError, remembered


def bindings(name: str) -> Any:
    """The module `cuda.bindings.<name>`, or `CompilerMissingError`."""
    if torch.version.hip:
        raise CompilerMissingError("opspack has no kernels for ROCm")
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise CompilerMissingError(
            f"cuda-bindings could not be imported ({error}); if it has a build for this Python, {matching_bindings()}"
        ) from error


def matching_bindings() -> str:
    """The cure for bindings that are missing, or that are for another CUDA than torch's."""
    if not torch.version.cuda:
        return "install a CUDA build of torch, and opspack's `cuda` extra"
    major = torch.version.cuda.partition(".")[0]
    return f'run pip install "cuda-bindings=={major}.*" to match the CUDA of torch'


@remembered
def api() -> Any:
    """The module `cuda.bindings.driver`, initialised."""
    driver = bindings("driver")
    try:
        status = driver.cuInit(0)
    except (OSError, RuntimeError) as error:
        raise CompilerMissingError(f"cuda-bindings cannot load the driver ({error}); {matching_bindings()}") from error
    checked(status)
    return driver


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which returns its status first."""
    if result[0]:
        raise RuntimeError(f"a CUDA driver call failed with {result[0].name}")
    return result[1] if len(result) > 1 else None


@functools.cache
def context(index: int) -> Any:
    """The primary context of a device, which torch uses too."""
    return checked(api().cuDevicePrimaryCtxRetain(checked(api().cuDeviceGet(index))))


@contextlib.contextmanager
def setup(index: int) -> Iterator[Any]:
    """Makes a device current for one-off work, which stays legal and unrecorded while a CUDA graph is captured."""
    driver = api()
    checked(driver.cuCtxPushCurrent(context(index)))
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield driver
    finally:
        driver.cuThreadExchangeStreamCaptureMode(mode)
        driver.cuCtxPopCurrent()


def upload(device: torch.device, data: bytes) -> int:
    """The address of a new copy of `data` on `device`, for good, since a CUDA graph may hold on to it."""
    with setup(device.index) as driver:
        address = checked(driver.cuMemAlloc(len(data)))
        stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        checked(driver.cuMemcpyHtoDAsync(address, data, len(data), stream))
        checked(driver.cuStreamSynchronize(stream))
        checked(driver.cuStreamDestroy(stream))
    return int(address)


def pinned(device: torch.device, size: int) -> int:
    """The address of `size` bytes of host memory that kernels on `device` can write to. They are never freed."""
    with setup(device.index) as driver:
        flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
        return int(checked(driver.cuMemHostAlloc(size, flags)))
