"""FBGEMM reads most vectors through a bare pointer, so programs pass them in any shape. Here they are flattened."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from opspack.runtime import private

_VECTORS = {
    *("lengths", "x_lengths", "start", "offsets", "x_offsets", "a_offsets", "input_offset", "input_offsets"),
    *("output_offset", "output_offsets", "csr_seg", "indices", "indices_group", "inputs", "permute", "mask", "count"),
    *("rows_per_table", "warning", "B_offsets", "hash_size_cumsum", "hash_size_offsets", "block_sizes"),
    *("batch_size_per_feature", "block_bucketize_pos", "total_num_blocks", "keep_orig_idx_per_feature"),
    *("offset_dim_list", "permute_list", "in_shapes", "out_shapes", "dev_weights", "uvm_weights"),
    *("weights_placements", "weights_offsets", "weights_tys", "D_offsets", "update_weights", "update_table_indices"),
    *("update_row_indices", "update_offsets", "lxu_cache_locations", "batch_offsets", "cat_ad_lengths"),
    *("cat_ad_offsets", "cat_ad_indices", "reordered_cat_ad_offsets", "cat_sequence_embeddings_offsets"),
    "reordered_cat_sequence_embeddings_offsets",
}
"""Arguments that are vectors, but for the `lengths` of the ops in `_BY_KEY`."""

_BY_KEY = (
    *("permute_2D_sparse_data", "permute_sparse_data", "permute_sparse_features", "permute_sequence_embeddings"),
    *("stacked_jagged_1d_to_dense", "stacked_jagged_2d_to_dense"),
)

_OTHER_VECTORS = {"lengths_range": "t_in", "bounds_check_indices": "weights"}


def flat(value: Any) -> Any:
    """A tensor as a vector. Anything else is left for the checks of whatever gets it."""
    return value.reshape(-1) if isinstance(value, Tensor) and value.dim() != 1 else value


def places(schema: torch.FunctionSchema) -> list[tuple[int, bool]]:
    """The position of each of an op's vectors, and whether the op writes to it."""
    op = schema.name.rpartition("::")[2]
    names = {*_VECTORS, _OTHER_VECTORS.get(op)} - ({"lengths"} if op in _BY_KEY else set())
    if op == "permute_sparse_features":  # Its `indices` are what the other permutations call `values`.
        names -= {"indices"}
    return [
        (at, argument.alias_info is not None)
        for at, argument in enumerate(schema.arguments)
        if argument.name in names and "Tensor" in str(argument.type)
    ]


def flatten(args: list[Any], places: Sequence[tuple[int, bool]]) -> None:
    for at, is_written in places:
        value = args[at]
        if isinstance(value, list):
            args[at] = [flat(own) for own in value]
        elif value is not None and value.dim() != 1 and (not is_written or value.is_contiguous()):
            args[at] = value.reshape(-1)  # A copy would lose what is written, so the op refuses such a tensor.


def weights_of(ids: Tensor, weights: Tensor | None) -> Tensor | None:
    """`weights` with a row for each of `ids`, if it has one element for each in some other shape."""
    if weights is None or weights.dim() < 2 or guard_or_false(weights.shape[0] == ids.shape[0]):
        return weights
    return flat(weights) if guard_or_false(weights.numel() == ids.shape[0]) else weights


def is_readable(tensor: Tensor) -> bool:
    """Whether it has values, as it has not while a graph is traced."""
    return type(tensor) is Tensor and not tensor.is_meta and not private.is_functional(tensor)


def values_of(lengths: Tensor, values: Tensor) -> Tensor:
    """`values` flat, unless `lengths` count its rows. For a matrix it waits for the device to tell.

    A graph cannot wait, and takes only a single row of integers as flat. Too few rows are then an error.
    """
    if values.dim() < 2 or guard_or_false(values.shape[0] == values.numel()):
        return flat(values)
    if is_readable(lengths) and not (lengths.is_cuda and torch.cuda.is_current_stream_capturing()):
        return flat(values) if lengths.sum() > values.shape[0] else values
    return flat(values) if not values.is_floating_point() and guard_or_false(values.shape[0] == 1) else values
