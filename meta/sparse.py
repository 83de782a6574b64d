"""Fake kernels of the keyed-jagged ops."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opspack.meta.jagged import FLOATS, INTEGERS, check_device, check_ints, check_offsets, check_values, require
from opspack.sparse.routing import Routing

MAX_RANKS = 2**20


def check_count(name: str, tensor: Tensor, count: int, what: str) -> None:
    size = check_values(name, tensor)
    require(size == count, lambda: f"{name} has {size} entries; give one for each of the {count} {what}")


def check_lengths(lengths: Tensor, dims: int, like: Tensor) -> None:
    if lengths.dtype not in INTEGERS:
        raise TypeError(f"lengths has dtype {lengths.dtype}; convert it to int32 or int64")
    if lengths.dim() != dims:
        shape = "[keys, batch]" if dims == 2 else "[segments]"
        raise ValueError(f"lengths has shape {list(lengths.shape)}; view it as {shape}")
    check_device("lengths", lengths, like)


def check_weights(weights: Tensor | None, values: Tensor) -> None:
    if weights is not None:
        check_device("weights", weights, values)
        check_count("weights", weights, values.shape[0], "values")


def count_features(offsets: Tensor, features: int, like: Tensor) -> int:
    """Checks that `offsets` gives each feature one number of bags, and returns that number."""
    bags = check_offsets("offsets", offsets, like)
    require(features >= 1, lambda: "there are no features; give at least one")
    require(bags % features == 0, lambda: f"offsets has {bags + 1} entries, but needs {features} features x batch + 1")
    return bags // features


def scan_permuted(permute: Tensor, lengths: Tensor, rows: int, name: str) -> tuple[Tensor, Tensor, Tensor]:
    check_lengths(lengths, 2 if lengths.dim() > 1 else 1, lengths)
    selected = check_ints(name, permute, lengths)
    source = lengths.new_empty(lengths.shape[0] + 1, dtype=torch.int64)
    return source, source.new_empty(selected + 1), lengths.new_empty((selected, *lengths.shape[1:]))


def checked_indices(indices: Tensor, limits: Tensor | None, lowest: int, limit: int, name: str, bound: str) -> Tensor:
    count = check_ints(name, indices, indices)
    if limits is not None:
        check_ints("limits", limits, indices)
        check_count("limits", limits, count, "indices")
    return indices.new_empty(count, dtype=torch.int64)


def gather(values: Tensor, starts: Tensor, offsets: Tensor | None, rows: int, transposed: bool) -> Tensor:
    given = check_values("values", values)
    check_ints("starts", starts, values)
    if transposed and values.dtype.to_real() not in FLOATS:
        raise TypeError(f"gradients of dtype {values.dtype} cannot be summed; convert the input to a wider float")
    if offsets is None:
        check_count("starts", starts, given if transposed else rows, "rows")
    else:
        check_count("starts", starts, check_offsets("offsets", offsets, values), "segments")
    require(rows >= 0, lambda: f"rows is {rows}; it must be 0 or more")
    return values.new_empty((rows, *values.shape[1:]))


def no_rows(name: str, count: int) -> str:
    return f"{name} has no rows, but {count} are to be selected from it; give it rows, or select none"


def _selected(number: int, source: Tensor, indices: Tensor, like: Tensor) -> Tensor:
    name = f"input_group[{number}]"
    check_device(name, source, like)
    rows, count = check_values(name, source), check_ints(f"indices_group[{number}]", indices, source)
    require((rows > 0) | (count == 0), lambda: no_rows(name, count))
    return source.new_empty((count, *source.shape[1:]))


def select_rows(inputs: list[Tensor], indices: list[Tensor], first: int) -> list[Tensor]:
    pairs = enumerate(zip(inputs, indices, strict=True))
    outputs = [_selected(first + number, *pair, inputs[0]) for number, pair in pairs]
    return [*outputs, indices[0].new_empty(sum([own.shape[0] for own in indices]), dtype=torch.int64)]


def select_flat(inputs: Tensor, indices: Tensor, table: Tensor, units: int, by_sample: bool) -> tuple[Tensor, Tensor]:
    count = check_ints("indices", indices, inputs)
    check_device("table", table, inputs)
    if inputs.dim() != 2 or table.dim() != 2 or table.dtype != torch.int64:
        raise TypeError("inputs must be a matrix, and table one of int64; call batch_index_select_dim0")
    require(table.shape[0] >= 1, lambda: "table is empty; give a row for each matrix, and at least one")
    require(table.shape[1] == 6, lambda: f"table has {table.shape[1]} columns; give 6")
    require(units >= 0, lambda: f"units is {units}; it must be 0 or more")
    return inputs.new_empty((units, inputs.shape[1])), indices.new_empty(count, dtype=torch.int64)


def invert_permute(permute: Tensor) -> Tensor:
    return permute.new_empty(check_ints("permute", permute, permute))


def expand_permute(permute: Tensor, input_offset: Tensor, output_offset: Tensor, output_size: int) -> Tensor:
    selected = check_ints("permute", permute, permute)
    check_offsets("input_offset", input_offset, permute)
    segments = check_offsets("output_offset", output_offset, permute)
    require(segments == selected, lambda: f"output_offset has {segments + 1} entries; give len(permute) + 1")
    require(output_size >= 0, lambda: f"output_size is {output_size}; it must be 0 or more")
    return input_offset.new_empty(output_size)


def count_sums(values: Tensor, csr_seg: Tensor, batch_size: int) -> int:
    require(batch_size >= 1, lambda: f"batch_size is {batch_size}; it must be 1 or more")
    return check_offsets("csr_seg", csr_seg, values)


def sum_integers(values: Tensor, csr_seg: Tensor, batch_size: int) -> Tensor:
    check_ints("values", values, values)
    return values.new_empty(count_sums(values, csr_seg, batch_size))


def bucketize(
    lengths: Tensor,
    indices: Tensor,
    weights: Tensor | None,
    block_sizes: Tensor,
    batch_sizes: Tensor | None,
    boundaries: Tensor | None,
    block_counts: Tensor | None,
    keeps_ids: Tensor | None,
    world: int,
    keeps_all_ids: bool,
    with_positions: bool,
    with_places: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The new lengths, ids, weights and positions, then each old id's place and rank. What is not wanted is empty."""
    count, bags = check_ints("indices", indices, indices), check_ints("lengths", lengths, indices)
    features = check_ints("block_sizes", block_sizes, indices)
    check_weights(weights, indices)
    require(world >= 1, lambda: f"my_size is {world}; it must be 1 or more")
    require(world <= MAX_RANKS, lambda: f"my_size is {world}; it must be {MAX_RANKS} or less")
    require(features >= 1, lambda: "block_sizes is empty; give a size for each feature")
    if batch_sizes is None:
        require(
            bags % features == 0,
            lambda: (
                f"lengths has {bags} entries, which {features} features of block_sizes cannot share equally; "
                "give features x batch, or pass batch_size_per_feature"
            ),
        )
    for name, ints in ("batch_size_per_feature", batch_sizes), ("total_num_blocks", block_counts):
        if ints is not None:
            check_ints(name, ints, indices)
            check_count(name, ints, features, "features in block_sizes")
    if boundaries is not None:
        check_ints("block_bucketize_pos", boundaries, indices)
        check_count("block_bucketize_pos", boundaries, features * (world + 1), "features x (my_size + 1) boundaries")
    if keeps_ids is not None:
        if keeps_ids.dtype != torch.bool or keeps_ids.dim() != 1:
            raise TypeError(
                f"keep_orig_idx_per_feature is {keeps_ids.dtype} of shape {list(keeps_ids.shape)}; pass a bool vector"
            )
        check_device("keep_orig_idx_per_feature", keeps_ids, indices)
        check_count("keep_orig_idx_per_feature", keeps_ids, features, "features in block_sizes")
    return (
        lengths.new_empty(world * bags),
        indices.new_empty(count),
        indices.new_empty(0) if weights is None else weights.new_empty(weights.shape),
        indices.new_empty(count if with_positions else 0),
        indices.new_empty(count if with_places else 0),
        indices.new_empty(count, dtype=torch.int32),
    )


def regroup(inputs: Sequence[Tensor], plan: str, transposed: bool) -> list[Tensor]:
    routing = Routing.of(plan, transposed)
    check_pooled(inputs, routing.input_widths)
    return [inputs[0].new_empty((inputs[0].shape[0], width)) for width in routing.output_widths]


def check_pooled(inputs: Sequence[Tensor], widths: Sequence[int]) -> None:
    if len(inputs) != len(widths) or not inputs:
        raise ValueError(
            f"pooled_embs has {len(inputs)} tensors, but the keys are for {len(widths)}; "
            "give one for each list of keys, and at least one"
        )
    for number, (tensor, width) in enumerate(zip(inputs, widths, strict=True)):
        _check_matrix(f"pooled_embs[{number}]", tensor, width, inputs[0])


def _check_matrix(name: str, tensor: Tensor, width: int, first: Tensor) -> None:
    check_device(name, tensor, first)
    if tensor.dtype != first.dtype:
        raise TypeError(f"{name} has dtype {tensor.dtype} but pooled_embs[0] has {first.dtype}; convert one of them")

    def mismatch() -> str:
        return f"{name} has shape {list(tensor.shape)}; it must be [batch, {width}], with one batch for all tensors"

    require(tensor.dim() == 2, mismatch)
    require(tensor.shape[0] == first.shape[0], mismatch)
    require(tensor.shape[1] == width, mismatch)


def unique_bags(table_offsets: Tensor, offsets: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The new lengths and offsets, whose sizes do not depend on the data."""
    check_ints("indices", indices, indices)
    count_features(offsets, check_offsets("hash_size_offsets", table_offsets, indices), indices)
    return offsets.new_empty(offsets.shape[0] - 1), offsets.new_empty(offsets.shape[0])


def unique_indices(table_offsets: Tensor, offsets: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    lengths, new_offsets = unique_bags(table_offsets, offsets, indices)
    unique = indices.new_empty(torch.library.get_ctx().new_dynamic_size())
    return lengths, new_offsets, unique, indices.new_empty(indices.shape[0])


def bounds_check(
    rows_per_table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    check_mode: int,
    warning: Tensor,
    batch_offsets: Tensor | None,
) -> None:
    check_ints("indices", indices, indices)
    features = check_ints("rows_per_table", rows_per_table, indices)
    if not 0 <= check_mode <= 6:
        raise ValueError(f"bounds_check_mode is {check_mode}; use 0 (raise), 1 (warn), 2 (ignore) or 3 (no check)")
    check_ints("warning", warning, indices)
    check_count("warning", warning, 1, "counters")
    if batch_offsets is None:
        count_features(offsets, features, indices)
    else:
        check_offsets("offsets", offsets, indices)
        entries = check_ints("B_offsets", batch_offsets, indices)
        require(entries == features + 1, lambda: f"B_offsets has {entries} entries; give {features} features + 1")
        require(features >= 1, lambda: "rows_per_table is empty; give the rows of each feature's table")
