"""To and from the jagged layout of `torch.nested`, without a copy."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opspack.jagged.arguments import as_size
from opspack.meta import jagged as meta
from opspack.runtime.tracing import fx_leaf


def _refuse_jit(name: str) -> None:
    if torch.jit.is_tracing():
        raise NotImplementedError(f"torch.jit.trace cannot record {name}; use torch.compile or torch.export")


@fx_leaf
def jagged_to_nested(values: Tensor, offsets: Tensor, max_length: int | None = None) -> Tensor:
    """A `[B, j, *trailing]` nested view of `values`, which pads to `max_length`, or else to its longest segment.

    Without `max_length`, the call waits for the device. A CUDA graph cannot, so there the bound is the total.
    """
    _refuse_jit("jagged_to_nested")
    meta.check_values("values", values)
    meta.check_offsets("offsets", offsets, values)
    captured = not torch.compiler.is_compiling() and offsets.is_cuda and torch.cuda.is_current_stream_capturing()
    if max_length is None and not offsets.is_meta and not captured:  # Left to itself, torch pads to the total.
        max_length = as_size(F.pad(offsets.diff(), (1, 0)).max())
    return torch.nested.nested_tensor_from_jagged(values, offsets, max_seqlen=as_size(max_length))


@fx_leaf
def nested_to_jagged(nested: Tensor) -> tuple[Tensor, Tensor]:
    """The values, as a view, and the offsets of a nested tensor."""
    _refuse_jit("nested_to_jagged")
    if not nested.is_nested or nested.layout != torch.jagged:
        raise TypeError(f"nested has the layout {nested.layout}; pass a nested tensor made with layout=torch.jagged")
    parts: Any = nested
    if parts.lengths() is not None:
        raise ValueError("nested has gaps between its segments; pass nested.contiguous()")
    if parts._ragged_idx != 1:
        raise ValueError(f"nested is ragged in dimension {parts._ragged_idx}; transpose that with dimension 1")
    return parts.values(), parts.offsets()
