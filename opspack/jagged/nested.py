"""To and from the jagged layout of `torch.nested`, without a copy."""

from typing import Any

import torch
from torch import Tensor

from opspack.meta import jagged as meta


def jagged_to_nested(values: Tensor, offsets: Tensor, max_length: int | None = None) -> Tensor:
    """A `[B, j, *trailing]` nested view of `values`. Passing `max_length` saves torch a sync where it needs that."""
    meta.check_values("values", values)
    meta.check_offsets("offsets", offsets, values)
    return torch.nested.nested_tensor_from_jagged(values, offsets, max_seqlen=max_length)


def nested_to_jagged(nested: Tensor) -> tuple[Tensor, Tensor]:
    """The values, as a view, and the offsets of a nested tensor."""
    if not nested.is_nested or nested.layout != torch.jagged:
        raise TypeError(f"nested has the layout {nested.layout}; pass a nested tensor made with layout=torch.jagged")
    parts: Any = nested
    if parts.lengths() is not None:
        raise ValueError("nested has gaps between its segments; pass nested.contiguous()")
    if parts._ragged_idx != 1:
        raise ValueError(f"nested is ragged in dimension {parts._ragged_idx}; transpose that with dimension 1")
    return parts.values(), parts.offsets()
