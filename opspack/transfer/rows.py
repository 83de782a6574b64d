"""The masked row copy behind every transfer op and the row cache.

A plan cannot tell whether host memory is page-locked, or keep it alive. `_beside_host` does both around the launchers.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from opspack.meta import transfer as meta
from opspack.runtime.faults import poll_gpus
from opspack.runtime.plans.recorder import planned
from opspack.runtime.plans.tape import refuse
from opspack.transfer import faults, host_memory
from opspack.transfer.kernels import rows as kernels
from opspack.transfer.kernels.layout import may_overlap

R = TypeVar("R")

ALL_SMS, DEFAULT_PIPELINE_SMS = kernels.ALL_SMS, kernels.DEFAULT_PIPELINE_SMS
PUT, SELECT, SYNC = "put", "select", "sync"

_KINDS = {
    PUT: kernels.Kind(True, False, faults.register("masked_index_put", "indices", "dst")),
    SELECT: kernels.Kind(False, True, faults.register("masked_index_select", "indices", "values")),
    SYNC: kernels.Kind(True, True, faults.register("HostDeviceBufferPair", "rows", "pair.host")),
}


def copy_rows(
    kind: str,
    dst: Tensor,
    indices: Tensor,
    src: Tensor,
    count: Tensor | None = None,
    sms: int = ALL_SMS,
    last_wins: bool = False,
    positions: Tensor | None = None,
) -> None:
    """Copies a row for each non-negative index below `count`.

    `last_wins` settles duplicate targets on CUDA, where they race otherwise. `positions`, contiguous and like the
    indices, gives each one's row on the side that they do not address, in place of its position. It is not checked.
    """
    _beside_host(_copy_in_place, kind, dst, indices, src, count, sms, last_wins, positions)


def with_rows(kind: str, dst: Tensor, indices: Tensor, src: Tensor, count: Tensor | None) -> Tensor:
    """`copy_rows` into a copy of `dst`. The last duplicate always wins, because the gradient has to know which did."""
    return _beside_host(_copy_to_new, kind, dst, indices, src, count)


def _beside_host(
    launcher: Callable[..., R], kind: str, dst: Tensor, indices: Tensor, src: Tensor, count: Tensor | None, *rest: Any
) -> R:
    on_gpu, on_host = None, []
    for tensor in (dst, indices, src) if count is None else (dst, indices, src, count):
        if tensor.is_cuda:
            on_gpu = tensor
        else:
            on_host.append(tensor)
    if on_gpu is None or not on_host:
        return launcher(kind, dst, indices, src, count, *rest)

    device = on_gpu.device
    for tensor in on_host:
        if not tensor.is_pinned():
            _check(kind, dst, indices, src, count, ALL_SMS)
            _refuse_pageable(device, dst=dst, indices=indices, values=src, count=count)
    if indices.is_cpu:
        indices = indices.to(device, non_blocking=True)
    if count is not None and count.is_cpu:
        count = count.to(device, non_blocking=True)
    result = launcher(kind, dst, indices, src, count, *rest)
    for tensor in on_host:
        host_memory.keep_alive(device, tensor)
    return result


def _refuse_pageable(device: torch.device, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.is_cpu and tensor.numel() and not tensor.is_pinned():
            raise ValueError(
                f"{name} is in pageable host memory, which a kernel on {device} cannot reach; pin it once with "
                f"{name} = {name}.pin_memory(), keep it in a HostDeviceBufferPair, or move it to {device}"
            )


def _check(kind: str, dst: Tensor, indices: Tensor, src: Tensor, count: Tensor | None, sms: int) -> None:
    if kind != SYNC:  # That op has checked its own arguments.
        (meta.masked_index_put_ if kind == PUT else meta.masked_index_select_)(dst, indices, src, count, sms)


def _readable(tensor: Tensor, device: torch.device, dst: Tensor, stay_on_host: bool = False) -> Tensor:
    """`tensor` where the kernel wants it, and apart from what the kernel writes."""
    if tensor.device == device:
        return tensor.new_empty(tensor.shape).copy_(tensor) if may_overlap(tensor, dst) else tensor
    if stay_on_host and not may_overlap(tensor, dst):
        return tensor
    refuse("a plan's copy from the host would wait")
    return tensor.to(device, non_blocking=device.type == "cuda")


@planned
def _copy_in_place(
    kind: str,
    dst: Tensor,
    indices: Tensor,
    src: Tensor,
    count: Tensor | None,
    sms: int,
    last_wins: bool,
    positions: Tensor | None,
) -> None:
    _check(kind, dst, indices, src, count, sms)
    device = meta.kernel_device(dst, indices, src, count)
    if indices.shape[0] == 0 or 0 in dst.shape[1:]:
        return poll_gpus()
    if 0 in dst.stride() and any(size > 1 and not step for size, step in zip(dst.shape, dst.stride(), strict=True)):
        raise ValueError(f"dst has strides {list(dst.stride())}, so its elements share memory; pass dst.clone()")
    src = _readable(src, device, dst, stay_on_host=True)
    indices = _readable(indices, device, dst)
    count = None if count is None else _readable(count, device, dst)
    kernels.run(device, kernels.Copy(_KINDS[kind], device, dst, src, indices, count, sms, last_wins, positions))


@planned
def _copy_to_new(kind: str, dst: Tensor, indices: Tensor, src: Tensor, count: Tensor | None) -> Tensor:
    out = (meta.masked_index_put if kind == PUT else meta.masked_index_select)(dst, indices, src, count)
    device = meta.kernel_device(dst, indices, src, count)
    # A result in host memory is made on the device and copied back, so it is complete when the call returns.
    work = out if out.device == device else out.new_empty(out.shape, device=device)
    _copy_in_place.directly(kind, work.copy_(dst), indices, src, count, ALL_SMS, kind == PUT, None)
    return out if work is out else out.copy_(work)
