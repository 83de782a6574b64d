"""Huge pages for large CPU tensors. With 4 KiB pages, each random row of a table also misses the TLB."""

import ctypes
import mmap

import torch
from torch import Tensor

from opspack.runtime.plans.shadow import Shadow
from opspack.runtime.plans.tape import refuse

_SMALLEST = 32 << 20  # From this size glibc gives an allocation its own mapping, so the advice reaches nothing else.
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)


def prefer_huge(tensor: Tensor, smallest: int = _SMALLEST) -> Tensor:
    """Advises Linux on a fresh, contiguous tensor that has not been written to. Elsewhere it does nothing."""
    if type(tensor) is Shadow and tensor.memory.tape.is_portable:
        return tensor
    if _ADVICE is not None and type(tensor) in (Tensor, Shadow) and tensor.is_cpu and tensor.nbytes >= smallest:
        refuse("a tensor for huge pages, beside which Python takes no time")
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, size, _ADVICE)
    return tensor


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return prefer_huge(torch.empty(shape, dtype=dtype, device=device)).zero_()
