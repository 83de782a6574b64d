"""Loads the plan runner of `csrc/runtime`. Without a C++ compiler there is none, and launchers run directly."""

import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from opspack.runtime import cxx, driver, faults, private
from opspack.runtime.plans.tape import Refusal
from opspack.runtime.sources import CompilerMissingError, Source, constants


class Miss:
    """What a run returns if it has done nothing. `run` in `runner.cpp` has the reasons."""


UNUSUAL, NEEDS_GRAD, UNKNOWN, DIRECT = Miss(), Miss(), Miss(), Miss()
NO_PLANS = -1
"""The table for a call that only asks for the reason."""

_C = constants("runtime/runner.cpp")
_library: Any = None
_loading = threading.Lock()


def unavailable(table: int, arguments: tuple[Any, ...]) -> Miss:
    return UNUSUAL


_lacks_compiler = False
run: Callable[[int, tuple[Any, ...]], Any] = unavailable
run_eagerly: Callable[[int, tuple[Any, ...]], Any] = unavailable
"""As `run`, but only if neither autograd nor anything else would see the call."""
_add: Callable[[int, tuple[Any, ...], bytes], int]


@functools.cache
def _torch() -> ctypes.CDLL:
    """A library through which the functions of all of torch's are found."""
    return ctypes.CDLL(private.LIBRARY)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def _address(library: Any, name: str) -> int | None:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value


def _import(library: Any, for_cuda: bool) -> None:
    library.opspack_import_name.restype = ctypes.c_char_p
    for number in map(ctypes.c_size_t, itertools.count()):
        if (name := (library.opspack_import_name(number) or b"").decode()) == "":
            return
        if (name.startswith("cu") or "cuda_stream" in name) == for_cuda:
            home = ctypes.pythonapi if name.startswith("Py") else _driver() if name.startswith("cu") else _torch()
            library.opspack_import(number, ctypes.c_void_p(_address(home, name)))


def _report(failure: int, status: int, *record: int) -> None:
    if failure == _C.kKernelLacksMemory:
        raise MemoryError("a CPU kernel could not allocate its workspace; use a smaller batch")
    if failure == _C.kLaunchFailed:
        driver.checked((driver.api().CUresult(status),))
    if failure:
        raise RuntimeError("torch failed in a copy or a fill for an opspack op; its message is on stderr")
    faults.deliver(record)


def _objects() -> tuple[Any, ...]:
    named: dict[int, Any] = {
        _C.kNoneObject: None,
        _C.kTrueObject: True,
        _C.kUnknown: UNKNOWN,
        _C.kDirect: DIRECT,
        _C.kUnusual: UNUSUAL,
        _C.kNeedsGrad: NEEDS_GRAD,
        _C.kTensorType: torch.Tensor,
        _C.kParameterType: torch.nn.Parameter,
        _C.kIntType: int,
        _C.kBoolType: bool,
        _C.kFloatType: float,
        _C.kStrType: str,
        _C.kDtypeType: torch.dtype,
        _C.kListType: list,
        _C.kTupleType: tuple,
        _C.kSizeType: torch.Size,
        _C.kImplName: private.IMPLEMENTATION,
        _C.kRequiresGradName: "requires_grad",
        _C.kIsNestedName: "is_nested",
        _C.kIsNeg: torch.Tensor.is_neg,
        _C.kIsConj: torch.Tensor.is_conj,
        _C.kWrapTensors: private.tensors_from_handles,
        _C.kReport: _report,
        _C.kObservers: private.OBSERVERS,
        _C.kStatics: {},
    }
    return tuple(named[number] for number in range(_C.kObjects))


def is_loaded() -> bool:
    return _library is not None


def load() -> None:
    """While one thread compiles it, the others go without."""
    global _library, _lacks_compiler, run, run_eagerly, _add
    if _library is None and not _lacks_compiler and _loading.acquire(blocking=False):
        try:
            compiled = cxx.load(Source("runtime/runner.cpp", ()))
            library = ctypes.PyDLL(compiled._name, handle=compiled._handle)  # These calls keep the GIL.
            _import(library, for_cuda=False)
        except (CompilerMissingError, AttributeError):  # The second: this platform's torch hides its C functions.
            _lacks_compiler = True
        else:
            library.opspack_start.restype = ctypes.py_object
            run, run_eagerly, _add = library.opspack_start(ctypes.py_object(_objects()))
            _library = library
            faults.follow_records(_watch)
        finally:
            _loading.release()


def _watch(addresses: list[int]) -> None:
    _library.opspack_watch((ctypes.c_void_p * len(addresses))(*addresses), ctypes.c_size_t(len(addresses)))


def add(table: int, arguments: tuple[Any, ...], plan: bytes) -> None:
    if _add(table, arguments, plan):
        raise RuntimeError("the plan runner cannot read a plan that was just recorded, which is a bug in opspack")


def forget() -> None:
    """Drops every plan, for when the backend of a device has been replaced."""
    if _library is not None:
        _library.opspack_forget()


@functools.cache
def launch_address() -> int | None:
    """That of `cuLaunchKernel`. It also readies the runner for GPUs."""
    _import(_library, for_cuda=True)
    return _address(_driver(), "cuLaunchKernel")


@functools.cache
def numbers_of(dtype: torch.dtype, device: torch.device) -> tuple[int, int, int]:
    """torch's numbers for a dtype, a device's type and its index."""
    names = f"aoti_torch_dtype_{str(dtype).removeprefix('torch.')}", f"aoti_torch_device_type_{device.type}"
    if not all(hasattr(_torch(), name) for name in names):
        raise Refusal(f"an allocation of {dtype} on {device}")
    return getattr(_torch(), names[0])(), getattr(_torch(), names[1])(), -1 if device.index is None else device.index


def _free_in_child() -> None:
    global _loading
    _loading = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_in_child)
