"""The masked gather and scatter of rows: its CUDA, CPU and reference backends."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from opspack.runtime import cpu, cuda, faults
from opspack.runtime.dispatch import Backends
from opspack.runtime.fields import Fields
from opspack.runtime.integers import ceil_div, minimum
from opspack.runtime.sources import constants
from opspack.transfer.faults import BAD_COUNT, BAD_INDEX
from opspack.transfer.host_memory import address_on
from opspack.transfer.kernels.layout import RowLayout, row_layout

ALL_SMS = 0
DEFAULT_PIPELINE_SMS = -1

_THREADS = 256
_PIPELINE_THREADS = constants("transfer/rows.h").kMostThreads
_BLOCKS_PER_SM = 4
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Kind(NamedTuple):
    """Which sides of a copy the indices address. On the other, the row is the index's position."""

    indexes_dst: bool
    indexes_src: bool
    first_code: int


@dataclass(slots=True)
class Copy:
    kind: Kind
    device: torch.device
    dst: Tensor
    src: Tensor
    indices: Tensor
    count: Tensor | None
    sms: int
    last_wins: bool
    positions: Tensor | None

    @property
    def limit(self) -> int:
        return (self.dst if self.kind.indexes_dst else self.src).shape[0]


def _index_fields(indices: Tensor, count: Tensor | None) -> Fields:
    """`IndexList` of `rows.h`."""
    return {
        "data": indices,
        "stride": indices.stride(0),
        "size": indices.shape[0],
        "count": count,
        "count_bytes": 0 if count is None else count.element_size(),
    }


def _side_fields(tensor: Tensor, data: int, unit_stride: int, indexed: bool) -> Fields:
    """`Side` of `rows.h`."""
    row_stride = tensor.stride(0) * tensor.element_size()
    return {"data": data, "row_stride": row_stride, "unit_stride": unit_stride, "indexed": indexed}


def _launches(copy: Copy, layout: RowLayout, indices: Tensor) -> Iterator[Fields]:
    """`CopyArgs` of `rows.h`, for each launch."""
    kind, dst, src = copy.kind, address_on(copy.device, copy.dst), address_on(copy.device, copy.src)
    for dst_offset, src_offset in layout.offsets:
        yield {
            "dst": _side_fields(copy.dst, dst + dst_offset, layout.units.dst, kind.indexes_dst),
            "src": _side_fields(copy.src, src + src_offset, layout.units.src, kind.indexes_src),
            "units": layout.units.size,
            "unit_bytes": layout.unit_bytes,
            "indices": _index_fields(indices, copy.count),
            "positions": copy.positions,
            "limit": copy.limit,
            "faults": faults.slot(copy.device),
            "first_code": kind.first_code,
        }


def _grid(copy: Copy, work: int) -> tuple[int, int]:
    """Blocks and threads for `work` items. A block stays on one SM, so capping the blocks confines the kernel."""
    available = cuda.multiprocessors(copy.device)
    if copy.sms == ALL_SMS:
        # Over the host link, a block on each SM already has more loads in flight than the link can serve.
        threads, most = _THREADS, available * (_BLOCKS_PER_SM if copy.dst.device == copy.src.device else 1)
    else:
        sms = max(available // 8, 1) if copy.sms == DEFAULT_PIPELINE_SMS else copy.sms
        threads, most = _PIPELINE_THREADS, minimum(sms, available)
    return minimum(ceil_div(work, threads), most), threads


def _keep_last(copy: Copy) -> Tensor:
    """The indices, with -1 for each that occurs again later. Entries from the count on are not set."""
    indices = copy.indices
    slot_bits = (2 * indices.shape[0] - 1).bit_length()
    slots = indices.new_zeros(1 << slot_bits, dtype=torch.int64)
    kept = indices.new_empty(indices.shape)
    fields = {"indices": _index_fields(indices, copy.count), "slots": slots, "slot_bits": slot_bits, "kept": kept}
    for name in ("claim_rows", "keep_last"):
        kernel = cuda.kernel(copy.device, "transfer/keep_last.cu", name, fields, INDEX=indices.dtype)
        kernel(*_grid(copy, indices.shape[0]))
    return kept


def _on_cuda(copy: Copy) -> None:
    layout, indices = row_layout(copy.dst, copy.src), _keep_last(copy) if copy.last_wins else copy.indices
    grid, unit = _grid(copy, indices.shape[0] * layout.units.size), layout.unit_bytes
    for fields in _launches(copy, layout, indices):
        cuda.kernel(copy.device, "transfer/copy_rows.cu", "copy_rows", fields, INDEX=indices.dtype, UNIT=unit)(*grid)


def _on_cpu(copy: Copy) -> None:
    for fields in _launches(copy, row_layout(copy.dst, copy.src), copy.indices):
        cpu.kernel("transfer/copy_rows.cpp", "copy_rows", fields, INDEX=copy.indices.dtype)()


def _as_integers(tensor: Tensor) -> Tensor:
    """The same bits, in a dtype that every indexing op supports."""
    tensor = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    return tensor.view(_INTEGERS[tensor.element_size()])


def _reference(copy: Copy) -> None:
    kind, size = copy.kind, copy.indices.shape[0]
    count = size if copy.count is None else int(copy.count)
    if not 0 <= count <= size:
        return faults.report(kind.first_code + BAD_COUNT, size, count)
    indices = copy.indices[:count].long()
    bad = (indices >= copy.limit).nonzero().flatten()
    positions = ((indices >= 0) & (indices < copy.limit)).nonzero().flatten()
    if kind.indexes_dst:
        targets, order = indices[positions].sort(stable=True)
        positions = positions[order[targets.diff(append=targets.new_full((1,), -1)) != 0]]
    dst, src = _as_integers(copy.dst), _as_integers(copy.src)
    others = positions if copy.positions is None else copy.positions[positions]
    dst_rows = indices[positions] if kind.indexes_dst else others
    src_rows = indices[positions] if kind.indexes_src else others
    dst[dst_rows.to(dst.device)] = src[src_rows.to(src.device)].to(dst.device)
    if len(bad):
        faults.report(kind.first_code + BAD_INDEX, int(bad[0]), int(indices[bad[0]]))


run = Backends(_on_cuda, _on_cpu, _reference)
