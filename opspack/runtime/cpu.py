"""Loads C++ kernels and calls them through ctypes.

A kernel is `extern "C" int name(const Args*, int threads)`, as `CPU_KERNEL` in `csrc/common/cpu.h` declares it.
"""

import ctypes
import functools
import struct
from typing import Any

import torch

from opspack.runtime import cxx, private
from opspack.runtime.fields import Fields, Packed
from opspack.runtime.integers import pin
from opspack.runtime.plans.tape import Binary, C, current
from opspack.runtime.sources import Define, Source, remembered


def version() -> str:
    """Names a compiler that has been tried and works, or raises `CompilerMissingError`."""
    return cxx.proven().version()


@functools.cache
def thread_starter() -> int | None:
    """The address of `GOMP_parallel` in torch's OpenMP runtime. Outside Windows, every maker's has it."""
    try:
        return ctypes.cast(ctypes.CDLL(private.LIBRARY).GOMP_parallel, ctypes.c_void_p).value
    except (AttributeError, OSError):
        return None


class Kernel:
    """One entry point of one specialised C++ file. Constructing it compiles it."""

    def __init__(self, source: Source, name: str) -> None:
        library = cxx.load(source)
        ctypes.c_void_p.in_dll(library, "start_threads").value = thread_starter()
        self._function = getattr(library, name)
        self._source, self._name = source, name

    @functools.cached_property
    def _binary(self) -> Binary:
        return Binary(cxx.entry(self._source).read_bytes(), self._name, on_gpu=False)

    def __call__(self, *words: int) -> None:
        if (tape := current.tape) is not None:
            address = ctypes.cast(self._function, ctypes.c_void_p).value
            tape.step(
                C.kRunOnCpu, tape.link(self._binary) if tape.is_portable else address or 0, *tape.registers(words)
            )
        elif self._function(struct.pack(f"{len(words)}q", *words), torch.get_num_threads()):
            raise MemoryError("a CPU kernel could not allocate its workspace; use a smaller batch")


@remembered
def load_kernel(path: str, name: str, fields: tuple[str, ...], **defines: Define) -> Kernel:
    return Kernel(Source.of(path, defines, fields), name)


class Call:
    """A kernel and its arguments."""

    def __init__(self, kernel: Kernel, packed: Packed) -> None:
        self._kernel, self._packed = kernel, packed

    def __call__(self, **changed: Any) -> None:
        """Runs on torch's threads, without the GIL, and with other values for the fields that are named."""
        self._kernel(*self._packed.words(changed))


def kernel(path: str, name: str, fields: Fields, /, **defines: Define) -> Call:
    """The kernel `name` of `csrc/<path>`, compiled with `defines` as macros, and ready to be called with `fields`."""
    pinned = {macro: pin(value) for macro, value in defines.items()}
    packed = Packed(fields)
    return Call(load_kernel(path, name, packed.paths, **pinned), packed)
