"""`python -m opspack`: versions, the backend of each device and why, and the kernel cache."""

import platform
import tempfile
from collections.abc import Callable, Iterator

import torch

import opspack
from opspack.jagged.kernels import matmul
from opspack.runtime import cache, cpu, cuda, cxx, driver, nvrtc
from opspack.runtime.sources import CompilerMissingError


def _backend(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except CompilerMissingError as error:
        return f"PyTorch reference (slow) for what the cache lacks, because {error}"


def _cpu_kernels() -> str:
    threads = torch.get_num_threads() if cpu.thread_starter() else 1
    return f"C++ kernels for {cxx.target()} on {threads} threads, compiled by {cpu.version()}"


def _gpu_kernels(index: int) -> str:
    driver.api()
    architecture = cuda.architecture(index)
    cuda.load(index, nvrtc.probe(architecture))
    kernels = f"CUDA kernels for sm_{nvrtc.nearest(architecture)}, compiled at first use by {nvrtc.version()}"
    try:
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            matmul.check_triton(torch.device("cuda", index), dtype)
    except CompilerMissingError as error:
        return f"{kernels}; PyTorch reference (slow) for {error.ops}, because {error}"
    return kernels


def _cache() -> str:
    entries, size = cache.usage()
    text = f"{cache.directory()} ({entries} kernels, {size / 2**20:.1f} MiB)"
    try:
        tempfile.TemporaryFile(dir=cache.private_directory()).close()
    except OSError as error:
        return f"{text}; new kernels cannot be kept there ({error.strerror or error})"
    return text


def _lines() -> Iterator[tuple[str, str]]:
    yield "opspack", opspack.__version__
    yield "torch", torch.__version__
    yield "python", platform.python_version()
    yield "cpu", _backend(_cpu_kernels)
    if not torch.cuda.is_available():
        built = torch.version.cuda or torch.version.hip
        yield "cuda", "none: " + ("torch sees no GPU" if built else "this build of torch has no CUDA")
    for index in range(torch.cuda.device_count()):
        kernels = _backend(lambda: _gpu_kernels(index))  # noqa: B023
        yield f"cuda:{index}", f"{torch.cuda.get_device_name(index)}: {kernels}"
    yield "others", "PyTorch reference (slow), because opspack has kernels for CPU and CUDA alone"
    yield "cache", _cache()


if __name__ == "__main__":
    for label, text in _lines():
        print(f"{label:8} {text}")
