"""Reorders the keys or the segments of jagged ids. Each op scans, then makes one segmented copy of each tensor."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from opspack.jagged.arguments import last_offset
from opspack.jagged.cumsum import checked_offsets
from opspack.jagged.faults import VALUES
from opspack.jagged.kernels.offsets import ENDLESS, Offsets
from opspack.jagged.selection import copy_segments
from opspack.meta import jagged as jagged_meta
from opspack.meta import sparse as meta
from opspack.runtime.operators import operator
from opspack.runtime.tracing import traceable
from opspack.sparse import faults
from opspack.sparse.bounds import checked
from opspack.sparse.kernels import indices as index_kernels
from opspack.sparse.kernels import keys
from opspack.sparse.kernels.segments import expand_segments

Permuted = tuple[Tensor, Tensor, Tensor | None]


@operator("sparse_plan_permute", meta.scan_permuted)
def _scan(permute: Tensor, lengths: Tensor, rows: int, name: str) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets of the segments before and after, and the permuted lengths. A row of 2-D lengths is one segment."""
    out = meta.scan_permuted(permute, lengths, rows, name)
    code = faults.permute_code(name, lengths.dim() == 2)
    keys.scan_permuted(out, lengths.contiguous(), rows, permute.contiguous(), code)
    return out


@operator("sparse_invert_permute", meta.invert_permute)
def _invert(permute: Tensor) -> Tensor:
    out = meta.invert_permute(permute)
    index_kernels.invert(out.device, out, permute.contiguous())
    return out


@operator("sparse_expand_permute", meta.expand_permute)
def _expand(permute: Tensor, input_offset: Tensor, output_offset: Tensor, output_size: int) -> Tensor:
    out = meta.expand_permute(permute, input_offset, output_offset, output_size)
    source = Offsets.of(input_offset, ENDLESS, "input_offset", "2**62")
    target = Offsets.of(output_offset, output_size, "output_offset", "output_size")
    code = faults.index_code("permute", "len(input_offset) - 1")
    expand_segments(out.device, out, permute.contiguous(), source, target, code)
    return out


def _copy(
    values: Tensor, weights: Tensor | None, source: Tensor, target: Tensor, picks: Tensor, total: int | None, hint: str
) -> tuple[Tensor, Tensor | None]:
    meta.check_weights(weights, values)
    layout = source, target, last_offset(target) if total is None else total, picks, None, False, hint
    return copy_segments(values, *layout), None if weights is None else copy_segments(weights, *layout)


def _permute(permute: Tensor, lengths: Tensor, values: Tensor, weights: Tensor | None, total: int | None) -> Permuted:
    source, target, permuted = _scan(permute, lengths, jagged_meta.check_values("values", values), "permute")
    return permuted, *_copy(values, weights, source, target, permute, total, "permuted_lengths_sum")


@traceable
def permute_1D_sparse_data(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    """The lengths, values and weights whose segment i is segment `permute[i]`. Segments may repeat or be left out.

    Without `permuted_lengths_sum`, the number of values in the result, the call waits for the device.
    """
    meta.check_lengths(lengths, 1, values)
    return _permute(permute, lengths, values, weights, permuted_lengths_sum)


@traceable
def permute_2D_sparse_data(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    """As `permute_1D_sparse_data` for the keys of `lengths[keys, batch]`: output key i is key `permute[i]`."""
    meta.check_lengths(lengths, 2, values)
    return _permute(permute, lengths, values, weights, permuted_lengths_sum)


@traceable
def permute_2D_sparse_data_input1D(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    stride: int,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    """As `permute_2D_sparse_data` with flat lengths, in and out. `stride` is the batch size."""
    meta.check_lengths(lengths, 1, values)
    if _is_empty_batch(lengths, stride, "stride"):
        keyed = lengths.new_empty((1, 0))  # The number of keys is unknown, so any pick is as good as another.
        permute = torch.zeros_like(permute)
    else:
        keyed = lengths.reshape(lengths.shape[0] // stride, stride)
    permuted, values, weights = _permute(permute, keyed, values, weights, permuted_lengths_sum)
    return permuted.view(-1), values, weights


def _is_empty_batch(lengths: Tensor, batch: int, name: str) -> bool:
    """Checks that `lengths` divides into keys of `batch` bags."""
    bags = lengths.shape[0]
    empty = guard_or_false(batch == 0)

    def mismatch() -> str:
        return f"{name} is {batch} but lengths has {bags} entries; pass the batch size of keys x batch lengths"

    jagged_meta.require(batch >= 0, mismatch)
    jagged_meta.require(bags == 0 if empty else bags % batch == 0, mismatch)
    return empty


@traceable
def keyed_jagged_index_select_dim1(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: int,
    weights: Tensor | None = None,
    selected_lengths_sum: int | None = None,
) -> list[Tensor]:
    """Picks the samples `indices` from every key. Returns the values, the lengths and, if there are any, the weights.

    Without `selected_lengths_sum`, the number of values in the result, the call waits for the device.
    """
    available = jagged_meta.check_values("values", values)
    meta.check_lengths(lengths, 1, values)
    jagged_meta.check_ints("indices", indices, values)
    jagged_meta.check_ints("offsets", offsets, values)
    meta.check_count("offsets", offsets, lengths.shape[0] + 1, "lengths and their end")
    if _is_empty_batch(lengths, batch_size, "batch_size") or guard_or_false(lengths.shape[0] == batch_size):
        picks = indices  # TorchRec permutes segments this way, as the samples of one key.
    else:
        firsts = torch.arange(lengths.shape[0] // batch_size, device=values.device)[:, None]
        picks = torch.add(checked(indices, batch_size, "indices", "batch_size"), firsts, alpha=batch_size).view(-1)
    _, target, selected = _scan(picks, lengths, available, "indices")
    source = checked_offsets(offsets, available, "offsets", VALUES)
    values, weights = _copy(values, weights, source, target, picks, selected_lengths_sum, "selected_lengths_sum")
    return [values, selected] if weights is None else [values, selected, weights]


@traceable
def invert_permute(permute: Tensor) -> Tensor:
    """The permutation that undoes `permute`: `out[permute[i]] = i`."""
    return _invert(permute)


@traceable
def expand_into_jagged_permute(
    permute: Tensor, input_offset: Tensor, output_offset: Tensor, output_size: int
) -> Tensor:
    """Turns a permutation of segments into one of their rows.

    `out[output_offset[i] + j] = input_offset[permute[i]] + j`. An entry that no input row fills is -1.
    """
    return _expand(permute, input_offset, output_offset, output_size)
