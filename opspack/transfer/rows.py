"""The masked row copy behind every transfer op: its CUDA, CPU and reference backends."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from opspack.meta.transfer import kernel_device
from opspack.runtime import cpu, cuda, dispatch, faults
from opspack.transfer import host_memory
from opspack.transfer.layout import RowLayout, may_overlap, row_layout

ALL_SMS = 0
DEFAULT_PIPELINE_SMS = -1

_BAD_INDEX, _BAD_COUNT = range(2)  # As in csrc/transfer/rows.h.
_THREADS = 256
_PIPELINE_THREADS = 1024
_BLOCKS_PER_SM = 4
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Kind(NamedTuple):
    """Which sides of a copy the indices address. On the other, the row is the index's position."""

    indexes_dst: bool
    indexes_src: bool
    first_code: int


def _kind(op: str, indices: str, table: str, indexes_dst: bool, indexes_src: bool) -> Kind:
    def describe(code: int, position: int, value: int) -> Exception:
        if code == _BAD_COUNT:
            return IndexError(
                f"{op}: count is {value}, but {indices} has {position} entries; pass a count from 0 to {position}."
            )
        return IndexError(
            f"{op}: {indices}[{position}] is {value}, which is past the last row of {table}; "
            f"pass an index below len({table}), or a negative one to skip it."
        )

    return Kind(indexes_dst, indexes_src, faults.register(2, describe))


PUT = _kind("masked_index_put", "indices", "dst", indexes_dst=True, indexes_src=False)
SELECT = _kind("masked_index_select", "indices", "values", indexes_dst=False, indexes_src=True)
SYNC = _kind("HostDeviceBufferPair", "rows", "pair.host", indexes_dst=True, indexes_src=True)


@dataclass(slots=True)
class _Copy:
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


def _index_fields(indices: Tensor, count: Tensor | None) -> tuple[int, ...]:
    count_bytes = 0 if count is None else count.element_size()
    return indices.data_ptr(), indices.stride(0), indices.shape[0], dispatch.address(count), count_bytes


def _launches(copy: _Copy, layout: RowLayout, indices: Tensor) -> Iterator[tuple[int, ...]]:
    """The fields of `CopyArgs`, for each launch."""
    item, kind = copy.dst.element_size(), copy.kind
    dst, src = host_memory.address_on(copy.device, copy.dst), host_memory.address_on(copy.device, copy.src)
    for dst_offset, src_offset in layout.offsets:
        yield (
            *(dst + dst_offset, copy.dst.stride(0) * item, layout.units.dst, kind.indexes_dst),
            *(src + src_offset, copy.src.stride(0) * item, layout.units.src, kind.indexes_src),
            *(layout.units.size, layout.unit_bytes),
            *_index_fields(indices, copy.count),
            dispatch.address(copy.positions),
            *(copy.limit, faults.slot(copy.device), kind.first_code),
        )


def _grid(copy: _Copy, work: int) -> tuple[int, int]:
    """Blocks and threads for `work` items. A block stays on one SM, so capping the blocks confines the kernel."""
    available = cuda.multiprocessors(copy.device)
    if copy.sms == ALL_SMS:
        # Over the host link, a block on each SM already has more loads in flight than the link can serve.
        threads, most = _THREADS, available * (_BLOCKS_PER_SM if copy.dst.device == copy.src.device else 1)
    else:
        sms = max(available // 8, 1) if copy.sms == DEFAULT_PIPELINE_SMS else copy.sms
        threads, most = _PIPELINE_THREADS, min(sms, available)
    return min(-(-work // threads), most), threads


def _keep_last(copy: _Copy) -> Tensor:
    """The indices, with -1 for each that occurs again later. Entries from the count on are not set."""
    indices = copy.indices
    slot_bits = (2 * indices.shape[0] - 1).bit_length()
    slots = indices.new_zeros(1 << slot_bits, dtype=torch.int64)
    kept = indices.new_empty(indices.shape)
    fields = (*_index_fields(indices, copy.count), slots.data_ptr(), slot_bits, kept.data_ptr())
    for name in ("claim_rows", "keep_last"):
        kernel = cuda.kernel(copy.device, "transfer/keep_last.cu", name, INDEX=indices.dtype)
        kernel(*_grid(copy, indices.shape[0]), *fields)
    return kept


def _on_cuda(copy: _Copy) -> None:
    layout = row_layout(copy.dst, copy.src)
    kernel = cuda.kernel(
        copy.device, "transfer/copy_rows.cu", "copy_rows", INDEX=copy.indices.dtype, UNIT=layout.unit_bytes
    )
    indices = _keep_last(copy) if copy.last_wins else copy.indices
    grid = _grid(copy, indices.shape[0] * layout.units.size)
    for fields in _launches(copy, layout, indices):
        kernel(*grid, *fields)
    for side in (copy.dst, copy.src):
        if side.device != copy.device:
            host_memory.keep_alive(copy.device, side)


def _on_cpu(copy: _Copy) -> None:
    kernel = cpu.kernel("transfer/copy_rows.cpp", "copy_rows", INDEX=copy.indices.dtype)
    for fields in _launches(copy, row_layout(copy.dst, copy.src), copy.indices):
        kernel(*fields)


def _as_integers(tensor: Tensor) -> Tensor:
    """The same bits, in a dtype that every indexing op supports."""
    tensor = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    return tensor.view(_INTEGERS[tensor.element_size()])


def _reference(copy: _Copy) -> None:
    kind, size = copy.kind, copy.indices.shape[0]
    count = size if copy.count is None else int(copy.count)
    if not 0 <= count <= size:
        return faults.report(kind.first_code + _BAD_COUNT, size, count)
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
        faults.report(kind.first_code + _BAD_INDEX, int(bad[0]), int(indices[bad[0]]))


_backends = dispatch.Backends(cuda=_on_cuda, cpu=_on_cpu, reference=_reference)


def check_reachable(device: torch.device, **tensors: Tensor | None) -> None:
    """Raises if a kernel on `device` could not read one of `tensors`."""
    if device.type != "cuda":
        return
    for name, tensor in tensors.items():
        if tensor is not None and tensor.is_cpu and tensor.numel() and not tensor.is_pinned():
            raise ValueError(
                f"{name} is in pageable host memory, which a kernel on {device} cannot reach; pin it once with "
                f"{name} = {name}.pin_memory(), keep it in a HostDeviceBufferPair, or move it to {device}"
            )


def _readable(tensor: Tensor, device: torch.device, dst: Tensor, stay_on_host: bool = False) -> Tensor:
    """`tensor` where the kernel wants it, and apart from what the kernel writes."""
    if may_overlap(tensor, dst) or not (stay_on_host or tensor.device == device):
        return tensor.to(device, non_blocking=device.type == "cuda", copy=True)
    return tensor


def copy_rows(
    kind: Kind,
    dst: Tensor,
    indices: Tensor,
    src: Tensor,
    count: Tensor | None = None,
    sms: int = ALL_SMS,
    last_wins: bool = False,
    positions: Tensor | None = None,
) -> None:
    """Copies a row for each non-negative index below `count`. The shapes and dtypes must have been checked.

    `last_wins` settles duplicate targets on CUDA, where they race otherwise. `positions`, contiguous and like the
    indices, gives each one's row on the side that they do not address, in place of its position. It is not checked.
    """
    device = kernel_device(dst, indices, src, count)
    check_reachable(device, dst=dst, indices=indices, values=src, count=count)
    if indices.shape[0] == 0 or 0 in dst.shape[1:]:
        return faults.poll_gpus()
    if 0 in dst.stride() and any(size > 1 and not step for size, step in zip(dst.shape, dst.stride(), strict=True)):
        raise ValueError(f"dst has strides {list(dst.stride())}, so its elements share memory; pass dst.clone()")
    src = _readable(src, device, dst, stay_on_host=True)
    indices = _readable(indices, device, dst)
    count = None if count is None else _readable(count, device, dst)
    _backends(device, _Copy(kind, device, dst, src, indices, count, sms, last_wins, positions))
