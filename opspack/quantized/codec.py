"""Row-wise quantization and its inverse: the ops, their backends, and the functions under FBGEMM's names."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opspack.meta import quantized as meta
from opspack.quantized.layout import BY_NUMBER, DTYPES, Format, name_output_dtype
from opspack.runtime import cpu, cuda
from opspack.runtime.dispatch import Backends
from opspack.runtime.eager import unobserved
from opspack.runtime.sources import Define
from opspack.runtime.tracing import fx_leaf

_THREADS = 256
_PIECE_ELEMENTS = 1 << 22


class _Job(NamedTuple):
    kernel: str  # "quantize_rows" or "dequantize_rows".
    values: Tensor  # [rows, dim], contiguous.
    packed: Tensor  # [rows, bytes], contiguous.
    bits: int
    header_dtype: torch.dtype
    header_last: bool

    @property
    def places(self) -> tuple[int, int]:
        """Where a row's codes start, and where its scale and bias do."""
        size = 2 * self.header_dtype.itemsize
        return (0, self.packed.shape[1] - size) if self.header_last else (size, 0)

    @property
    def macros(self) -> dict[str, Define]:
        return {"VALUE": self.values.dtype, "BITS": self.bits, "HEADER": self.header_dtype}

    @property
    def fields(self) -> tuple[int, ...]:
        """`CodecArgs` of `codec.h`, but for the last."""
        return self.values.data_ptr(), self.packed.data_ptr(), *self.values.shape, self.packed.shape[1], *self.places


def _on_cpu(job: _Job) -> None:
    cpu.kernel("quantized/codec.cpp", job.kernel, **job.macros)(*job.fields, 0)


def _on_cuda(job: _Job) -> None:
    (rows, dim), values, packed = job.values.shape, job.values, job.packed
    aligned = not (dim % 4 or values.data_ptr() % 16 or (packed.data_ptr() | packed.shape[1]) % (job.bits // 2))
    kernel = cuda.kernel(values.device, "quantized/codec.cu", job.kernel, ALIGNED=aligned, **job.macros)
    group_bits = min((max(dim - 1, 0) // 16).bit_length(), 5)
    kernel(-(-(rows << group_bits) // _THREADS), _THREADS, *job.fields, group_bits)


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


def _reference(job: _Job) -> None:
    (rows, dim), packed, (codes_at, header_at) = job.values.shape, job.packed, job.places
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


_backends = Backends(_on_cuda, _on_cpu, _reference)


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(tensor.shape[:-1].numel(), tensor.shape[-1])


def _run_quantize(input: Tensor, bits: int, header: str, header_last: bool) -> Tensor:
    """Rows of `bits`-bit codes, with a scale and a bias, "fp32" or "fp16" as `header` says, before or after them."""
    packed = meta.quantize(input, bits, header, header_last)
    _backends(input.device, _Job("quantize_rows", _as_rows(input), _as_rows(packed), bits, DTYPES[header], header_last))
    return packed


def _run_dequantize(
    input: Tensor, bits: int, header: str, header_last: bool, dim: int | None, output_dtype: str
) -> Tensor:
    """The first `dim` values of each row, or, for `None`, as many as it has room for."""
    values = meta.dequantize(input, bits, header, header_last, dim, output_dtype)
    job = _Job("dequantize_rows", _as_rows(values), _as_rows(input), bits, DTYPES[header], header_last)
    _backends(input.device, job)
    return values


_quantize_op = torch.library.custom_op("opspack::quantize_rows", _run_quantize, mutates_args=())
_dequantize_op = torch.library.custom_op("opspack::dequantize_rows", _run_dequantize, mutates_args=())
_quantize_op.register_fake(meta.quantize)
_dequantize_op.register_fake(meta.dequantize)


def _quantize(input: Tensor, bits: int, header: str, header_last: bool) -> Tensor:
    return (_run_quantize if unobserved(input) else _quantize_op)(input.detach(), bits, header, header_last)


def _dequantize(
    input: Tensor, bits: int, header: str, header_last: bool, dim: int | None, dtype: torch.dtype | int
) -> Tensor:
    if isinstance(dtype, torch.dtype):
        name = name_output_dtype(dtype)
    elif dtype in BY_NUMBER and BY_NUMBER[dtype].name in DTYPES:
        name = BY_NUMBER[dtype].name
    else:
        raise ValueError(f"output_dtype is {dtype!r}; pass a torch dtype, or 0 for fp32, 1 for fp16 or 5 for bf16")
    return (_run_dequantize if unobserved(input) else _dequantize_op)(input, bits, header, header_last, dim, name)


def pack(values: Tensor, format: Format) -> Tensor:
    """Float rows as the rows of a table."""
    values = values.detach().float() if values.dtype == torch.float64 else values.detach()
    if format.dtype is None:
        return _quantize(values, format.bits, "fp16", False)
    return (
        values.to(format.dtype)
        .reshape(-1)
        .contiguous()
        .view(torch.uint8)
        .view(len(values), format.row_bytes(values.shape[1]))
    )


def unpack(rows: Tensor, format: Format, dim: int, dtype: torch.dtype) -> Tensor:
    """The rows of a table, which may be padded to a multiple of 4 bytes, as new float rows."""
    if format.dtype is None:
        return _dequantize(rows, format.bits, "fp16", False, dim, dtype)
    return rows.view(format.dtype)[:, :dim].to(dtype, memory_format=torch.contiguous_format, copy=True)


def pieces(rows: int, dim: int) -> Iterator[slice]:
    """Cuts a table into runs of rows that take little memory."""
    step = max(_PIECE_ELEMENTS // dim, 1)
    return (slice(start, start + step) for start in range(0, rows, step))


@fx_leaf
def FloatToFused8BitRowwiseQuantized(input: Tensor) -> Tensor:
    """Quantizes `[..., D]` floats to `[..., D + 8]` bytes: D codes, then an fp32 scale and an fp32 bias."""
    return _quantize(input, 8, "fp32", True)


@fx_leaf
def Fused8BitRowwiseQuantizedToFloatOrHalf(
    input: Tensor,
    output_dtype: torch.dtype | int = 0,
    scale_bias_last: bool = True,
    quant_padding_float_type: bool = True,
) -> Tensor:
    """`code * scale + bias` for rows from `FloatToFused8BitRowwiseQuantized`.

    Args:
        input: `[..., bytes]`, uint8.
        output_dtype: fp32, fp16 or bf16, as a dtype or as FBGEMM's 0, 1 or 5.
        scale_bias_last: whether scale and bias follow the codes, or come first.
        quant_padding_float_type: whether they are fp32, or fp16.
    """
    header = "fp32" if quant_padding_float_type else "fp16"
    return _dequantize(input, 8, header, scale_bias_last, None, output_dtype)


@fx_leaf
def FloatToFusedNBitRowwiseQuantizedSBHalf(input: Tensor, bit_rate: int, scale_bias_last: bool = True) -> Tensor:
    """Quantizes `[..., D]` floats to D codes of 2, 4 or 8 bits, lowest bits first, an fp16 scale and an fp16 bias.

    With `scale_bias_last=False` these are the rows of a `QuantizedTableBatchedEmbedding`.
    """
    return _quantize(input, bit_rate, "fp16", scale_bias_last)


@fx_leaf
def FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(
    input: Tensor, bit_rate: int, output_dtype: torch.dtype | int = 0, scale_bias_last: bool = True
) -> Tensor:
    """`code * scale + bias` for rows from `FloatToFusedNBitRowwiseQuantizedSBHalf`, a column for each code."""
    return _dequantize(input, bit_rate, "fp16", scale_bias_last, None, output_dtype)
