"""Fake kernels of the transfer ops: they check the arguments and allocate the result."""

import torch
from torch import Tensor

from opspack.runtime import private

_INDEX_DTYPES = (torch.int32, torch.int64)
_CPU = torch.device("cpu")


def kernel_device(*tensors: Tensor | None) -> torch.device:
    """Where a transfer runs: on the one device among `tensors` that is not the CPU, or else on the CPU."""
    devices = {tensor.device for tensor in tensors if tensor is not None and not tensor.is_cpu}
    if len(devices) > 1:
        raise ValueError(
            f"the tensors are on {' and '.join(sorted(map(str, devices)))}; keep them on one device and in host memory"
        )
    return devices.pop() if devices else _CPU


def _check_indices(name: str, indices: Tensor) -> None:
    if indices.dtype not in _INDEX_DTYPES:
        raise TypeError(f"{name} must be int32 or int64, got {indices.dtype}; convert it with .long()")
    if indices.dim() != 1:
        raise ValueError(f"{name} must have one dimension, got shape {list(indices.shape)}; use .flatten()")


def _check_masked(dst: Tensor, indices: Tensor, values: Tensor, count: Tensor | None, put: bool) -> None:
    if dst.dim() == 0 or values.dim() == 0 or dst.shape[1:] != values.shape[1:]:
        raise ValueError(
            f"dst has shape {list(dst.shape)} and values has shape {list(values.shape)}; "
            "both need a dimension of rows, followed by the same sizes"
        )
    if dst.dtype != values.dtype:
        raise TypeError(f"dst is {dst.dtype} and values is {values.dtype}; pass values.to({dst.dtype})")
    _check_indices("indices", indices)
    name, rows = ("values", values.shape[0]) if put else ("dst", dst.shape[0])
    if (enough := rows >= indices.shape[0]) is not True:  # It is a SymBool when tracing.
        private.check_value(
            enough,
            lambda: f"{name} has {rows} rows and indices has {indices.shape[0]} entries; give {name} a row for each",
        )
    if count is not None:
        if count.dtype not in _INDEX_DTYPES:
            raise TypeError(f"count must be int32 or int64, got {count.dtype}; convert it with .long()")
        if count.numel() != 1:
            raise ValueError(f"count must have one element, got shape {list(count.shape)}; pass count[:1] or None")
    kernel_device(dst, indices, values, count)


def _check_sms(sms: int) -> None:
    if sms < -1:
        raise ValueError(f"sms must be positive, 0 for the whole GPU or -1 for the pipeline's default, got {sms}")


def masked_index_put_(dst: Tensor, indices: Tensor, values: Tensor, count: Tensor | None, sms: int) -> None:
    _check_masked(dst, indices, values, count, put=True)
    _check_sms(sms)


def masked_index_select_(dst: Tensor, indices: Tensor, values: Tensor, count: Tensor | None, sms: int) -> None:
    _check_masked(dst, indices, values, count, put=False)
    _check_sms(sms)


def masked_index_put(dst: Tensor, indices: Tensor, values: Tensor, count: Tensor | None) -> Tensor:
    _check_masked(dst, indices, values, count, put=True)
    return dst.new_empty(dst.shape)


def masked_index_select(dst: Tensor, indices: Tensor, values: Tensor, count: Tensor | None) -> Tensor:
    _check_masked(dst, indices, values, count, put=False)
    return dst.new_empty(dst.shape)


def sync_buffer_(dst: Tensor, src: Tensor, rows: Tensor | None, non_blocking: bool) -> None:
    if dst.shape != src.shape or dst.dtype != src.dtype:
        raise ValueError(
            f"one side is {dst.dtype} of shape {list(dst.shape)} and the other {src.dtype} of shape {list(src.shape)}; "
            "resize neither side of a pair, and cast both with pair.to(dtype)"
        )
    if rows is not None:
        _check_indices("rows", rows)
        if dst.dim() == 0:
            raise ValueError("rows was given for a buffer of shape [], which has none; pass rows=None")
    kernel_device(dst, src)
