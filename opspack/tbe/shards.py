"""Reads and writes a weight that FSDP2 has sharded. Shards cut across tables, so every rank takes part."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opspack.runtime.state_dicts import is_distributed


def gathered(weight: Any) -> Tensor:
    """A sharded weight as a copy that each rank has in full, still a DTensor. Any other is itself."""
    if not is_distributed(weight):
        return weight
    return weight.redistribute(placements=[torch.distributed.tensor.Replicate()] * weight.device_mesh.ndim)


def plain(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_distributed(tensor) else tensor


def read_only(table: Any) -> Tensor:
    """A slice of a sharded weight is a copy, so torch is made to refuse writes to it. Any other table is itself."""
    if not is_distributed(table) or table.device_mesh.size() == 1:
        return table
    with torch.inference_mode():
        return table.clone()


@contextlib.contextmanager
def writing(weight: Any) -> Iterator[Tensor]:
    """All of a detached weight as a plain tensor. Of what is written to it, each rank keeps its shard."""
    yield (whole := plain(weight))
    if is_distributed(weight):
        mesh, placements = weight.device_mesh, weight.placements
        weight.copy_(torch.distributed.tensor.distribute_tensor(whole, mesh, placements, src_data_rank=None))
