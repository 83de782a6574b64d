"""Collectives for what differs in size from rank to rank, or lies where the backend cannot reach it."""

import json
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opspack.runtime.integers import ceil_div

Shape = tuple[str, Sequence[int]]
"""A tensor's dtype, by name, and its sizes."""

_NOTE_BYTES = 1024  # Longer notes take a second collective.
_ALIGNMENT = 64
_CHUNK = 2**24  # Elements that a broadcast holds in device memory at a time.


def shape_of(tensor: Tensor) -> Shape:
    return str(tensor.dtype).removeprefix("torch."), list(tensor.shape)


class Ranks:
    """A process group, or the default one. All its ranks must make the same calls in the same order."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self.group = group
        self.members, self.own = dist.get_process_group_ranks(group), dist.get_rank(group)
        self._reaches_cpu = "cpu:" in dist.get_backend_config(group)

    def __len__(self) -> int:
        return len(self.members)

    def _reachable(self, device: torch.device) -> torch.device:
        """NCCL takes only a GPU's tensors, and a model may not have been moved there yet."""
        if device.type == "cpu" and not self._reaches_cpu:
            return torch.device("cuda", torch.cuda.current_device())
        return device

    def _gather(self, own: Tensor) -> Tensor:
        gathered = own.new_empty(len(self), len(own))
        dist.all_gather(list(gathered), own, self.group)
        return gathered

    def tell(self, note: Any, device: torch.device, room: int = _NOTE_BYTES) -> list[Any]:
        """Each rank's `note`, as JSON carries it. It waits for `device` only if the group has no backend for the CPU.

        `all_gather_object` would take two collectives, and wait for the GPU twice for each rank.
        """
        text = json.dumps(note, separators=(",", ":")).encode()
        own = torch.frombuffer(bytearray(len(text).to_bytes(8, "little") + text[:room].ljust(room)), dtype=torch.uint8)
        gathered = self._gather(own if self._reaches_cpu else own.to(self._reachable(device)))
        rows = [row.tobytes() for row in gathered.cpu().numpy()]
        longest = max(int.from_bytes(row[:8], "little") for row in rows)
        return self.tell(note, device, longest) if longest > room else [json.loads(row[8:]) for row in rows]

    def gather(self, tensors: list[Tensor], shapes: list[list[Shape]], device: torch.device) -> list[list[Tensor]]:
        """Each rank's `tensors`, given each rank's `shapes`. They travel in one buffer, padded to the largest."""
        size = max(sum(map(_room, own)) for own in shapes)
        packed = torch.zeros(size, dtype=torch.uint8, device=self._reachable(device))
        for view, tensor in zip(_unpack(packed, shapes[self.own]), tensors, strict=True):
            view.copy_(tensor)
        return [_unpack(row, own) for row, own in zip(self._gather(packed).to(device), shapes, strict=True)]

    def reduce_(self, tensor: Tensor, op: Any) -> None:
        staged = tensor.to(self._reachable(tensor.device)).contiguous()
        dist.all_reduce(staged, op, self.group)
        tensor.copy_(staged)

    def broadcast_(self, flat: Tensor, device: torch.device) -> None:
        """From the first rank. `flat` is used on `device`, but may lie in host memory and be larger than the GPU."""
        for chunk in flat.split(_CHUNK):
            staged = chunk.to(self._reachable(device))
            dist.broadcast(staged, self.members[0], self.group)
            chunk.copy_(staged)


def _bytes(shape: Shape) -> int:
    return math.prod(shape[1]) * int(getattr(torch, shape[0]).itemsize)


def _room(shape: Shape) -> int:
    return ceil_div(_bytes(shape), _ALIGNMENT) * _ALIGNMENT


def _unpack(packed: Tensor, shapes: list[Shape]) -> list[Tensor]:
    views, start = [], 0
    for shape in shapes:
        views.append(packed[start : start + _bytes(shape)].view(getattr(torch, shape[0])).view(shape[1]))
        start += _room(shape)
    return views
