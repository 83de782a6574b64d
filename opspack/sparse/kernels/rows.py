"""Gathers rows from several matrices in one launch. See `csrc/sparse/select.h`."""

import math
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from opspack.jagged.faults import report_first
from opspack.jagged.kernels.offsets import ints_fields
from opspack.runtime import cpu, cuda
from opspack.runtime.dispatch import Backends
from opspack.runtime.faults import slot
from opspack.runtime.fields import Fields
from opspack.runtime.integers import ceil_div, gcd, maximum, pin
from opspack.runtime.sources import constants

_CUDA, _CPU = constants("sparse/select.cu"), constants("sparse/select.cpp")
MAX_MATRICES: int = _CUDA.kMaxMatrices


class Matrix(NamedTuple):
    """All are contiguous, but the rows of `source` may lie apart. `code` is that of a bad index."""

    out: Tensor
    picks: Tensor
    source: Tensor
    indices: Tensor
    code: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.source.shape[1:]) * self.source.element_size()

    @property
    def stride(self) -> int:
        return self.source.stride(0) * self.source.element_size()

    def fields(self, end_task: int) -> Fields:
        return {
            "out": self.out,
            "picks": self.picks,
            "source": self.source,
            "indices": ints_fields(self.indices),
            "count": self.indices.shape[0],
            "rows": self.source.shape[0],
            "row_bytes": self.row_bytes,
            "stride": self.stride,
            "end_task": end_task,
            "code": self.code,
        }


def _fields(matrices: list[Matrix], tasks: list[int]) -> Fields:
    own = [matrix.fields(end) for matrix, end in zip(matrices, accumulate(tasks), strict=True)]
    unused = own[-1:] * (MAX_MATRICES - len(own))
    return {"matrices": own + unused, "count": len(own), "fault": slot(matrices[0].out.device)}


def _select_cuda(matrices: list[Matrix]) -> None:
    pack = pin(gcd(16, *(n for m in matrices for n in (m.out.data_ptr(), m.source.data_ptr(), m.row_bytes, m.stride))))
    packs = [m.indices.shape[0] * maximum(m.row_bytes // pack, 1) for m in matrices]
    blocks = [ceil_div(count, _CUDA.kThreads * _CUDA.kUnroll) for count in packs]
    kernel = cuda.kernel(
        matrices[0].out.device, "sparse/select.cu", "select_rows", _fields(matrices, blocks), PACK=pack
    )
    kernel(sum(blocks), _CUDA.kThreads)


def _select_cpu(matrices: list[Matrix]) -> None:
    tasks = [ceil_div(m.indices.shape[0] * (m.row_bytes + m.picks.element_size()), _CPU.kTaskBytes) for m in matrices]
    cpu.kernel("sparse/select.cpp", "select_rows", _fields(matrices, tasks))()


def _select_reference(matrices: list[Matrix]) -> None:
    for out, picks, source, indices, code in matrices:
        bad = (indices < 0) | (indices.long() >= len(source))
        report_first(code, bad, indices)
        torch.index_select(source.detach(), 0, picks.copy_(indices.masked_fill(bad, 0)), out=out)


select_rows = Backends(_select_cuda, _select_cpu, _select_reference)
"""`select_rows(device, matrices)`, for 1 to `MAX_MATRICES` of them."""
