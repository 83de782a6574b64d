"""The ops that replace rows in place."""

import torch
from torch import Tensor

from opspack.meta import quantized as meta
from opspack.quantized import codec
from opspack.quantized.kernels import update as kernels
from opspack.quantized.layout import PackedLayout
from opspack.runtime import faults
from opspack.runtime.operators import operator
from opspack.runtime.plans.recorder import planned
from opspack.runtime.plans.tape import refuse
from opspack.runtime.tracing import in_place
from opspack.transfer.kernels.layout import may_overlap


def _apart(source: Tensor, *written: Tensor | None) -> Tensor:
    """`source`, contiguous, and in none of the tensors that are `written`."""
    if source.is_contiguous() and not any(own is not None and may_overlap(source, own) for own in written):
        return source
    return source.new_empty(source.shape).copy_(source)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous and of `dtype`. What does not fit in int32 saturates, so that it stays bad."""
    if tensor.dtype != dtype and dtype == torch.int32:
        refuse("a plan cannot saturate")
        tensor = tensor.clamp(-(2**31), 2**31 - 1)
    return tensor.to(dtype).contiguous()


@operator("quantized_write_rows_", meta.write_rows, mutates=("weight",), pure=False)
def write_rows(weight: Tensor, rows: Tensor, values: Tensor, spec: str, table: int, packed: bool) -> None:
    """Replaces `rows` of one table of a module with `values`, which are floats unless `packed`."""
    # Plans are filed by strings, but only tried in turn for integers, and a module may have hundreds of tables.
    write_table(weight, rows, values, spec, str(table), packed)


@planned
def write_table(weight: Tensor, rows: Tensor, values: Tensor, spec: str, table: str, packed: bool) -> None:
    layout, number = PackedLayout.of(spec), int(table)
    meta.write_rows(weight, rows, values, spec, number, packed)
    if rows.shape[0] == 0:
        return faults.poll_gpus()
    payload = values if packed else codec.encode(values, layout.formats[number])
    kernels.run(weight.device, kernels.OneTable(weight, layout, number), rows.contiguous(), _apart(payload, weight))


@operator("emb_inplace_update", meta.emb_inplace_update, mutates=("dev_weights", "uvm_weights", "lxu_cache_weights"))
def _inplace_update(
    dev_weights: Tensor,
    uvm_weights: Tensor,
    weights_placements: Tensor,
    weights_offsets: Tensor,
    weights_tys: Tensor,
    D_offsets: Tensor,
    update_weights: Tensor,
    update_table_indices: Tensor,
    update_row_indices: Tensor,
    update_offsets: Tensor,
    row_alignment: int,
    lxu_cache_weights: Tensor | None,
    lxu_cache_locations: Tensor | None,
    rows_per_table: Tensor | None,
) -> None:
    meta.emb_inplace_update(
        *(dev_weights, uvm_weights, weights_placements, weights_offsets, weights_tys, D_offsets),
        *(update_weights, update_table_indices, update_row_indices, update_offsets),
        *(row_alignment, lxu_cache_weights, lxu_cache_locations, rows_per_table),
    )
    if update_row_indices.shape[0] == 0:
        return faults.poll_gpus()
    cache = locations = None
    if lxu_cache_locations is not None and lxu_cache_locations.numel() and not lxu_cache_locations.is_cpu:
        cache, locations = lxu_cache_weights, _as(lxu_cache_locations, torch.int32)
    where = kernels.Described(
        dev_weights,
        uvm_weights,
        _as(weights_placements, torch.int32),
        _as(weights_offsets, torch.int64),
        weights_tys.contiguous(),
        _as(D_offsets, torch.int32),
        None if rows_per_table is None else _as(rows_per_table, torch.int64),
        row_alignment,
        update_table_indices.contiguous(),
        _as(update_offsets, torch.int64),
        cache,
        locations,
    )
    payload = _apart(update_weights, dev_weights, uvm_weights, cache)
    kernels.run(weights_offsets.device, where, update_row_indices.contiguous(), payload)


@in_place
def emb_inplace_update(
    dev_weights: Tensor,
    uvm_weights: Tensor,
    weights_placements: Tensor,
    weights_offsets: Tensor,
    weights_tys: Tensor,
    D_offsets: Tensor,
    update_weights: Tensor,
    update_table_indices: Tensor,
    update_row_indices: Tensor,
    update_offsets: Tensor,
    row_alignment: int = 1,
    lxu_cache_weights: Tensor | None = None,
    lxu_cache_locations: Tensor | None = None,
    rows_per_table: Tensor | None = None,
) -> None:
    """Copies packed rows into tables that lie in flat byte buffers, as FBGEMM's op of this name does.

    Update `n` replaces row `update_row_indices[n]` of table `update_table_indices[n]` with the bytes of
    `update_weights` from `update_offsets[n]` on. Of duplicates the last wins. A bad update is an error: on the CPU
    nothing is written, and on CUDA it is skipped, and raised by a later call or by `opspack.check()`.

    Args:
        dev_weights: the tables whose placement is 3 (HOST) on the CPU, or 0 (DEVICE) on CUDA.
        uvm_weights: all others. It may be empty.
        weights_placements: `[T]`.
        weights_offsets: `[T]`, where each table starts in its buffer.
        weights_tys: `[T]` uint8: 0 fp32, 1 fp16, 2 int8, 3 int4, 4 int2, 5 bf16, 6 fp8.
        D_offsets: `[T + 1]`, the running sum of the tables' widths.
        update_weights: uint8, whole rows with their scale, bias and padding.
        update_table_indices: `[N]`.
        update_row_indices: `[N]`.
        update_offsets: `[N]`, or `[N + 1]` to have the size of each update checked too.
        row_alignment: rows are padded to a multiple of this many bytes.
        lxu_cache_weights: `[slots, bytes]`. On CUDA, rows of tables with placement 2 are also written here.
        lxu_cache_locations: `[N]`, the slot of each update, or -1.
        rows_per_table: `[T]`. Without it, a table has as many rows as fit before the next one.
    """
    _inplace_update(
        *(dev_weights, uvm_weights, weights_placements, weights_offsets, weights_tys, D_offsets),
        *(update_weights, update_table_indices, update_row_indices, update_offsets),
        *(row_alignment, lxu_cache_weights, lxu_cache_locations, rows_per_table),
    )
