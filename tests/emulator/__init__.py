"""Runs the CUDA backend on CPU tensors, by building its kernels against `cuda.h`."""

import ctypes
import functools
import struct
import subprocess
import tempfile
from pathlib import Path

from opspack.runtime import cache, cpu, cuda, dispatch, driver, nvrtc
from opspack.runtime.sources import CSRC, CompileError, CompilerMissingError, Source
from opspack.tbe import prepared

HEADER = Path(__file__).with_name("cuda.h")
FLAGS = [
    *("-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-fno-gnu-unique"),
    *("-fsanitize=alignment,bounds", "-fno-sanitize-recover=all", "-x", "c++"),
]
PROBLEMS = {1: "threads disagreed about a barrier", 2: "the launch does not match the kernel's Args or block size"}


def _build(source):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "kernel.so"
        command = ["g++", *FLAGS, *source.macros, "-include", HEADER, f"-I{CSRC}", CSRC / source.path, "-o", output]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise CompileError(result.stderr)
        return output.read_bytes()


@functools.cache
def _library(source):
    name = "emulated_" + source.cache_name([*FLAGS, HEADER.read_text()])
    return ctypes.CDLL(str(cache.fetch(name, cpu.version, lambda: _build(source))))


@functools.cache
def _kernel(device, path, name, **defines):
    function = getattr(_library(Source.of(path, defines)), name)

    def launch(blocks, threads, *fields):
        assert 0 <= blocks < 2**31
        packed = struct.pack(f"{len(fields)}q", *fields)
        status = function(packed, len(packed), blocks, threads)
        assert status == 0, f"{name}: {PROBLEMS[status]}"

    return launch


@functools.cache
def _buffer(data):
    return ctypes.create_string_buffer(data)


def install(monkeypatch):
    monkeypatch.setitem(dispatch.NATIVE, "cpu", "cuda")
    monkeypatch.setattr(cuda, "kernel", _kernel)
    monkeypatch.setattr(prepared, "_readers", {})  # They keep kernels, which a test may replace.
    monkeypatch.setattr(cuda, "multiprocessors", lambda device: 2)
    monkeypatch.setattr(driver, "constant", lambda device, data: ctypes.addressof(_buffer(data)))


@functools.cache
def has_nvrtc():
    try:
        nvrtc.version()
    except CompilerMissingError:
        return False
    return True
