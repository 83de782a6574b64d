"""Checks or repairs a batch of ids. See `csrc/sparse/bounds.h`."""

from typing import NamedTuple

import torch
from torch import Tensor

from opspack.jagged.faults import offsets_code, report_first
from opspack.jagged.kernels.offsets import ENDLESS, Offsets, ints_fields
from opspack.runtime import cpu, cuda
from opspack.runtime.dispatch import Backends
from opspack.runtime.faults import slot
from opspack.runtime.fields import Fields
from opspack.runtime.integers import ceil_div
from opspack.runtime.sources import constants
from opspack.sparse import faults

_C = constants("sparse/bounds.cu")
_OFFSETS_CODE = offsets_code("offsets", "len(indices)")
_ID_CODE = faults.index_code("indices", "its feature's entry of rows_per_table")


class Batch(NamedTuple):
    """All of its tensors are contiguous."""

    rows: Tensor
    indices: Tensor
    offsets: Tensor
    first_bags: Tensor | None
    """Of each feature, and their end, if the features differ in batch size."""

    def edges(self) -> Tensor:
        if self.first_bags is not None:
            return self.first_bags
        features = len(self.rows)
        return torch.arange(features + 1, device=self.rows.device) * ((len(self.offsets) - 1) // features)


def feature_of_ids(offsets: Tensor, first_bags: Tensor, count: int) -> Tensor:
    """The feature that holds each of `count` ids: -1 before the first, and `len(first_bags) - 1` after the last."""
    places = torch.arange(count, device=offsets.device)
    return torch.searchsorted(offsets.index_select(0, first_bags), places, right=True) - 1


def _fields(batch: Batch, repair: bool, repairs: Tensor) -> Fields:
    rows, indices, offsets, first_bags = batch
    features, bags = rows.shape[0], offsets.shape[0] - 1
    return {
        "indices": indices,
        "offsets": offsets,
        "rows": ints_fields(rows),
        "first_bags": ints_fields(first_bags),
        "batch": bags // features if first_bags is None else 1,
        "features": features,
        "bags": bags,
        "count": indices.shape[0],
        "repairs": repairs,
        "fault": None if repair else slot(indices.device),
        "offsets_code": _OFFSETS_CODE,
        "end_code": faults.SHORT_OFFSETS,
        "id_code": _ID_CODE,
    }


def _check_cuda(batch: Batch, repair: bool) -> Tensor:
    _, indices, offsets, _ = batch
    repairs = indices.new_zeros(3, dtype=torch.int64)
    fields = _fields(batch, repair, repairs)
    find, mend, check = (
        cuda.kernel(indices.device, "sparse/bounds.cu", name, fields, INDEX=indices.dtype, OFFSET=offsets.dtype)
        for name in ("find_bad_offsets", "repair_offsets", "check_ids")
    )
    find(ceil_div(offsets.shape[0], _C.kThreads), _C.kThreads)
    if repair:
        mend(1, _C.kThreads)
    check(ceil_div(indices.shape[0], _C.kThreads * _C.kIdsPerThread), _C.kThreads)
    return repairs.narrow(0, 0, 1)


def _check_cpu(batch: Batch, repair: bool) -> Tensor:
    repairs = batch.indices.new_empty(1, dtype=torch.int64)
    fields = _fields(batch, repair, repairs)
    cpu.kernel("sparse/bounds.cpp", "check_batch", fields, INDEX=batch.indices.dtype, OFFSET=batch.offsets.dtype)()
    return repairs


def _check_reference(batch: Batch, repair: bool) -> Tensor:
    rows, indices, offsets, _ = batch
    count = indices.shape[0]
    repaired = offsets.long().clamp(0, count).cummax(0).values
    repaired[-1:].fill_(count)
    # Ids before the first offset belong to no bag, so nothing reads them.
    limits = torch.nn.functional.pad(rows.long(), (1, 1), value=ENDLESS)
    bad = (indices < -1) | (indices >= limits[feature_of_ids(repaired, batch.edges(), count) + 1])
    repairs = (bad.sum() + (repaired != offsets).sum()).view(1)
    if repair:
        indices.masked_fill_(bad, 0)
        offsets.copy_(repaired)
    else:
        last = Offsets(offsets, len(offsets) - 1, count, _OFFSETS_CODE).checked()[-1:]
        report_first(faults.SHORT_OFFSETS, last != count, last)
        report_first(_ID_CODE, bad, indices)
    return repairs


check_batch = Backends(_check_cuda, _check_cpu, _check_reference)
"""`check_batch(device, batch, repair)` reports what is bad, or repairs it and returns the `[1]` number of repairs."""
