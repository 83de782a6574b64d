"""The ops whose arguments or results differ between FBGEMM and opspack. Each gets all arguments, by position."""

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from opspack import jagged, quantized, sparse
from opspack.compat.vectors import values_of, weights_of
from opspack.jagged.arguments import last_offset
from opspack.sparse.bucketize import bucketize

Op = Callable[..., Any]


def with_offsets(op: Op) -> Op:
    """FBGEMM hands the second argument back."""
    return lambda *args: (op(*args), args[1])


def with_constants(op: Op, *constants: Any) -> Op:
    return lambda *args: op(*args, *constants)


def cumsum(op: Op, form: str) -> Op:
    """FBGEMM also scans floats, which is what `lengths=torch.tensor([])` are."""

    def run(terms: Tensor) -> Tensor:
        if not terms.is_floating_point():
            return op(terms)
        if form == "complete":
            return F.pad(terms.cumsum(-1), (1, 0))
        sums = terms.flatten().cumsum(0)
        return (sums if form == "inclusive" else F.pad(sums, (1, 0))[:-1]).view(terms.shape)

    return run


def permutation(op: Op, between: int = 0) -> Op:
    """`op` has `between` arguments between its values and its weights."""

    def run(permute: Tensor, lengths: Tensor, values: Tensor, *args: Any) -> Any:
        values = values_of(lengths, values)
        return op(permute, lengths, values, *args[:between], weights_of(values, args[between]), *args[between + 1 :])

    return run


def segment_sum_csr(batch_size: int, csr_seg: Tensor, values: Tensor) -> Tensor:
    if guard_or_false(batch_size == 0):  # A rank with no samples.
        return sparse.segment_sum_csr(1, torch.zeros_like(csr_seg), values)
    return sparse.segment_sum_csr(batch_size, csr_seg, values)


def jagged_to_padded_dense(values: Tensor, offsets: list[Tensor], max_lengths: list[int], padding: float) -> Tensor:
    exact = padding if values.is_floating_point() or values.is_complex() else int(padding)
    return jagged.jagged_to_padded_dense(values, offsets, max_lengths, exact)


def dense_to_jagged(dense: Tensor, offsets: list[Tensor], total: int | None) -> tuple[Tensor, list[Tensor]]:
    values = jagged.dense_to_jagged(dense, offsets, total)
    # The views give backward an unknown total from forward. Outside Dynamo, torch 2.11 cannot take it from a gradient.
    return values if isinstance(values.shape[0], int) else values[None].view(values.shape), offsets


def keyed_jagged_index_select_dim1(values: Tensor, lengths: Tensor, *args: Any) -> Any:
    values = values_of(lengths, values)
    return sparse.keyed_jagged_index_select_dim1(values, lengths, *args[:3], weights_of(values, args[3]), args[4])  # type: ignore[call-arg]


def jagged_index_select(*args: Any) -> list[Tensor]:
    return list(jagged.jagged_index_select(*args))


def jagged_index_select_2d(values: Tensor, indices: Tensor, ends: Tensor, new_ends: Tensor, rows: int | None) -> Tensor:
    return jagged.jagged_index_select(values, F.pad(ends, (1, 0)).diff(), indices, rows)[0]


def jagged_1d_to_truncated_values(values: Tensor, lengths: Tensor, longest: int) -> Tensor:
    return jagged.jagged_slice(values, lengths, torch.zeros_like(lengths), longest)[0]


def masked_select_jagged_1d(values: Tensor, lengths: Tensor, mask: Tensor, check_length: bool | None) -> Any:
    return jagged.masked_select_jagged_1d(values, lengths, mask)


def stacked_jagged_to_dense(values: Tensor, lengths: Tensor, ends: list[int], longest: list[int], padding: int) -> Any:
    if not len(lengths) == len(ends) - 1 == len(longest):
        raise ValueError(
            f"lengths has {len(lengths)} keys, offset_per_key {len(ends)} entries and max_lengths_per_key "
            f"{len(longest)}; give a maximum for each key, and one offset more"
        )
    keys = zip(pairwise(ends), jagged.asynchronous_complete_cumsum(lengths), longest, strict=True)
    return [jagged.jagged_to_padded_dense(values[start:end], offsets, n, padding) for (start, end), offsets, n in keys]


def lengths_range(lengths: Tensor, shape: list[int] | None) -> Tensor:
    offsets = jagged.asynchronous_complete_cumsum(lengths)
    return jagged.offsets_range(offsets[:-1], last_offset(offsets) if shape is None else torch.Size(shape).numel())


def permute_sequence_embeddings(permute: Tensor, lengths: Tensor, embeddings: Tensor) -> Any:
    return sparse.permute_2D_sparse_data(permute, lengths, values_of(lengths, embeddings))[:2]


def block_bucketize(*args: Any) -> Any:
    return sparse.block_bucketize_sparse_features(*args[:6], weights_of(args[1], args[6]), *args[7:])  # type: ignore[call-arg]


def bucketize_for_inference(*args: Any) -> tuple[Tensor | None, ...]:
    *given, _, boundaries, return_bucket_mapping, keep_orig_idx, total_num_blocks, keep_per_feature = args
    given[6] = weights_of(given[1], given[6])
    results, ranks = bucketize(*given, boundaries, keep_orig_idx, total_num_blocks, keep_per_feature)  # type: ignore[call-arg]
    return *results, ranks.to(results[1].dtype) if return_bucket_mapping else None


def bucketize_2d_weights(*args: Any) -> Any:
    return sparse.block_bucketize_sparse_features(*args[:7], *args[8:])  # The weights' shape tells `weights_dim`.


def bounds_check_indices(*args: Any) -> None:
    sparse.bounds_check_indices(*args[:7])  # The others only describe the same batch to FBGEMM's kernels.


def index_select_dim0(input: Tensor, indices: Tensor, *hints: Any) -> Tensor:
    return sparse.group_index_select_dim0([input], [indices])[0]


def all_to_one_device(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    return [tensor.to(device, non_blocking=device.type == "cuda") for tensor in tensors]


def merge_pooled_embeddings(tensors: list[Tensor], uncat_dim_size: int, device: torch.device, cat_dim: int) -> Tensor:
    return torch.cat(all_to_one_device(tensors, device), cat_dim)


def sum_reduce_to_one(tensors: list[Tensor], device: torch.device) -> Tensor:
    first, *others = all_to_one_device(tensors, device)
    return functools.reduce(torch.add, others, first if others else first.clone())


def encode_8bit(input: Tensor) -> Tensor:
    """FBGEMM's CUDA op, unlike its CPU op, pads the codes to a multiple of 4. Decoding gives the padding's columns."""
    packed = quantized.FloatToFused8BitRowwiseQuantized(input)
    width = input.shape[-1]
    if not input.is_cuda or guard_or_false(width % 4 == 0):
        return packed
    codes, header = packed.split([width, 8], -1)
    return torch.cat([codes, packed.new_zeros((*packed.shape[:-1], -width % 4)), header], -1)


def decode_nbit_to(dtype: torch.dtype) -> Op:
    return with_constants(quantized.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf, dtype)


def decode_8bit_to(dtype: torch.dtype) -> Op:
    return with_constants(quantized.Fused8BitRowwiseQuantizedToFloatOrHalf, dtype)
