"""Recognises a batch that needs no repair. See `csrc/sparse/bounds.cpp`."""

import torch
from torch import Tensor

from opspack.runtime import cpu
from opspack.runtime.dispatch import Backends


def _is_sound_cpu(rows: Tensor, indices: Tensor, offsets: Tensor, first_bags: Tensor) -> bool:
    edges, count = first_bags.tolist(), indices.shape[0]
    if edges[0] != 0 or edges[-1] != offsets.shape[0] - 1 or int(offsets[-1]) != count or int(offsets[0]) != 0:
        return False
    sound = rows.new_empty(rows.shape[0], dtype=torch.bool)
    tensors = sound, indices.contiguous(), offsets.contiguous(), *(t.long().contiguous() for t in (rows, first_bags))
    kernel = cpu.kernel("sparse/bounds.cpp", "find_sound", INDEX=indices.dtype, OFFSET=offsets.dtype)
    kernel(*(tensor.data_ptr() for tensor in tensors), rows.shape[0], count)
    return all(sound.tolist())


def _unknown(rows: Tensor, indices: Tensor, offsets: Tensor, first_bags: Tensor) -> bool:
    return False


is_sound = Backends(_unknown, _is_sound_cpu, _unknown)
"""`is_sound(device, rows, indices, offsets, first_bags)`. It is false wherever finding out would wait for a device."""
