"""Loads C++ kernels and calls them through ctypes.

A kernel is `extern "C" int name(const Args*, int threads)`, as `CPU_KERNEL` in `csrc/common/cpu.h` declares it.
Every field of `Args` is 8 bytes wide: a pointer or an `i64`.
"""

import ctypes
import functools
import struct

import torch

from opspack.runtime import cxx
from opspack.runtime.sources import Define, Source, remembered


def version() -> str:
    """Names a compiler that has been tried and works, or raises `CompilerMissingError`."""
    return cxx.proven().version()


@functools.cache
def thread_starter() -> int | None:
    """The address of `GOMP_parallel` in torch's OpenMP runtime. Outside Windows, every maker's has it."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value
    except (AttributeError, OSError):
        return None


class Kernel:
    """One entry point of one specialised C++ file. Constructing it compiles it."""

    def __init__(self, source: Source, name: str) -> None:
        library = cxx.load(source)
        ctypes.c_void_p.in_dll(library, "start_threads").value = thread_starter()
        self._name = name
        self._function = getattr(library, name)

    def __call__(self, *fields: int) -> None:
        """Runs on torch's threads, without the GIL. `fields` are those of the kernel's `Args`, in order."""
        if self._function(struct.pack(f"{len(fields)}q", *fields), torch.get_num_threads()):
            raise MemoryError(f"the CPU kernel {self._name} could not allocate its workspace; use a smaller batch")


@remembered
def kernel(path: str, name: str, **defines: Define) -> Kernel:
    """The kernel `name` of `csrc/<path>`, compiled with `defines` as macros."""
    return Kernel(Source.of(path, defines), name)
