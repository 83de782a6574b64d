"""Checks or repairs a batch of ids. See `csrc/sparse/bounds.cu` and `bounds.cpp`."""

from typing import NamedTuple

import torch
from torch import Tensor

from opspack.jagged.faults import offsets_code, report_first
from opspack.jagged.kernels.offsets import ENDLESS, Offsets, ints_fields
from opspack.runtime import cpu, cuda, faults
from opspack.runtime.dispatch import Backends
from opspack.sparse import problems

_THREADS, _IDS_PER_THREAD = 256, 8
_OFFSETS_CODE = offsets_code("offsets", "len(indices)")
_ID_CODE = problems.index_code("indices", "its feature's entry of rows_per_table")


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


def _check_cuda(batch: Batch, repair: bool) -> Tensor:
    rows, indices, offsets, first_bags = batch
    device, features, bags, count = indices.device, rows.shape[0], offsets.shape[0] - 1, indices.shape[0]
    find, mend, check = (
        cuda.kernel(device, "sparse/bounds.cu", name, INDEX=indices.dtype, OFFSET=offsets.dtype)
        for name in ("find_bad_offsets", "repair_offsets", "check_ids")
    )
    repairs = indices.new_zeros(3, dtype=torch.int64)
    fields = (
        *(indices.data_ptr(), offsets.data_ptr(), *ints_fields(rows), *ints_fields(first_bags)),
        *(bags // features if first_bags is None else 1, features, bags, count, repairs.data_ptr()),
        *(0 if repair else faults.slot(device), _OFFSETS_CODE, problems.SHORT_OFFSETS, _ID_CODE),
    )
    find(bags // _THREADS + 1, _THREADS, *fields)
    if repair:
        mend(1, _THREADS, *fields)
    check(-(-count // (_THREADS * _IDS_PER_THREAD)), _THREADS, *fields)
    return repairs[:1]


def _check_cpu(batch: Batch, repair: bool) -> Tensor:
    """The kernel only recognises a sound batch, as nearly all are."""
    rows, indices, offsets, _ = batch
    first_bags, count = batch.edges().long(), indices.shape[0]
    ends = [int(first_bags[0]), int(first_bags[-1]), int(offsets[0]), int(offsets[-1])]
    if ends == [0, offsets.shape[0] - 1, 0, count]:
        sound = rows.new_empty(rows.shape[0], dtype=torch.bool)
        tensors = sound, indices, offsets, rows.long(), first_bags
        kernel = cpu.kernel("sparse/bounds.cpp", "find_sound", INDEX=indices.dtype, OFFSET=offsets.dtype)
        kernel(*(tensor.data_ptr() for tensor in tensors), rows.shape[0], count)
        if all(sound.tolist()):
            return indices.new_zeros(1, dtype=torch.int64)
    return _check_reference(batch, repair)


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
        report_first(problems.SHORT_OFFSETS, last != count, last)
        report_first(_ID_CODE, bad, indices)
    return repairs


check_batch = Backends(_check_cuda, _check_cpu, _check_reference)
"""`check_batch(device, batch, repair)` reports what is bad, or repairs it and returns the `[1]` number of repairs."""
