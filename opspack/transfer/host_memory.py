"""Host memory that GPU kernels read and write directly.

`torch.empty(pin_memory=True)` rounds a size up to a power of two and keeps freed blocks, which a table that takes
most of the machine cannot afford. Here each tensor has a mapping of its own, registered with the driver in place and
returned to the system with the tensor's last view.
"""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from opspack.runtime import driver, private
from opspack.runtime.plans.tape import refuse
from opspack.runtime.sources import CompilerMissingError

_GATHERED_STORAGES, _GATHERED_BYTES = 16, 16 << 20  # Either is worth an event.


class _Mapping(mmap.mmap):
    """Anonymous memory. The storage made from it holds the only strong reference."""

    address: int
    locked_for: torch.device | None = None
    locked_by: int  # A process id.

    def advise(self, advice: str) -> None:
        with contextlib.suppress(AttributeError, OSError):  # This system lacks it.
            self.madvise(getattr(mmap, advice))

    def touch(self) -> None:
        """Faults the pages in, on all threads. The driver would use one, and hold up other CUDA calls meanwhile."""
        torch.frombuffer(self, dtype=torch.uint8)[:: mmap.PAGESIZE].bitwise_or_(0)

    def lock(self, device: torch.device) -> None:
        driver.api()  # Without bindings, it raises before any memory is taken.
        self.touch()
        with driver.setup(device.index) as api:
            flags = api.CU_MEMHOSTREGISTER_PORTABLE | api.CU_MEMHOSTREGISTER_DEVICEMAP
            (status,) = api.cuMemHostRegister(self.address, len(self), flags)
        if status:
            raise RuntimeError(
                f"{len(self):,} bytes of host memory could not be page-locked ({status.name}); "
                "free some memory, or ask for less"
            )
        self.locked_for, self.locked_by = device, os.getpid()
        self.advise("MADV_DONTFORK")  # A fork would copy locked pages at once, for each DataLoader worker.

    def unlock(self) -> None:
        assert self.locked_for is not None
        _wait_for_gpus()
        with driver.setup(self.locked_for.index) as api:
            driver.checked(api.cuMemHostUnregister(self.address))
        self.locked_for = None

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:  # At exit, `sys` may be gone.
        if self.locked_for is not None and not finalizing():
            _retired.append(self)
            _release_retired()


_mappings: weakref.WeakValueDictionary[int, _Mapping] = weakref.WeakValueDictionary()
# Locked mappings that lost their tensor when they could not be unlocked: during graph capture, or in a forked child,
# where their addresses may have been reused.
_retired: list[_Mapping] = []
# Storages that queued kernels use. They gather by device and stream, and then wait together for one event.
_gathering: dict[tuple[int, int], set[torch.UntypedStorage]] = {}
_in_use: deque[tuple[torch.cuda.Event, set[torch.UntypedStorage]]] = deque()
_in_use_lock = threading.Lock()


def _wait_for_gpus() -> None:
    for index in range(torch.cuda.device_count()):
        if private.has_context(index):
            torch.cuda.synchronize(index)


def _release_retired() -> None:
    with contextlib.suppress(IndexError):  # None is left.
        while _retired[-1].locked_by == os.getpid() and not torch.cuda.is_current_stream_capturing():
            _retired.pop().unlock()


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros in host memory, page-locked if `device` is a GPU. The storage has exactly the tensor's size."""
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    try:
        mapping = _Mapping(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(
            f"shape {list(shape)} of {dtype} takes {size:,} bytes of host memory, which the system refused "
            f"({error.strerror}); ask for less"
        ) from error
    mapping.advise("MADV_HUGEPAGE")
    mapping.address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    _mappings[mapping.address] = mapping
    storage = torch.frombuffer(mapping, dtype=torch.uint8).untyped_storage()
    return page_lock(tensor_on(storage, shape, dtype), device)


def tensor_on(storage: torch.UntypedStorage, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A contiguous tensor over a CPU storage. Unlike a view, it has no base."""
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def page_lock(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` in memory that `device` can reach: itself if it came from `allocate`, else a copy if need be."""
    if device.type != "cuda" or tensor.numel() == 0:
        return tensor
    torch.cuda.init()  # Until then torch takes all memory for pageable.
    mapping = _mappings.get(tensor.untyped_storage().data_ptr())
    if mapping is None:
        return tensor if tensor.is_pinned() else allocate(tensor.shape, tensor.dtype, device).copy_(tensor)
    if mapping.locked_for is None:
        _release_retired()
        try:
            mapping.lock(device if device.index is not None else torch.device("cuda", torch.cuda.current_device()))
        except CompilerMissingError:  # No driver bindings, so torch's allocator has to do.
            return tensor.pin_memory()
    return tensor


def owns(tensor: Tensor) -> bool:
    """Whether `tensor` came from `allocate`."""
    return tensor.is_cpu and tensor.data_ptr() in _mappings


def alias(tensor: Tensor) -> Tensor:
    """A whole tensor from `allocate` under a storage of its own, with the same version counter. Others are detached.

    It is for handing out: `torch.multiprocessing` moves the storage that it is given, which would free the mapping.
    """
    result = tensor.detach()
    if type(result) is Tensor and owns(result):
        storage = torch.frombuffer(_mappings[result.data_ptr()], dtype=torch.uint8).untyped_storage()
        result.data = tensor_on(storage, result.shape, result.dtype)
    elif type(result) is Tensor and result.is_cpu and result.data_ptr() in _exports:  # From torch's pinned allocator.
        result.data = tensor_on(result.untyped_storage()[:], result.shape, result.dtype)
    return result


class _Export:
    """Offers page-locked memory to torch as an array on the GPU. The storage made from it keeps it alive."""

    def __init__(self, host: Tensor, device: torch.device) -> None:
        # `__del__` may run inside any torch function mode, so it must not touch a tensor.
        self.host, self._is_mapping = host, owns(host)
        data = address_on(device, host), False
        self.__cuda_array_interface__ = {"shape": (host.nbytes,), "typestr": "|u1", "data": data, "version": 2}

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """A mapping waits for the GPU itself. torch's pinned allocator would hand the memory out again at once."""
        if finalizing() or self._is_mapping or not torch.cuda.is_initialized():
            return
        if not torch.cuda.is_current_stream_capturing():
            _wait_for_gpus()


_exports: weakref.WeakValueDictionary[int, _Export] = weakref.WeakValueDictionary()


def device_view(host: Tensor, device: torch.device) -> Tensor:
    """A tensor on `device` that shares the memory of `host`, which is contiguous and page-locked."""
    if device.type != "cuda":
        return host
    address = address_on(device, host)
    export = _exports.get(address) or _exports.setdefault(address, _Export(host, device))
    flat = torch.as_tensor(export, device=device)
    if flat.data_ptr() != address:
        raise RuntimeError(f"torch cannot map host memory that was locked for another GPU to {device}; build it there")
    return flat.view(host.dtype).view(host.shape).detach()


def host_view(tensor: Tensor) -> Tensor:
    """The inverse of `device_view`. Any other tensor comes back detached."""
    export = _exports.get(tensor.data_ptr()) if _exports and type(tensor) in (Tensor, torch.nn.Parameter) else None
    return tensor.detach() if export is None else export.host


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@functools.cache
def _shares_addresses(device: torch.device) -> bool:
    try:
        api = driver.api()
    except CompilerMissingError:  # Then page-locked memory is torch's, which has one address everywhere.
        return True
    attribute = api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
    return bool(driver.checked(api.cuDeviceGetAttribute(attribute, driver.checked(api.cuDeviceGet(device.index)))))


def address_on(device: torch.device, tensor: Tensor) -> int:
    """Where a kernel on `device` finds `tensor`, which is on that device or page-locked."""
    if device.type != "cuda" or tensor.is_cuda or _shares_addresses(device) or tensor.numel() == 0:
        return tensor.data_ptr()
    refuse("only the driver knows where this GPU finds host memory")
    with driver.setup(device.index) as api:
        return int(driver.checked(api.cuMemHostGetDevicePointer(tensor.data_ptr(), 0)))


def keep_alive(device: torch.device, tensor: Tensor) -> None:
    """Keeps a page-locked tensor's memory from being reused before the work queued on the current stream is done.

    torch's pinned allocator knows only of its own copies. Memory from `allocate` waits for the GPU as it is freed.
    An event costs more than a launch, so a buffer that is used again and again gets none.
    """
    storage = tensor.untyped_storage()
    if storage.data_ptr() in _mappings:
        return
    stream = device.index, private.raw_stream(device.index)
    if (not _in_use and storage in _gathering.get(stream, ())) or torch.cuda.is_current_stream_capturing():
        return
    with _in_use_lock:
        while _in_use and _in_use[0][0].query():
            _in_use.popleft()
        held = _gathering.setdefault(stream, set())
        full = len(held) >= _GATHERED_STORAGES or sum(own.nbytes() for own in held) >= _GATHERED_BYTES
        if full and storage not in held:
            _gathering[stream] = set()  # First, so that no other thread counts on an event that precedes its kernel.
            _in_use.append((torch.cuda.current_stream(device).record_event(), held))
        _gathering[stream].add(storage)
