"""The small functions of `fbgemm_gpu.quantize_utils` and `fbgemm_gpu.tbe.utils`."""

from typing import Any

import torch
from torch import Tensor


def saturate(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    largest = min(torch.finfo(own).max for own in (dtype, tensor.dtype))
    return tensor.clamp(-largest, largest).to(dtype)


def fp32_to_fp16_with_clamp(tensor: Tensor) -> Tensor:
    return saturate(tensor, torch.float16)


def fp32_to_bf16_with_clamp(tensor: Tensor) -> Tensor:
    return saturate(tensor, torch.bfloat16)


def get_device() -> torch.device | int:
    return torch.cuda.current_device() if torch.cuda.is_available() else torch.device("cpu")


def to_device(t: Any, use_cpu: bool) -> Any:
    return t.to("cpu" if use_cpu else "cuda")


def get_table_batched_offsets_from_dense(
    merged_indices: Tensor, L: int | None = None, total_B: int | None = None, use_cpu: bool = False
) -> tuple[Tensor, Tensor]:
    """The ids and offsets of `[features, batch, L]` ids, or of `total_B` bags of `L` ids in any shape."""
    if (L is None) != (total_B is None) or (L is None and merged_indices.dim() != 3):
        raise ValueError(
            f"merged_indices has shape {list(merged_indices.shape)}, with L={L} and total_B={total_B}; "
            "give both of these, or ids of shape [features, batch, L]"
        )
    length = merged_indices.shape[2] if L is None else L
    bags = merged_indices.shape[:2].numel() if total_B is None else total_B
    return to_device(merged_indices.reshape(-1), use_cpu), to_device(torch.arange(bags + 1) * length, use_cpu)
