"""The codec with which TorchRec narrows embeddings and their gradients for an all-to-all."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opspack.compat.enums import SparseType
from opspack.compat.options import float_dtype


@dataclass
class QuantizationContext:
    row_dim: int = 32
    padded_dim_sum_per_rank: list[int] | None = None


class QuantizedCommCodec:
    """Sends fp32, fp16 or bf16. `row_dim`, `is_fwd` and `rounding_mode` serve only formats that are refused."""

    def __init__(
        self,
        comm_precision: SparseType,
        loss_scale: float | None = None,
        row_dim: int | None = None,
        is_fwd: bool = True,
        rounding_mode: Any = None,
        output_dtype: SparseType | None = None,
    ) -> None:
        self.quantized_dtype = float_dtype("comm_precision", comm_precision)
        self._decoded_dtype = float_dtype("output_dtype", output_dtype or SparseType.FP32)
        self._loss_scale = None if comm_precision == SparseType.FP32 else loss_scale

    def encode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        if self.quantized_dtype == torch.float32:
            return input_tensor.float()
        scaled = input_tensor if self._loss_scale is None else input_tensor * self._loss_scale
        largest = min(torch.finfo(dtype).max for dtype in (self.quantized_dtype, scaled.dtype))
        return scaled.clamp(-largest, largest).to(self.quantized_dtype)

    def decode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        decoded = input_tensor if self._loss_scale is None else input_tensor.float() / self._loss_scale
        return decoded.to(self._decoded_dtype)

    def calc_quantized_size(self, input_len: int, ctx: QuantizationContext | None = None) -> int:
        return input_len

    def create_context(self) -> QuantizationContext:
        return QuantizationContext()

    def padded_size(
        self, input_tensor: Tensor, dim_per_rank: list[int], my_rank: int, qcomm_ctx: Any
    ) -> tuple[int, int]:
        """The width to send, and how much of it is padding."""
        return input_tensor.shape[min(input_tensor.dim() - 1, 1)], 0
