"""Fake kernels and checks of the zero-collision hash of `opspack.compat`."""

from typing import Any

import torch
from torch import Tensor

from opspack.meta.tbe import _INT32, _INTEGERS, _expect


def check_options(max_probe: int, policy: int, opt_in_prob: int, reserved: int) -> None:
    if max_probe < 1:
        raise ValueError(f"max_probe must be 1 or more, got {max_probe}")
    if policy not in (0, 1):
        raise ValueError(f"eviction_policy must be 0 (the first usable slot) or 1 (the stalest), got {policy}")
    if not -1 <= opt_in_prob <= 100 or (opt_in_prob != -1 and reserved < 1):
        raise ValueError(
            f"opt_in_prob is {opt_in_prob} and num_reserved_slots is {reserved}; "
            "give -1, or a percentage and at least one slot"
        )


def check_tensors(
    input: Tensor, identities: Tensor, each: dict[str, Tensor | None], metadata: Tensor | None, counts: Tensor | None
) -> None:
    """`each` has the arguments with an element for each id."""
    device = identities.device
    _expect("identities", identities, _INTEGERS, (None, 1), device)
    _expect("input", input, _INTEGERS, (None,), device)
    for name, tensor in each.items():
        if tensor is not None:
            _expect(name, tensor, _INTEGERS, (input.shape[0],), device)
    for name, tensor, dtypes in ("metadata", metadata, _INT32), ("runtime_meta", counts, (torch.int64,)):
        if tensor is not None:
            _expect(name, tensor, dtypes, (identities.shape[0], 1), device)


def search(ids: Tensor, *_: Any) -> Tensor:
    return ids.new_empty(ids.shape, dtype=torch.int64)


def probe(ids: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return search(ids), search(ids)
