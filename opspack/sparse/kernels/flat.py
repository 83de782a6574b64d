"""Gathers rows from matrices that lie flat in one tensor, in one launch. See `csrc/sparse/select_flat.h`."""

from typing import NamedTuple

import torch
from torch import Tensor

from opspack.jagged.faults import report_first
from opspack.runtime import cpu, cuda, descriptors, pages
from opspack.runtime.dispatch import Backends
from opspack.runtime.faults import slot
from opspack.runtime.fields import Fields
from opspack.runtime.integers import ceil_div, gcd, maximum, pin
from opspack.runtime.sources import constants
from opspack.sparse import faults

MATRIX = descriptors.Record(
    "sparse/select_flat.h",
    "FlatMatrix",
    **dict.fromkeys(["count", "rows", "width", "first_index", "first_input", "first_output"], "q"),
)
_THREADS, _CPU_TILE = constants("sparse/pieces.cuh").kThreads, constants("sparse/select_flat.cpp").kTile
_CUDA_BAND, _CPU_BAND = 16384, 256  # The most rows of a band.
_CODE = faults.index_code("indices", "its matrix's entry of input_rows")


class Selection(NamedTuple):
    """All are contiguous. `out` and `inputs` have a row for each unit, and `table` a `MATRIX` for each matrix."""

    out: Tensor
    starts: Tensor
    inputs: Tensor
    indices: Tensor
    table: Tensor
    by_sample: bool

    @property
    def unit_bytes(self) -> int:
        return self.inputs.shape[1] * self.inputs.element_size()

    def fields(self, pack: int, tile: int, most_rows: int) -> Fields:
        matrices, units, unit = self.table.shape[0], self.out.shape[0], self.unit_bytes // pack
        bands, band, pitch = 1, 0, 0
        if self.by_sample:
            samples = maximum(self.indices.shape[0] // matrices, 1)
            bands, pitch = ceil_div(samples, most_rows), units // samples
            band = ceil_div(samples, maximum(bands, 1))
            units = band * pitch
        band_tasks = units * unit // tile + matrices
        return {
            "out": self.out,
            "starts": self.starts,
            "inputs": self.inputs,
            "indices": self.indices,
            "matrices": self.table,
            "count": matrices,
            "unit": unit,
            "pitch": pitch,
            "band": band,
            "band_tasks": band_tasks,
            "tasks": bands * band_tasks,
            "fault": slot(self.out.device),
            "code": _CODE,
        }


def _select_cuda(job: Selection) -> None:
    pack = pin(gcd(16, job.unit_bytes, job.out.data_ptr(), job.inputs.data_ptr()))
    unroll = 8 if pack >= 8 else 16
    fields = job.fields(pack, _THREADS * unroll, _CUDA_BAND)
    kernel = cuda.kernel(
        job.out.device,
        "sparse/select_flat.cu",
        "select_flat",
        fields,
        INDEX=job.indices.dtype,
        PACK=pack,
        UNROLL=unroll,
    )
    kernel(fields["tasks"], _THREADS)


def _select_cpu(job: Selection) -> None:
    pages.for_result(job.out)
    fields = job.fields(1, _CPU_TILE, _CPU_BAND)
    cpu.kernel("sparse/select_flat.cpp", "select_flat", fields, INDEX=job.indices.dtype, PACK=1)()


def runs_of(starts: Tensor, table: Tensor, by_sample: bool) -> tuple[Tensor, Tensor]:
    """The first unit and the length of each selected row, in the order of the output."""
    counts, _, widths, *_ = table.unbind(1)
    if by_sample:
        starts = starts.view(table.shape[0], starts.shape[0] // table.shape[0]).t()
        return starts.flatten(), widths.repeat(starts.shape[0])
    return starts, widths.repeat_interleave(counts, output_size=starts.shape[0])


def _select_reference(job: Selection) -> None:
    out, starts, inputs, indices, table, by_sample = job
    _, rows, widths, _, firsts, _ = table.repeat_interleave(table[:, 0], 0).unbind(1)
    report_first(_CODE, (indices < 0) | (indices >= rows), indices)
    starts, lengths = runs_of(starts.copy_(firsts + indices * widths), table, by_sample)
    shifts = (starts + lengths - lengths.cumsum(0)).repeat_interleave(lengths)
    torch.index_select(inputs.detach(), 0, shifts + torch.arange(len(out), device=out.device), out=out)


select_flat = Backends(_select_cuda, _select_cpu, _select_reference)
"""`select_flat(device, selection)`, for at least one matrix."""
