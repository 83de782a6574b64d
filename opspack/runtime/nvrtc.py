"""Turns CUDA sources into GPU binaries with NVRTC. Needs neither a GPU nor a CUDA toolkit."""

import functools
from pathlib import Path
from typing import Any

import torch

from opspack.runtime import cache
from opspack.runtime.sources import CompileError, CompilerMissingError, Source, read_with_includes

# Without the second, NVRTC takes a generic lambda for host code.
_LANGUAGE = ["--std=c++17", "--device-as-default-execution-space"]


@functools.cache
def _bindings() -> Any:
    if torch.version.hip:
        raise CompilerMissingError("opspack has no kernels for ROCm")
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise CompilerMissingError(
            f"NVRTC could not be loaded ({error}); install a CUDA build of torch, which brings it and cuda-bindings"
        ) from error
    return nvrtc


def version() -> str:
    """Names the compiler, or raises `CompilerMissingError`."""
    _, major, minor = _bindings().nvrtcVersion()
    return f"NVRTC {major}.{minor}"


def binary(source: Source, architecture: int) -> Path:
    """The cached binary of `source` for a compute capability such as 90."""
    options = [f"--gpu-architecture=sm_{architecture}", "--generate-line-info"]
    name = source.cache_name([*_LANGUAGE, *options])
    return cache.fetch(name, version, lambda: compile_source(source, options)[0])


def compile_source(source: Source, options: list[str]) -> tuple[bytes, str]:
    """The binary and the compiler's log, bypassing the cache."""
    nvrtc = _bindings()
    headers = {path.encode(): text.encode() for path, text in read_with_includes(source.path).items()}
    main = headers.pop(source.path.encode())
    _, program = nvrtc.nvrtcCreateProgram(main, source.path.encode(), len(headers), [*headers.values()], [*headers])
    try:
        flags = [flag.encode() for flag in (*_LANGUAGE, *options, *source.macros)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        text = log.decode(errors="replace").rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"{version()} failed on {source.path} with {' '.join(source.macros)}:\n{text}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)
