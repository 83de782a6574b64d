"""Prepares the arguments of the public functions and of the kernels."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from opspack.jagged.kernels.offsets import ENDLESS
from opspack.runtime import private


def packed(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def promoted(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors in their common dtype, as for a pointwise op."""
    dtype, mixed = tensors[0].dtype, False
    for tensor in tensors:
        if tensor.dtype != dtype:
            dtype, mixed = torch.promote_types(dtype, tensor.dtype), True
    return tuple(tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in tensors) if mixed else tensors


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors as autocast would hand them to a matrix product."""
    first = tensors[0]
    kind = "cpu" if first.is_cpu else "cuda" if first.is_cuda else first.device.type  # The last is slow.
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return tensors
    eligible = (torch.float32, torch.float16, torch.bfloat16)
    return tuple(t.to(torch.get_autocast_dtype(kind)) if t.dtype in eligible else t for t in tensors)


def length_limit(max_length: int | None) -> int:
    return ENDLESS if max_length is None else max_length


def last_offset(offsets: Tensor) -> int:
    """Waits for the device; under `torch.compile` it is an unbacked size. The offsets must not be negative."""
    size: int = offsets[-1].item()  # type: ignore[assignment]
    if (natural := size >= 0) is not True:
        private.check(natural)
    return size


def as_size(size: Any) -> Any:
    """A size may be a tensor of one element, such as `lengths.max()`. Reading that waits for the device."""
    is_tensor = type(size) is not int and isinstance(size, Tensor)  # The first test is the quicker.
    return last_offset(size.reshape(1)) if is_tensor and size.numel() == 1 else size


def as_padding(value: Number, dtype: torch.dtype) -> Number:
    """A float beyond the range of `dtype` becomes an infinity, as it does in a cast."""
    if dtype.is_floating_point and isinstance(value, (int, float)) and value and abs(value) > torch.finfo(dtype).max:
        return math.inf if value > 0 else -math.inf
    return value
