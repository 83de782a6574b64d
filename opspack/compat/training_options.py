"""The constructor arguments that only FBGEMM's training module has."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from opspack.compat.enums import ComputeDevice, EmbeddingLocation, SparseType
from opspack.compat.unsupported import refuse, refuse_options

CACHE_WAYS = 32
"""FBGEMM counts its cache in sets of this many rows."""

# These describe the tables to logs and streams, or tune optimizers that are refused anyway.
_WITHOUT_EFFECT = ("embedding_shard_info", "res_params", "ar_alpha", "ema_beta", "min_shrinkage")
_UNSUPPORTED = (
    *("ensemble_mode", "emainplace_mode", "counter_based_regularization", "cowclip_regularization"),
    *("uvm_non_rowwise_momentum", "stats_reporter_config", "multipass_prefetch_config", "global_weight_decay"),
    *("extra_optimizer_config", "tbe_input_multiplexer_config", "enable_raw_embedding_streaming", "is_qr_tbe"),
    "preallocated_host_buffers",
)


def check_others(others: dict[str, Any], state_dtypes: dict[str, SparseType] | None) -> None:
    for name in others.keys() - {*_WITHOUT_EFFECT, *_UNSUPPORTED}:
        raise TypeError(f"SplitTableBatchedEmbeddingBagsCodegen takes no argument {name!r}; remove it")
    refuse_options(**{name: others.get(name) for name in _UNSUPPORTED})
    if any(precision != SparseType.FP32 for precision in (state_dtypes or {}).values()):
        refuse(f"optimizer_state_dtypes={state_dtypes!r}", "keep the state in FP32")


def count_cache_rows(
    specs: Sequence[tuple[int, int, EmbeddingLocation, ComputeDevice]],
    precision: SparseType,
    device: torch.device,
    load_factor: float,
    sets: int,
    reserved_bytes: float,
) -> int:
    """As many as fit in the memory that FBGEMM's cache takes, which is what TorchRec's planner sets aside."""
    shapes = {location: [spec[:2] for spec in specs if spec[2] == location] for location in EmbeddingLocation}
    counts, dims = zip(*shapes[EmbeddingLocation.MANAGED_CACHING], strict=True)
    elements = CACHE_WAYS * (sets or math.ceil(sum(counts) * load_factor / CACHE_WAYS)) * max(dims)
    if device.type == "cuda" and not sets:
        free = torch.cuda.get_device_properties(device).total_memory - torch.cuda.memory_reserved(device)
        on_device = sum(rows * dim for rows, dim in shapes[EmbeddingLocation.DEVICE])
        elements = min(elements, max((free - int(reserved_bytes)) * 8 // precision.bit_rate() - on_device, 0))
    widest = max(*dims, *(dim for _, dim in shapes[EmbeddingLocation.MANAGED]), 1)  # Every slot is this wide.
    return min(elements // widest, 2**31 - 2)
