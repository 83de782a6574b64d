"""Puts the tables of `location="host"` in host memory, behind tensors that torch takes for the GPU's own.

So the weight, its gradient and its optimizer state are on the device where the lookups run, as autograd, `GradScaler`
and the compiler expect, and kernels reach them over the host link.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opspack.tbe.host import row_cache
from opspack.transfer import host_memory

HOST_ATTRIBUTE = "_opspack_on_host"
"""Set on the weight, so that an optimizer puts its state in the same place."""


def check_options(location: str, cache_rows: Any) -> int:
    """Returns the cache's size."""
    if location not in ("device", "host"):
        raise ValueError(f"location must be 'device' or 'host', got {location!r}")
    if cache_rows is None:
        return 0
    if not hasattr(cache_rows, "__index__") or isinstance(cache_rows, bool):
        raise TypeError(f"cache_rows must be an int or None, got {cache_rows!r}")
    if not 0 <= cache_rows < 2**31 - 1:
        raise ValueError(f"cache_rows must be from 0 to {2**31 - 2:,}, got {cache_rows}")
    if cache_rows and location != "host":
        raise ValueError(f"cache_rows={cache_rows} needs location='host', got {location!r}; drop one or the other")
    return operator.index(cache_rows)


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type == "meta":
        return torch.empty(shape, dtype=dtype, device=device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"location='host' needs a CUDA or CPU device, got {device}; use location='device'")
    return host_memory.device_view(host_memory.allocate(shape, dtype, device), device)


def moved(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`tensor` in host memory, for `device`. It never passes through device memory, and is not copied if it fits."""
    if tensor.is_meta or device.type == "meta":
        return zeros(tensor.shape, dtype, device)
    source = on_host(tensor)
    if source.dtype == dtype and host_memory.owns(source):
        return host_memory.device_view(host_memory.page_lock(source, device), device)
    result = zeros(tensor.shape, dtype, device)
    host_memory.host_view(result).copy_(source)
    return result


def on_host(tensor: Tensor) -> Tensor:
    """The CPU tensor behind `tensor`, once the GPU is done with it. Any other tensor comes back detached."""
    host = host_memory.host_view(tensor)
    if host.device != tensor.device:
        host_memory.wait_for(tensor.device)
    return host_memory.alias(host)


def release(weight: Tensor) -> None:
    """Empties the weight's cache, if it has one, so that the tables and their state may be read and written."""
    if found := row_cache.find(weight):
        found.follow_outside_writes()  # It warns if cached rows overwrite an earlier write.
        found.empty()
