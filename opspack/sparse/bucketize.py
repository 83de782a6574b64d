"""Splits jagged ids among the ranks that hold their rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opspack.jagged.arguments import packed
from opspack.meta import jagged as jagged_meta
from opspack.meta import sparse as meta
from opspack.runtime.operators import operator
from opspack.runtime.tracing import traceable
from opspack.sparse.kernels import buckets

Bucketized = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]


@operator("sparse_bucketize", meta.bucketize)
def _bucketize(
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
    tensors = lengths, indices, weights, block_sizes, batch_sizes, boundaries, block_counts, keeps_ids
    result = meta.bucketize(*tensors, world, keeps_all_ids, with_positions, with_places)
    request = buckets.Request._make([*map(packed, tensors), world, keeps_all_ids])
    buckets.bucketize(indices.device, buckets.Result(*result), request)
    return result


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    if not inputs[-1]:
        raise ValueError("weights requires a gradient but with_places is False; pass True, since backward needs them")
    ctx.save_for_backward(output[4])


def _backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    return None, None, grads[2].index_select(0, ctx.saved_tensors[0]), *[None] * 9


_bucketize.register_autograd(_backward, setup_context=_save)


def bucketize(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor | None,
    batch_size_per_feature: Tensor | None,
    block_bucketize_pos: Sequence[Tensor] | None,
    keep_orig_idx: bool,
    total_num_blocks: Tensor | None,
    keep_orig_idx_per_feature: Tensor | None,
) -> tuple[Bucketized, Tensor]:
    """The results of `block_bucketize_sparse_features`, and the int32 rank of each of `indices`."""
    boundaries = None
    if block_bucketize_pos is not None and len(block_bucketize_pos):
        for feature, own in enumerate(block_bucketize_pos):
            jagged_meta.check_ints(f"block_bucketize_pos[{feature}]", own, own)
            meta.check_count(f"block_bucketize_pos[{feature}]", own, my_size + 1, "boundaries of my_size ranks")
        boundaries = torch.cat(list(block_bucketize_pos)).to(indices.device)  # TorchRec may keep them on the host.
    if keep_orig_idx_per_feature is not None:
        keep_orig_idx = False
    with_places = sequence or (weights is not None and weights.requires_grad)
    per_feature = block_sizes, batch_size_per_feature, boundaries, total_num_blocks, keep_orig_idx_per_feature
    options = my_size, keep_orig_idx, bucketize_pos, with_places
    lengths, ids, moved, positions, places, ranks = _bucketize(
        lengths if lengths.dim() == 1 else lengths.reshape(-1), indices, weights, *per_feature, *options
    )
    optional = None if weights is None else moved, positions if bucketize_pos else None, places if sequence else None
    return (lengths, ids, *optional), ranks


@traceable
def block_bucketize_sparse_features(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor | None = None,
    batch_size_per_feature: Tensor | None = None,
    max_B: int = -1,
    block_bucketize_pos: Sequence[Tensor] | None = None,
    keep_orig_idx: bool = False,
    total_num_blocks: Tensor | None = None,
    keep_orig_idx_per_feature: Tensor | None = None,
) -> Bucketized:
    """Splits each bag among `my_size` ranks, each of which holds a block of `block_sizes[f]` rows of feature f's table.

    Returns the lengths, flat from `[my_size, features, batch]`; the ids, counted from the start of their rank's rows;
    the weights; with `bucketize_pos`, where in its bag each id was; and with `sequence`, where each input went. Ids
    keep their order within a bag. `max_B` is not needed. docs/sparse.md has the other arguments.
    """
    given = lengths, indices, bucketize_pos, sequence, block_sizes, my_size, weights, batch_size_per_feature
    return bucketize(*given, block_bucketize_pos, keep_orig_idx, total_num_blocks, keep_orig_idx_per_feature)[0]
