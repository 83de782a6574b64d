"""Prepares the arguments of the public functions and of the kernels."""

import torch
from torch import Tensor

from opspack.jagged.kernels.offsets import ENDLESS


def packed(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def promoted(*tensors: Tensor) -> list[Tensor]:
    """The tensors in their common dtype, as for a pointwise op."""
    dtype = tensors[0].dtype
    for tensor in tensors[1:]:
        if tensor.dtype != dtype:
            dtype = torch.promote_types(dtype, tensor.dtype)
    return [tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in tensors]


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors as autocast would hand them to a matrix product."""
    kind = tensors[0].device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return tensors
    eligible = (torch.float32, torch.float16, torch.bfloat16)
    return tuple(t.to(torch.get_autocast_dtype(kind)) if t.dtype in eligible else t for t in tensors)


def length_limit(max_length: int | None) -> int:
    return ENDLESS if max_length is None else max_length


def last_offset(offsets: Tensor) -> int:
    """Waits for the device; under `torch.compile` it is an unbacked size. The offsets must not be negative."""
    size: int = offsets[-1].item()  # type: ignore[assignment]
    torch._check(size >= 0)
    return size
