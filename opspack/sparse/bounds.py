"""Checks indices against their limits."""

import torch
from torch import Tensor

from opspack.jagged.arguments import packed
from opspack.jagged.cumsum import checked_offsets
from opspack.jagged.operators import operator
from opspack.meta import sparse as meta
from opspack.sparse import problems
from opspack.sparse.kernels.batches import is_sound
from opspack.sparse.kernels.indices import Check, check_indices

_FATAL, _WARNING, _NONE = (0, 6), (1, 5), 3  # FBGEMM numbers each mode twice.


@operator("sparse_checked_indices", meta.checked_indices)
def _checked(indices: Tensor, limits: Tensor | None, lowest: int, limit: int, name: str, bound: str) -> Tensor:
    out = meta.checked_indices(indices, limits, lowest, limit, name, bound)
    check = Check(indices.contiguous(), packed(limits), lowest, limit, problems.index_code(name, bound))
    check_indices(out.device, out, check)
    return out


def checked(indices: Tensor, limit: int | Tensor, name: str, bound: str) -> Tensor:
    """Reports each index that is not from 0 to below `limit`, and returns them as int64 with 0 in place of those.

    ATen ops can then index with them: on CUDA a bad one would have ended in a device assert.
    """
    limits, limit = (limit, 0) if isinstance(limit, Tensor) else (None, limit)
    return _checked(indices, limits, 0, limit, name, bound)


def feature_of_ids(offsets: Tensor, first_bags: Tensor, count: int) -> Tensor:
    """The feature that holds each of `count` ids: -1 before the first, and `len(first_bags) - 1` after the last."""
    places = torch.arange(count, device=offsets.device)
    return torch.searchsorted(offsets.index_select(0, first_bags), places, right=True) - 1


@torch.library.custom_op("opspack::sparse_bounds_check_", mutates_args=("indices", "offsets", "warning"))
def _bounds_check(
    rows_per_table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    check_mode: int,
    warning: Tensor,
    batch_offsets: Tensor | None,
) -> None:
    meta.bounds_check(rows_per_table, indices, offsets, check_mode, warning, batch_offsets)
    if check_mode == _NONE:
        return
    count, bags, features = indices.shape[0], offsets.shape[0] - 1, rows_per_table.shape[0]
    if batch_offsets is None:
        first_bags = torch.arange(features + 1, device=indices.device) * (bags // features)
    else:
        first_bags = checked_offsets(batch_offsets, bags, "B_offsets", "len(offsets) - 1")
    if is_sound(indices.device, rows_per_table, indices, offsets, first_bags):
        if check_mode in _WARNING:
            warning.zero_()
        return
    repaired = offsets.long().clamp(0, count).cummax(0).values
    repaired[-1:].fill_(count)
    # Ids before the first offset belong to no bag, so nothing reads them.
    limits = torch.nn.functional.pad(rows_per_table.long(), (1, 1), value=2**62)
    limits = limits[feature_of_ids(repaired, first_bags, count) + 1]
    if check_mode in _FATAL:
        checked_offsets(offsets, count, "offsets", "len(indices)")
        _report(offsets[-1:], count, count + 1, problems.SHORT_OFFSETS)
        _checked(indices, limits, -1, 0, "indices", "its feature's entry of rows_per_table")
        return
    bad = (indices < -1) | (indices >= limits)
    repairs = (bad.sum() + (repaired != offsets).sum()).view(1)
    indices.masked_fill_(bad, 0)
    offsets.copy_(repaired)
    if check_mode in _WARNING:
        warning.copy_(repairs)
        _report(repairs, 0, 1, problems.REPAIR, warning=True)


def _report(number: Tensor, lowest: int, limit: int, code: int, warning: bool = False) -> None:
    """Reports one number if it is out of range, without waiting for the device."""
    check = Check(number, None, lowest, limit, code, warning)
    check_indices(number.device, number.new_empty(1, dtype=torch.int64), check)


_bounds_check.register_fake(meta.bounds_check)


def bounds_check_indices(
    rows_per_table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bounds_check_mode: int,
    warning: Tensor,
    weights: Tensor | None = None,
    B_offsets: Tensor | None = None,
) -> None:
    """Checks a batch against each feature's number of rows. An id of -1 is always accepted.

    Mode 0 raises and changes nothing. Modes 1 and 2 repair the batch in place: a bad id becomes 0, and the offsets are
    made to rise from 0 or more to `len(indices)`. Mode 1 also warns, and sets `warning[0]` to the number of repairs.
    Mode 3 does nothing. `B_offsets` gives each feature's first bag, and their end, if their batch sizes differ.
    """
    if weights is not None and weights.numel():
        meta.check_weights(weights, indices)
    _bounds_check(rows_per_table, indices, offsets, int(bounds_check_mode), warning, B_offsets)
