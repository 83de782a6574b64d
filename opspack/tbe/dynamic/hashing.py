"""The integer arithmetic of `csrc/tbe/dynamic` in PyTorch, where products wrap around in int64."""

import torch
from torch import Tensor

from opspack.tbe.dynamic.layout import key_of, unit_of
from opspack.tbe.layout import DynamicTable

LOW = 0xFFFFFFFF


def shifted(words: Tensor, bits: int) -> Tensor:
    """To the right, as unsigned numbers."""
    return words >> bits & (1 << 64 - bits) - 1


def mix(x: Tensor) -> Tensor:
    x = (x ^ shifted(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ shifted(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ shifted(x, 31)


def spread(hashes: Tensor, size: int) -> Tensor:
    return shifted(hashes, 32) * size >> 32


def joined(low: Tensor, high: Tensor) -> Tensor:
    return high.long() << 32 | low.long() & LOW


def initial_rows(table: DynamicTable, ids: Tensor) -> Tensor:
    """The fp32 `[len(ids), dim]` values that the ids start from."""
    hashes, columns = mix(ids ^ key_of(table))[:, None], torch.arange(table.dim, device=ids.device)
    x = (hashes + (columns >> 1) * (shifted(hashes, 32) | 1)) & LOW
    x = (x ^ x >> 16) * 0x85EBCA6B & LOW
    x = (x ^ x >> 13) * 0xC2B2AE35 & LOW
    halves = (x ^ x >> 16) >> 16 * (columns & 1) & 0xFFFF
    return (2 * halves - 65535).float() * unit_of(table)
