"""Turns CUDA sources into GPU binaries with NVRTC. Needs neither a GPU nor a CUDA toolkit."""

from pathlib import Path
from typing import Any

from opspack.runtime import cache, driver
from opspack.runtime.sources import (
    CompileError,
    CompilerMissingError,
    Source,
    first_error,
    read_with_includes,
    remembered,
)

# Without the second, NVRTC takes a generic lambda for host code.
_LANGUAGE = ["--std=c++17", "--device-as-default-execution-space"]
_PROBE = Source("common/probe.cu", ())
_OLDEST = 70  # The kernels use `__grid_constant__` and `__match_any_sync`.
_TEGRA = (72, 87, 101)  # Their binaries run on no other GPU.


@remembered
def _bindings() -> Any:
    nvrtc = driver.bindings("nvrtc")
    try:
        nvrtc.nvrtcVersion()
    except (OSError, RuntimeError) as error:
        raise CompilerMissingError(
            f"cuda-bindings cannot load NVRTC ({error}); {driver.matching_bindings()}"
        ) from error
    return nvrtc


def version() -> str:
    """Names the compiler, or raises `CompilerMissingError`."""
    _, major, minor = _bindings().nvrtcVersion()
    return f"NVRTC {major}.{minor}"


def nearest(architecture: int) -> int:
    """What to compile for. A binary also runs on the later GPUs of its major version, which NVRTC may not know."""
    if architecture < _OLDEST:
        raise CompilerMissingError(f"opspack's kernels need a GPU of sm_{_OLDEST} or later, not sm_{architecture}")
    known = _bindings().nvrtcGetSupportedArchs()[1]
    if architecture in known:
        return architecture
    if earlier := [other for other in known if architecture // 10 * 10 <= other < architecture and other not in _TEGRA]:
        return max(earlier)
    age = "an older" if architecture < min(known) else "a newer"
    raise CompilerMissingError(f"{version()} cannot compile for sm_{architecture}; install torch for {age} CUDA")


def _options(architecture: int) -> list[str]:
    return [f"--gpu-architecture=sm_{architecture}", "--generate-line-info"]


@remembered
def probe(architecture: int) -> bytes:
    """The binary of a test program, or `CompilerMissingError` if NVRTC cannot serve this architecture."""
    try:
        return compile_source(_PROBE, _options(nearest(architecture)))[0]
    except CompileError as error:
        raise CompilerMissingError(
            f"{version()} cannot compile a test program for sm_{architecture} ({first_error(error)}); "
            "reinstall the NVRTC that torch requires"
        ) from error


def binary(source: Source, architecture: int) -> Path:
    """The cached binary of `source` for a compute capability such as 90."""

    def build() -> bytes:
        try:
            return compile_source(source, _options(nearest(architecture)))[0]
        except CompileError:
            probe(architecture)  # If that compiles, the fault is the kernel's.
            raise

    return cache.fetch(source.cache_name([*_LANGUAGE, *_options(architecture)]), version, build)


def compile_source(source: Source, options: list[str]) -> tuple[bytes, str]:
    """The binary and the compiler's log, bypassing the cache."""
    nvrtc = _bindings()
    headers = {path.encode(): text.encode() for path, text in read_with_includes(source.path).items()}
    main = headers.pop(source.path.encode())
    _, program = nvrtc.nvrtcCreateProgram(main, source.path.encode(), len(headers), [*headers.values()], [*headers])
    try:
        flags = [flag.encode() for flag in (*_LANGUAGE, *options, *source.flags())]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        text = log.decode(errors="replace").rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"{version()} failed on {source.path} with {' '.join(source.macros)}:\n{text or status}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)
