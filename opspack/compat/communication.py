"""The codec with which TorchRec narrows embeddings and their gradients for an all-to-all."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opspack import quantized
from opspack.compat.enums import RoundingMode, SparseType
from opspack.compat.errors import raises_either
from opspack.compat.helpers import saturate
from opspack.compat.options import float_dtype
from opspack.compat.unsupported import refuse

_SCALE_BIAS_BYTES = 8


@dataclass
class QuantizationContext:
    row_dim: int = 32
    row_dim_quant: int = -1
    mx_group_size: int = 32
    rounding_mode: RoundingMode | None = RoundingMode.even
    padded_dim_sum_per_rank: list[int] | None = None


def _row_dim(ctx: QuantizationContext | None) -> int:
    row_dim = (ctx or QuantizationContext()).row_dim
    if row_dim <= 0 or row_dim % 4:  # Other rows are padded on a GPU but not on the CPU.
        raise ValueError(f"ctx.row_dim is {row_dim}; INT8 needs a positive multiple of 4")
    return row_dim


def _count_rows(elements: int, width: int) -> int:
    if elements % width:
        raise ValueError(
            f"INT8 is sent in rows of {width}, but there are {elements} elements; "
            "choose a batch size that ctx.row_dim divides"
        )
    return elements // width


@raises_either
class QuantizedCommCodec:
    """Sends fp32, fp16, bf16, or int8 with a scale and a bias for every `row_dim` elements of the context.

    The constructor's `row_dim`, `is_fwd` and `rounding_mode` serve only formats that are refused.
    """

    def __init__(
        self,
        comm_precision: SparseType,
        loss_scale: float | None = None,
        row_dim: int | None = None,
        is_fwd: bool = True,
        rounding_mode: Any = None,
        output_dtype: SparseType | None = None,
    ) -> None:
        if comm_precision not in (SparseType.FP32, SparseType.FP16, SparseType.BF16, SparseType.INT8):
            refuse(f"comm_precision={comm_precision!r}", "use SparseType.FP32, FP16, BF16 or INT8")
        self.quantized_dtype, self._in_rows = comm_precision.as_dtype(), comm_precision == SparseType.INT8
        self._decoded_dtype = float_dtype("output_dtype", output_dtype or SparseType.FP32)
        self._loss_scale = loss_scale if comm_precision in (SparseType.FP16, SparseType.BF16) else None

    def encode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        if self._in_rows:
            rows = input_tensor.reshape(_count_rows(input_tensor.numel(), _row_dim(ctx)), _row_dim(ctx))
            return quantized.FloatToFused8BitRowwiseQuantized(rows.detach()).view(-1)
        if self.quantized_dtype == torch.float32:
            return input_tensor.float()
        scaled = input_tensor if self._loss_scale is None else input_tensor * self._loss_scale
        return saturate(scaled, self.quantized_dtype)

    def decode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        if self._in_rows:
            width = _row_dim(ctx) + _SCALE_BIAS_BYTES
            rows = input_tensor.reshape(_count_rows(input_tensor.numel(), width), width)
            input_tensor = quantized.Fused8BitRowwiseQuantizedToFloatOrHalf(rows).view(-1)
        decoded = input_tensor if self._loss_scale is None else input_tensor.float() / self._loss_scale
        return decoded.to(self._decoded_dtype)

    def calc_quantized_size(self, input_len: int, ctx: QuantizationContext | None = None) -> int:
        return input_len + _SCALE_BIAS_BYTES * _count_rows(input_len, _row_dim(ctx)) if self._in_rows else input_len

    def create_context(self) -> QuantizationContext:
        return QuantizationContext()

    def padded_size(
        self, input_tensor: Tensor, dim_per_rank: list[int], my_rank: int, qcomm_ctx: Any
    ) -> tuple[int, int]:
        """The width to send, and how much of it is padding."""
        return input_tensor.shape[min(input_tensor.dim() - 1, 1)], 0
