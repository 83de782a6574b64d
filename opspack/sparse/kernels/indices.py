"""Checks indices, and inverts them. See `csrc/sparse/indices.h`."""

from typing import NamedTuple

import torch
from torch import Tensor

from opspack.jagged.faults import report_first
from opspack.jagged.kernels.offsets import ints_fields
from opspack.runtime import cpu, cuda, faults
from opspack.runtime.dispatch import Backends
from opspack.sparse import problems

_THREADS = 256
_LONE_BLOCK = 512  # Up to here, one block that also fills the output takes less than two launches.


class Check(NamedTuple):
    """Each index must be from `lowest` to below its entry of `limits`, or else below `limit`."""

    indices: Tensor
    limits: Tensor | None
    lowest: int
    limit: int
    code: int
    warning: bool = False

    def fields(self, out: Tensor) -> tuple[int, ...]:
        ints = *ints_fields(self.indices), *ints_fields(self.limits)
        alarm = faults.slot(out.device, self.warning), self.code
        return out.data_ptr(), *ints, self.lowest, self.limit, out.shape[0], *alarm


def _check_cuda(out: Tensor, check: Check) -> None:
    kernel = cuda.kernel(out.device, "sparse/indices.cu", "check_indices", INDEX=torch.int64)
    kernel(-(-out.shape[0] // _THREADS), _THREADS, *check.fields(out))


def _check_cpu(out: Tensor, check: Check) -> None:
    cpu.kernel("sparse/indices.cpp", "check_indices", INDEX=torch.int64)(*check.fields(out))


def _check_reference(out: Tensor, check: Check) -> None:
    indices = check.indices.long()
    bad = (indices < check.lowest) | (indices >= (check.limit if check.limits is None else check.limits))
    report_first(check.code, bad, indices)
    out.copy_(indices.masked_fill(bad, 0))


check_indices = Backends(_check_cuda, _check_cpu, _check_reference)
"""`check_indices(device, out, check)` copies the indices to int64, with 0 in place of the bad ones."""


def _invert_fields(out: Tensor, permute: Tensor) -> tuple[int, ...]:
    return out.data_ptr(), permute.data_ptr(), out.shape[0], faults.slot(out.device), problems.INVERSION


def _invert_cuda(out: Tensor, permute: Tensor) -> None:
    kernel, count = cuda.kernel(out.device, "sparse/indices.cu", "invert", INDEX=out.dtype), out.shape[0]
    if count > _LONE_BLOCK:
        out.fill_(-1)
    kernel(-(-count // _THREADS) if count > _LONE_BLOCK else 1, _THREADS, *_invert_fields(out, permute))


def _invert_cpu(out: Tensor, permute: Tensor) -> None:
    cpu.kernel("sparse/indices.cpp", "invert", INDEX=out.dtype)(*_invert_fields(out, permute))


def _invert_reference(out: Tensor, permute: Tensor) -> None:
    report_first(problems.INVERSION + problems.OUTSIDE, (permute < 0) | (permute >= len(permute)), permute)
    ordered, order = permute.sort(stable=True)
    repeated = torch.zeros_like(permute, dtype=torch.bool)
    repeated[order[1:]] = ordered[1:] == ordered[:-1]
    report_first(problems.INVERSION + problems.REPEATED, repeated, permute)
    out.copy_(order)


invert = Backends(_invert_cuda, _invert_cpu, _invert_reference)
"""`invert(device, out, permute)`"""
