"""Turns C++ sources into loaded libraries, with the first of the host's compilers that can serve.

A compiler is trusted until a kernel fails to compile or to load. Then it is tried on `csrc/common/probe.cpp`. If that
works, the fault is the kernel's, and is raised. If not, the compiler is passed over for the rest of the process.
"""

import contextlib
import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

from opspack.runtime import cache
from opspack.runtime.sources import CSRC, CompileError, CompilerMissingError, Source, first_error

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_VECTOR_FLAGS = {"AVX2": _AVX2, "AVX512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]}
# Not -fopenmp, which some compilers lack, and for which clang would bring a second runtime with threads of its own.
_FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fno-math-errno", "-fno-strict-aliasing", "-fopenmp-simd"]
_PROBE = Source("common/probe.cpp", ())
_COMPILERS = "MinGW's g++" if os.name == "nt" else "GCC 9 or later, or clang"
_CURE = f"install {_COMPILERS}, or set CXX to it"


def target() -> str:
    """The instruction set that kernels are built for. It is torch's own choice, so `ATEN_CPU_CAPABILITY` sets it."""
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"


def _flags() -> list[str]:
    return [*_FLAGS, *_VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])]


class Compiler:
    def __init__(self, command: list[str]) -> None:
        self._command = command
        self.flaw: str | None = None  # Why it cannot serve, and the cure.
        self.version = functools.cache(self._version)
        self.serves = functools.cache(self._serves)

    def _run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = [*self._command, *arguments]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")

    def _version(self) -> str:
        banner = ""
        with contextlib.suppress(OSError):
            banner = self._run("--version").stdout
        return " ".join([banner.partition("\n")[0] or self._command[0], *self._command[1:]])

    def compile(self, source: Source, flags: list[str] | None = None) -> bytes:
        try:
            with tempfile.TemporaryDirectory(prefix="opspack-") as folder:
                output = Path(folder) / "kernel.so"
                files = f"-I{CSRC}", str(CSRC / source.path), "-o", str(output)
                result = self._run(*(flags or _flags()), *source.flags(), *files)
                if not result.returncode:
                    return output.read_bytes()
            log = result.stderr or result.stdout or f"exit status {result.returncode}"
        except OSError as error:
            log = str(error)
        raise CompileError(f"{self.version()} failed on {source.path} with {' '.join(source.macros)}:\n{log}")

    def _serves(self) -> bool:
        try:
            _load_copy(self.compile(_PROBE))
        except CompileError as error:
            self.flaw = f"{self._command[0]} cannot compile a test program ({first_error(error)}); {_CURE}"
        except OSError as error:
            self.flaw = f"a test program from {self._command[0]} {_unloadable(error)}"
        return self.flaw is None


@functools.cache
def _compilers() -> list[Compiler]:
    if chosen := os.environ.get("CXX"):
        commands = [[chosen]]  # A path may have spaces and backslashes.
        with contextlib.suppress(ValueError):
            commands.append(shlex.split(chosen))
    else:
        commands = [["g++"], ["clang++"], ["c++"]]
    found: dict[str, Compiler] = {}
    for words in commands:
        if words and (path := shutil.which(words[0])):
            found.setdefault(os.path.realpath(path), Compiler([path, *words[1:]]))
    return list(found.values())


def _trusted() -> Compiler:
    compilers = _compilers()
    for compiler in compilers:
        if compiler.flaw is None:
            return compiler
    if compilers:
        raise CompilerMissingError(compilers[0].flaw)
    chosen = os.environ.get("CXX")
    looked = f"CXX={chosen!r} is not a program" if chosen else "no g++, clang++ or c++ is on PATH"
    raise CompilerMissingError(f"no C++ compiler was found ({looked}); {_CURE}")


def proven() -> Compiler:
    """The first compiler that passes the probe, or `CompilerMissingError`."""
    while not (compiler := _trusted()).serves():
        pass
    return compiler


def _unloadable(error: OSError) -> str:
    return (
        f"cannot be loaded ({error}); set OPSPACK_CACHE_DIR or TMPDIR to a directory that is not mounted noexec, or "
        "else CXX to a compiler for this Python's platform and C++ runtime"
    )


def _open(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    if not hasattr(library, "start_threads"):
        raise OSError("it does not export its symbols")
    return library


def _load_copy(binary: bytes) -> ctypes.CDLL:
    """Loads it from the temporary directory, or from beside the cache's entries: either may be mounted noexec."""

    def load_below(parent: Path | None) -> ctypes.CDLL:
        with tempfile.TemporaryDirectory(prefix="opspack-", dir=parent, ignore_cleanup_errors=True) as folder:
            (copy := Path(folder) / "kernel.so").write_bytes(binary)
            return _open(copy)

    try:
        return load_below(None)
    except OSError:
        with contextlib.suppress(OSError):
            return load_below(cache.private_directory())
        raise


def _load(entry: Path) -> ctypes.CDLL:
    try:
        return _open(entry)
    except OSError:
        return _load_copy(entry.read_bytes())


def _cache_name(source: Source, flags: list[str]) -> str:
    return source.cache_name([*flags, platform.system(), target()])


def entry(source: Source, link_flags: list[str] | None = None) -> Path:
    """The cached file of `source`. With `link_flags` it is no kernel, and uses no vector instructions."""
    flags, compiler = _flags() if link_flags is None else [*_FLAGS, *link_flags], _trusted()
    return cache.fetch(_cache_name(source, flags), compiler.version, lambda: compiler.compile(source, flags))


def load(source: Source) -> ctypes.CDLL:
    """The library of `source`, from the cache, which is filled if need be."""
    try:
        compiler = _trusted()
    except CompilerMissingError as missing:
        try:
            return _load(cache.shipped(_cache_name(source, _flags()), missing))
        except OSError as error:
            if _compilers():
                raise missing from error
            raise CompilerMissingError(f"a kernel in {cache.directory()} {_unloadable(error)}") from error
    try:
        return _load(entry(source))
    except (CompileError, OSError):
        if compiler.serves():
            raise
    return load(source)
