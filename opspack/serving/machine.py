"""What a package needs of the machine that serves it, and the library that checks that."""

import ctypes
import functools
import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from opspack.runtime import cuda, cxx
from opspack.runtime.sources import Source

LIBRARY = "libopspack.so"
_LINK_FLAGS = [
    f"-Wl,-soname,{LIBRARY}",
    "-Wl,-z,nodelete",
    "-fvisibility=hidden",
    "-pthread",
    "-Wl,--no-as-needed",
    "-ldl",
]
# The extensions that a compiler uses unasked, on x86-64 and on ARM, as Linux names them.
_INSTRUCTIONS = re.compile(
    r"(avx|amx|sse4|ssse3|bmi|fma|f16c|popcnt|movbe|abm|gfni|asimd|sve|i8mm|bf16|fphp|atomics|lrcpc)\w*"
)


def library_file() -> Path:
    return cxx.entry(Source("serving/library.cpp", ()), _LINK_FLAGS)


@functools.cache
def library() -> ctypes.CDLL:
    """Loading it defines the ops in `torch.ops.opspack_package`."""
    try:
        loaded = ctypes.CDLL(LIBRARY, mode=os.RTLD_NOLOAD)  # A process can have only one.
    except OSError:
        loaded = ctypes.CDLL(str(library_file()))
    loaded.opspack_define_ops.restype = ctypes.c_char_p
    if problem := loaded.opspack_define_ops():
        raise RuntimeError(problem.decode())
    return loaded


def target(devices: Iterable[torch.device]) -> dict[str, Any]:
    others = sorted({device for device in devices if device.type != "cpu"}, key=str)
    if len(others) > 1 or any(device.type != "cuda" for device in others):
        raise ValueError(f"program has tensors on {', '.join(map(str, others))}; export it on the CPU or on one GPU")
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "machine": platform.machine(),
        "instructions": list(filter(_INSTRUCTIONS.fullmatch, listed[1].split() if listed else [])),
        "gpu": cuda.architecture(others[0].index) if others else 0,
        "torch": [int(part) for part in torch.__version__.split(".")[:2]],
    }
