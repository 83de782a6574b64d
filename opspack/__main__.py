"""`python -m opspack`: versions, the backend of each device and why, and the kernel cache."""

import platform
from collections.abc import Callable, Iterator

import torch

import opspack
from opspack.runtime import cache, cpu, driver, nvrtc
from opspack.runtime.sources import CompilerMissingError


def _backend(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except CompilerMissingError as error:
        return f"PyTorch reference (slow) for what the cache lacks, because {error}"


def _gpu_kernels(index: int) -> str:
    driver.api()
    major, minor = torch.cuda.get_device_capability(index)
    return f"CUDA kernels for sm_{major}{minor}, compiled at first use by {nvrtc.version()}"


def _lines() -> Iterator[tuple[str, str]]:
    yield "opspack", opspack.__version__
    yield "torch", torch.__version__
    yield "python", platform.python_version()
    threads = torch.get_num_threads()
    yield "cpu", _backend(lambda: f"C++ kernels for {cpu.target()} on {threads} threads, compiled by {cpu.version()}")
    if not torch.cuda.is_available():
        yield "cuda", "none: " + ("torch sees no GPU" if torch.version.cuda else "this build of torch has no CUDA")
    for index in range(torch.cuda.device_count()):
        kernels = _backend(lambda: _gpu_kernels(index))  # noqa: B023
        yield f"cuda:{index}", f"{torch.cuda.get_device_name(index)}: {kernels}"
    yield "others", "PyTorch reference (slow), because opspack has kernels for CPU and CUDA alone"
    entries, size = cache.usage()
    yield "cache", f"{cache.directory()} ({entries} kernels, {size / 2**20:.1f} MiB)"


if __name__ == "__main__":
    for label, text in _lines():
        print(f"{label:8} {text}")
