"""Checks indices, and inverts them. See `csrc/sparse/check.h` and `invert.h`."""

from typing import NamedTuple

import torch
from torch import Tensor

from opspack.jagged.faults import report_first
from opspack.jagged.kernels.offsets import ints_fields
from opspack.runtime import cpu, cuda
from opspack.runtime.dispatch import Backends
from opspack.runtime.faults import slot
from opspack.runtime.fields import Fields
from opspack.runtime.integers import ceil_div
from opspack.runtime.plans.recorder import planned
from opspack.runtime.sources import constants
from opspack.sparse import faults

_CHECK_THREADS, _INVERT_THREADS = constants("sparse/check.cu").kThreads, constants("sparse/invert.cu").kThreads
_LONE_BLOCK = 512  # Up to here, one block that also fills the output takes less than two launches.


class Check(NamedTuple):
    """Each index must be from `lowest` to below its entry of `limits`, or else below `limit`."""

    indices: Tensor
    limits: Tensor | None
    lowest: int
    limit: int
    code: int
    warning: bool = False

    def fields(self, out: Tensor) -> Fields:
        return {
            "out": out,
            "indices": ints_fields(self.indices),
            "limits": ints_fields(self.limits),
            "lowest": self.lowest,
            "limit": self.limit,
            "count": out.shape[0],
            "fault": slot(out.device, self.warning),
            "code": self.code,
        }


def _check_cuda(out: Tensor, check: Check) -> None:
    kernel = cuda.kernel(out.device, "sparse/check.cu", "check_indices", check.fields(out))
    kernel(ceil_div(out.shape[0], _CHECK_THREADS), _CHECK_THREADS)


def _check_cpu(out: Tensor, check: Check) -> None:
    cpu.kernel("sparse/check.cpp", "check_indices", check.fields(out))()


def _check_reference(out: Tensor, check: Check) -> None:
    indices = check.indices.long()
    bad = (indices < check.lowest) | (indices >= (check.limit if check.limits is None else check.limits))
    report_first(check.code, bad, indices)
    out.copy_(indices.masked_fill(bad, 0))


check_indices = Backends(_check_cuda, _check_cpu, _check_reference)
"""`check_indices(device, out, check)` copies the indices to int64, with 0 in place of the bad ones."""


@planned
def report_others(numbers: Tensor, usual: int, code: int, warning: bool) -> None:
    """Reports an entry of a contiguous vector that is not `usual`, without waiting for the device."""
    out = numbers.new_empty(numbers.shape[0], dtype=torch.int64)
    check_indices(out.device, out, Check(numbers, None, usual, usual + 1, code, warning))


def _invert_fields(out: Tensor, permute: Tensor) -> Fields:
    return {"out": out, "permute": permute, "count": out.shape[0], "fault": slot(out.device), "code": faults.INVERSION}


def _invert_cuda(out: Tensor, permute: Tensor) -> None:
    kernel = cuda.kernel(out.device, "sparse/invert.cu", "invert", _invert_fields(out, permute), INDEX=out.dtype)
    if out.shape[0] > _LONE_BLOCK:
        out.fill_(-1)
        kernel(ceil_div(out.shape[0], _INVERT_THREADS), _INVERT_THREADS)
    else:
        kernel(1, _INVERT_THREADS)


def _invert_cpu(out: Tensor, permute: Tensor) -> None:
    cpu.kernel("sparse/invert.cpp", "invert", _invert_fields(out, permute), INDEX=out.dtype)()


def _invert_reference(out: Tensor, permute: Tensor) -> None:
    report_first(faults.INVERSION + faults.OUTSIDE, (permute < 0) | (permute >= len(permute)), permute)
    ordered, order = permute.sort(stable=True)
    repeated = torch.zeros_like(permute, dtype=torch.bool)
    repeated[order[1:]] = ordered[1:] == ordered[:-1]
    report_first(faults.INVERSION + faults.REPEATED, repeated, permute)
    out.copy_(order)


invert = Backends(_invert_cuda, _invert_cpu, _invert_reference)
"""`invert(device, out, permute)`"""
