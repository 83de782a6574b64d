"""Row-wise quantization and its inverse: the ops, and the functions under FBGEMM's names."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opspack.meta import quantized as meta
from opspack.quantized.kernels import codec as kernels
from opspack.quantized.layout import BY_NUMBER, DTYPES, Format, as_bytes, name_output_dtype
from opspack.runtime import private
from opspack.runtime.integers import pin
from opspack.runtime.operators import operator
from opspack.runtime.tracing import fx_leaf

_CHUNK_ELEMENTS = 1 << 22


def _run(kernel: str, values: Tensor, packed: Tensor, bits: int, header: str, header_last: bool) -> None:
    values, packed = (own.contiguous().view(own.shape[:-1].numel(), own.shape[-1]) for own in (values, packed))
    kernels.run(values.device, kernels.Job(kernel, values, packed, pin(bits), DTYPES[header], header_last))


@operator("quantize_rows", meta.quantize)
def _quantize(input: Tensor, bits: int, header: str, header_last: bool) -> Tensor:
    """Rows of `bits`-bit codes, with a scale and a bias, "fp32" or "fp16" as `header` says, before or after them."""
    packed = meta.quantize(input, bits, header, header_last)
    _run("quantize_rows", input, packed, bits, header, header_last)
    return packed


@operator("dequantize_rows", meta.dequantize)
def _dequantize(input: Tensor, bits: int, header: str, header_last: bool, dim: int | None, output_dtype: str) -> Tensor:
    """The first `dim` values of each row, or, for `None`, as many as it has room for."""
    values = meta.dequantize(input, bits, header, header_last, dim, output_dtype)
    _run("dequantize_rows", values, input, bits, header, header_last)
    return values


def _detached(input: Tensor) -> Tensor:
    """Detaching costs a tenth of a small call. A transform's wrapper may hide that a tensor requires grad."""
    return input.detach() if input.requires_grad or private.in_transform() else input


def _dtype_name(dtype: torch.dtype | int) -> str:
    if isinstance(dtype, torch.dtype):
        return name_output_dtype(dtype)
    if dtype in BY_NUMBER and BY_NUMBER[dtype].name in DTYPES:
        return BY_NUMBER[dtype].name
    raise ValueError(f"output_dtype is {dtype!r}; pass a torch dtype, or 0 for fp32, 1 for fp16 or 5 for bf16")


def encode(values: Tensor, format: Format) -> Tensor:
    """Float rows as contiguous rows of a table: bytes for a format of integer codes, and else in its dtype."""
    values = values.detach().contiguous()
    values = values.float() if values.dtype == torch.float64 else values
    return _quantize(values, format.bits, "fp16", False) if format.dtype is None else values.to(format.dtype)


def pack(values: Tensor, format: Format) -> Tensor:
    """`encode`, as bytes."""
    return as_bytes(encode(values, format))


def unpack(rows: Tensor, format: Format, dim: int, dtype: torch.dtype) -> Tensor:
    """The rows of a table, which may be padded to a multiple of 4 bytes, as new float rows."""
    if format.dtype is None:
        return _dequantize(rows, format.bits, "fp16", False, dim, _dtype_name(dtype))
    return rows.view(format.dtype)[:, :dim].to(dtype, memory_format=torch.contiguous_format, copy=True)


def chunks(rows: int, dim: int) -> Iterator[slice]:
    """Cuts a table into runs of rows that take little memory."""
    step = max(_CHUNK_ELEMENTS // dim, 1)
    return (slice(start, start + step) for start in range(0, rows, step))


@fx_leaf
def FloatToFused8BitRowwiseQuantized(input: Tensor) -> Tensor:
    """Quantizes `[..., D]` floats to `[..., D + 8]` bytes: D codes, then an fp32 scale and an fp32 bias."""
    return _quantize(_detached(input), 8, "fp32", True)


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
    return _dequantize(input, 8, header, scale_bias_last, None, _dtype_name(output_dtype))


@fx_leaf
def FloatToFusedNBitRowwiseQuantizedSBHalf(input: Tensor, bit_rate: int, scale_bias_last: bool = True) -> Tensor:
    """Quantizes `[..., D]` floats to D codes of 2, 4 or 8 bits, lowest bits first, an fp16 scale and an fp16 bias.

    With `scale_bias_last=False` these are the rows of a `QuantizedTableBatchedEmbedding`.
    """
    return _quantize(_detached(input), bit_rate, "fp16", scale_bias_last)


@fx_leaf
def FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(
    input: Tensor, bit_rate: int, output_dtype: torch.dtype | int = 0, scale_bias_last: bool = True
) -> Tensor:
    """`code * scale + bias` for rows from `FloatToFusedNBitRowwiseQuantizedSBHalf`, a column for each code."""
    return _dequantize(input, bit_rate, "fp16", scale_bias_last, None, _dtype_name(output_dtype))
