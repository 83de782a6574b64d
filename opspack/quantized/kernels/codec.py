"""Row-wise min-max quantization and its inverse: the CUDA, CPU and reference backends."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opspack.runtime import cpu, cuda
from opspack.runtime.dispatch import Backends
from opspack.runtime.fields import Fields
from opspack.runtime.integers import ceil_div, maximum, minimum
from opspack.runtime.sources import Define, constants

_C = constants("quantized/codec.cu")


class Job(NamedTuple):
    kernel: str  # "quantize_rows" or "dequantize_rows".
    values: Tensor  # [rows, dim], contiguous.
    packed: Tensor  # [rows, bytes], contiguous.
    bits: int
    header_dtype: torch.dtype
    header_last: bool

    @property
    def offsets(self) -> tuple[int, int]:
        """Where a row's codes start, and where its scale and bias do."""
        size = 2 * self.header_dtype.itemsize
        return (0, self.packed.shape[1] - size) if self.header_last else (size, 0)

    @property
    def macros(self) -> dict[str, Define]:
        return {"VALUE": self.values.dtype, "BITS": self.bits, "HEADER": self.header_dtype}

    def fields(self, group_bits: int) -> Fields:
        """`CodecArgs` of `codec.h`."""
        (rows, dim), (codes_at, header_at) = self.values.shape, self.offsets
        return {
            "values": self.values,
            "packed": self.packed,
            "rows": rows,
            "dim": dim,
            "stride": self.packed.shape[1],
            "codes_at": codes_at,
            "header_at": header_at,
            "group_bits": group_bits,
        }


def group_bits(size: int) -> int:
    """On CUDA a row of `size` elements takes 2^group_bits lanes: one for every 16, up to a warp."""
    return minimum(maximum(size - 1, 0) // 16, _C.kWarp - 1).bit_length()


def _on_cpu(job: Job) -> None:
    cpu.kernel("quantized/codec.cpp", job.kernel, job.fields(0), **job.macros)()


def _on_cuda(job: Job) -> None:
    (rows, dim), values, packed = job.values.shape, job.values, job.packed
    excess = dim % _C.kQuad | values.data_ptr() % 16 | (packed.data_ptr() | packed.shape[1]) % (job.bits // 2)
    bits, macros = group_bits(dim), {"ALIGNED": excess == 0, **job.macros}
    kernel = cuda.kernel(values.device, "quantized/codec.cu", job.kernel, job.fields(bits), **macros)
    kernel(ceil_div(rows << bits, _C.kThreads), _C.kThreads)


def _extremes(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's least and greatest, with -0 below 0."""
    bits = (values if values.shape[1] else values.new_zeros(len(values), 1)).view(torch.int32)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).aminmax(dim=1, keepdim=True)
    low, high = ((key ^ (key >> 31 & 0x7FFFFFFF)).view(torch.float32) for key in keys)
    return low, high


def _multiply_add(codes: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """`codes * scale + bias`, rounded to fp32 once, as the kernels do it."""
    if codes.device.type == "mps":  # It has no fp64.
        return codes * scale + bias
    product = codes * scale.double()
    total = product + bias
    # Where fp64 lost part of the sum, an odd last bit keeps the second rounding from seeing a tie.
    added = total - product
    lost = (product - (total - added)) + (bias - added)
    even_and_inexact = (total.view(torch.int64) & 1 == 0) & (lost.abs() > 0)
    return torch.where(even_and_inexact, total.nextafter(lost * torch.inf), total).float()


def _reference(job: Job) -> None:
    (rows, dim), packed, (codes_at, header_at) = job.values.shape, job.packed, job.offsets
    header = packed[:, header_at : header_at + 2 * job.header_dtype.itemsize]
    codes = packed[:, codes_at : codes_at + -(-dim * job.bits // 8)]
    shifts = torch.arange(0, 8, job.bits, dtype=torch.uint8, device=packed.device)
    if job.kernel == "dequantize_rows":
        scale, bias = header.clone(memory_format=torch.contiguous_format).view(job.header_dtype).float().split(1, 1)
        numbers = (codes[:, :, None] >> shifts & (1 << job.bits) - 1).flatten(1)[:, :dim]
        job.values.copy_(_multiply_add(numbers, scale, bias))
        return
    values = job.values.float()
    low, high = _extremes(values)
    top = torch.full_like(low, (1 << job.bits) - 1)  # A tensor, or torch would multiply by its reciprocal.
    if job.header_dtype == torch.float32:
        bias, scale, inverse = low, (high - low) / top, top / (high - low + 1e-8)
    else:
        bias = low.half().float()
        scale = ((high - bias) / top).half().float()
        scale = torch.where(scale == 0, 1, scale)
        inverse = scale.reciprocal()
    header.copy_(
        torch.where(scale.isnan(), torch.nan, torch.cat([scale, bias], 1)).to(job.header_dtype).view(torch.uint8)
    )
    numbers = ((values - bias) * inverse).nan_to_num(0).clamp(0, (1 << job.bits) - 1).round().to(torch.uint8)
    numbers = F.pad(numbers, (0, -dim % len(shifts))).view(rows, codes.shape[1], len(shifts))
    codes.copy_((numbers << shifts).sum(2, dtype=torch.uint8))


run = Backends(_on_cuda, _on_cpu, _reference)
