"""Compiles C++ kernels with the host compiler and calls them through ctypes.

A kernel is `extern "C" int name(const Args*, int threads)`, as `CPU_KERNEL` in `csrc/common/cpu.h` declares it.
Every field of `Args` is 8 bytes wide: a pointer or an `i64`.
"""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import torch

from opspack.runtime import cache
from opspack.runtime.sources import CSRC, CompileError, CompilerMissingError, Define, Source

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_VECTOR_FLAGS = {"AVX2": _AVX2, "AVX512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]}
# Apple's compiler has no OpenMP, so there the kernels run on one thread.
_THREAD_FLAGS = ["-fopenmp-simd"] if platform.system() == "Darwin" else ["-fopenmp"]
_FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fno-math-errno", "-fno-strict-aliasing", *_THREAD_FLAGS]


@functools.cache
def _command() -> list[str]:
    chosen = os.environ.get("CXX")
    for words in [shlex.split(chosen)] if chosen else [["g++"], ["clang++"], ["c++"]]:
        if words and (path := shutil.which(words[0])):
            return [path, *words[1:]]
    looked = f"CXX={chosen!r} is not a program" if chosen else "no g++, clang++ or c++ is on PATH"
    raise CompilerMissingError(f"no C++ compiler was found ({looked}); install g++, or set CXX to a C++17 compiler")


@functools.cache
def version() -> str:
    """Names the compiler, or raises `CompilerMissingError`."""
    banner = subprocess.run([*_command(), "--version"], capture_output=True, text=True, errors="replace").stdout
    return " ".join([banner.partition("\n")[0] or _command()[0], *_command()[1:]])


def target() -> str:
    """The instruction set that kernels are built for. It is torch's own choice, so `ATEN_CPU_CAPABILITY` sets it."""
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"


def library(source: Source) -> Path:
    """The cached shared library of `source`."""
    flags = [*_FLAGS, *_VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])]
    name = source.cache_name([*flags, platform.system(), target()])
    return cache.fetch(name, version, lambda: _compile(source, flags))


def _compile(source: Source, flags: list[str]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="opspack-") as folder:
        output = Path(folder) / "kernel.so"
        command = [*_command(), *flags, *source.macros, f"-I{CSRC}", str(CSRC / source.path), "-o", str(output)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise CompileError(f"{shlex.join(command)} failed:\n{result.stderr}")
        return output.read_bytes()


class Kernel:
    """One entry point of one specialised C++ file. Constructing it compiles it."""

    def __init__(self, source: Source, name: str) -> None:
        self._name = name
        self._function = getattr(ctypes.CDLL(str(library(source))), name)

    def __call__(self, *fields: int) -> None:
        """Runs on torch's threads, without the GIL. `fields` are those of the kernel's `Args`, in order."""
        if self._function(struct.pack(f"{len(fields)}q", *fields), torch.get_num_threads()):
            raise MemoryError(f"the CPU kernel {self._name} could not allocate its workspace; use a smaller batch")


@functools.cache
def kernel(path: str, name: str, **defines: Define) -> Kernel:
    """The kernel `name` of `csrc/<path>`, compiled with `defines` as macros."""
    return Kernel(Source.of(path, defines), name)
