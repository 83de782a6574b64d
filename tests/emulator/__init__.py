"""Runs the CUDA backend on CPU tensors, by building its kernels against `cuda.h`."""

import ctypes
import functools
import struct
import subprocess
import tempfile
from pathlib import Path

from opspack.runtime import cache, cpu, cuda, dispatch, nvrtc
from opspack.runtime.plans import runner
from opspack.runtime.sources import CSRC, CompileError, CompilerMissingError, Source

HEADER = Path(__file__).with_name("cuda.h")
FLAGS = [
    *("-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-fno-gnu-unique"),
    *("-fsanitize=alignment,bounds", "-fno-sanitize-recover=all", "-x", "c++"),
]
PROBLEMS = {1: "threads disagreed about a barrier", 2: "the launch does not match the kernel's Args or block size"}


def _build(source):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "kernel.so"
        command = ["g++", *FLAGS, *source.flags(), "-include", HEADER, f"-I{CSRC}", CSRC / source.path, "-o", output]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise CompileError(result.stderr)
        return output.read_bytes()


@functools.cache
def _library(source):
    name = "emulated_" + source.cache_name([*FLAGS, HEADER.read_text()])
    return ctypes.CDLL(str(cache.fetch(name, cpu.version, lambda: _build(source))))


_kernels = []


@ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p, *[ctypes.c_uint] * 7, ctypes.c_void_p], *[ctypes.c_void_p] * 2)
def _launch_for_a_plan(number, blocks, _y, _z, threads, _ty, _tz, _shared, _stream, arguments, _extra):
    """Stands in for `cuLaunchKernel`."""
    kernel = _kernels[number - 1]
    return kernel.function(ctypes.c_void_p.from_address(arguments), kernel.size, blocks, threads)


class _Kernel(cuda.Kernel):
    def __init__(self, source, name):
        self.function, self.name, self.size = getattr(_library(source), name), name, 8 * len(source.fields)
        self.path = _library(source)._name
        _kernels.append(self)
        self._number = len(_kernels)

    def addresses(self):
        return ctypes.cast(_launch_for_a_plan, ctypes.c_void_p).value, 0, 0, self._number

    def launch(self, blocks, threads, words):
        assert 0 < blocks < 2**31
        packed = struct.pack(f"{len(words)}q", *words)
        status = self.function(packed, len(packed), blocks, threads)
        assert status == 0, f"{self.name}: {PROBLEMS[status]}"


@functools.cache
def load_kernel(device, path, name, fields, **defines):
    return _Kernel(Source.of(path, defines, fields), name)


def install(monkeypatch):
    monkeypatch.setitem(dispatch.NATIVE, "cpu", "cuda")
    monkeypatch.setattr(cuda, "load_kernel", load_kernel)
    runner.forget()
    monkeypatch.setattr(cuda, "multiprocessors", lambda device: 2)


@functools.cache
def has_nvrtc():
    try:
        nvrtc.version()
    except CompilerMissingError:
        return False
    return True
