"""Huge pages for large CPU tensors. With 4 KiB pages, each random row of a table also misses the TLB."""

import ctypes
import mmap

import torch
from torch import Tensor

from opspack.runtime import cpu
from opspack.runtime.sources import constants

_SMALLEST = constants("common/pages.cpp").kSmallest
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)


def _gains(tensor: Tensor) -> bool:
    return _ADVICE is not None and type(tensor) is Tensor and tensor.is_cpu and tensor.nbytes >= _SMALLEST


def prefer_huge(tensor: Tensor) -> Tensor:
    """Advises Linux on a fresh, contiguous tensor that has not been written to. It needs no compiler."""
    if _gains(tensor):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, size, _ADVICE)
    return tensor


def for_result(tensor: Tensor) -> Tensor:
    """`prefer_huge` for a CPU launcher, as a step that a plan can hold."""
    cpu.kernel("common/pages.cpp", "prefer_huge", {"start": tensor, "bytes": tensor.nbytes})()
    return tensor


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return prefer_huge(torch.empty(shape, dtype=dtype, device=device)).zero_()


def clone(tensor: Tensor) -> Tensor:
    """A contiguous copy."""
    if _gains(tensor):
        return prefer_huge(tensor.new_empty(tensor.shape)).copy_(tensor)
    return tensor.clone(memory_format=torch.contiguous_format)
