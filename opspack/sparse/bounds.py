"""Checks indices against their limits."""

import torch
from torch import Tensor

from opspack.jagged.arguments import packed
from opspack.jagged.cumsum import checked_offsets
from opspack.meta import sparse as meta
from opspack.runtime.integers import pin
from opspack.runtime.operators import operator
from opspack.runtime.plans.tape import refuse
from opspack.runtime.tracing import in_place
from opspack.sparse import faults
from opspack.sparse.kernels.batches import Batch, check_batch
from opspack.sparse.kernels.indices import Check, check_indices, report_others

_FATAL, _WARNING, _NONE = (0, 6), (1, 5), 3  # FBGEMM numbers each mode twice.


@operator("sparse_checked_indices", meta.checked_indices)
def _checked(indices: Tensor, limits: Tensor | None, lowest: int, limit: int, name: str, bound: str) -> Tensor:
    out = meta.checked_indices(indices, limits, lowest, limit, name, bound)
    check = Check(indices.contiguous(), packed(limits), lowest, limit, faults.index_code(name, bound))
    check_indices(out.device, out, check)
    return out


def checked(indices: Tensor, limit: int, name: str, bound: str) -> Tensor:
    """Reports each index that is not from 0 to below `limit`, and returns them as int64 with 0 in place of those.

    ATen ops can then index with them: on CUDA a bad one would have ended in a device assert.
    """
    return _checked(indices, None, 0, limit, name, bound)  # Only exported programs give a limit for each index.


@operator("sparse_bounds_check_", meta.bounds_check, mutates=("indices", "offsets", "warning"))
def _bounds_check(
    rows_per_table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    check_mode: int,
    warning: Tensor,
    batch_offsets: Tensor | None,
) -> None:
    check_mode = pin(check_mode)
    meta.bounds_check(rows_per_table, indices, offsets, check_mode, warning, batch_offsets)
    if check_mode == _NONE:
        return
    if batch_offsets is not None:
        batch_offsets = batch_offsets.contiguous()
        checked_offsets(batch_offsets, offsets.shape[0] - 1, "B_offsets", "len(offsets) - 1")
    batch = Batch(rows_per_table.contiguous(), indices.contiguous(), offsets.contiguous(), batch_offsets)
    repairs = check_batch(indices.device, batch, check_mode not in _FATAL)
    for given, own in (indices, batch.indices), (offsets, batch.offsets):
        if own is not given and check_mode not in _FATAL and _may_have_changed(repairs):
            given.copy_(own)
    if check_mode in _WARNING:
        warning.copy_(repairs)
        report_others(repairs, 0, faults.REPAIR, True)


def _may_have_changed(repairs: Tensor) -> bool:
    if not repairs.is_cpu:
        return True
    refuse("a strided batch on the CPU is written back only if it was repaired")
    return bool(repairs)


@in_place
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
    if weights is not None and not torch.jit.is_tracing() and weights.numel():  # There, sizes are tensors.
        meta.check_weights(weights, indices)
    _bounds_check(rows_per_table, indices, offsets, int(bounds_check_mode), warning, B_offsets)
