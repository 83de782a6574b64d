"""Pooled lookups whose features differ in batch size.

Each feature is padded with empty bags to the largest batch, so the ordinary kernels serve, forward and backward. One
gather then puts the output in order.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from opspack.jagged.cumsum import checked_offsets
from opspack.meta.jagged import check_ints
from opspack.runtime import private
from opspack.sparse.select import spread, upload
from opspack.tbe.layout import Layout

BatchSizes = Sequence[Sequence[int]]
_NAME = "batch_size_per_feature_per_rank"


@private.called_while_tracing
def _pooled_dims(spec: str) -> tuple[int, ...]:
    layout = Layout.of(spec)
    return layout.feature_dims if layout.pooled else ()


def _check(features: int, batch_sizes: BatchSizes) -> None:
    if not features:
        raise ValueError(f"{_NAME} needs pooling 'sum' or 'mean', got 'none'; pad the features with empty bags instead")
    if isinstance(batch_sizes, Tensor) or not all([isinstance(own, (list, tuple)) for own in batch_sizes]):
        raise TypeError(f"{_NAME} must be a list of ints for each feature, got {batch_sizes!r}; pass nested lists")
    if len(batch_sizes) != features or not all([len(own) == len(batch_sizes[0]) > 0 for own in batch_sizes]):
        raise ValueError(f"{_NAME} is {batch_sizes}; give each of the {features} features a size for every rank")
    for own in batch_sizes:
        for size in own:
            if size < 0:
                raise ValueError(f"{_NAME} has the size {size}; each must be 0 or more")


def padded_offsets(spec: str, indices: Tensor, offsets: Tensor, batch_sizes: BatchSizes) -> Tensor:
    """The offsets of the same ids, with as many bags for each feature as the largest has."""
    _check(len(_pooled_dims(spec)), batch_sizes)
    batches = [sum(own) for own in batch_sizes]
    *firsts, bags = accumulate([0, *batches])
    entries = check_ints("offsets", offsets, indices)
    if entries != bags + 1:
        raise ValueError(f"offsets has {entries} entries, but {_NAME} adds up to {bags} bags; give one more than that")
    offsets = checked_offsets(offsets, indices.shape[0], "offsets", "len(indices)")  # While positions are the caller's.
    first, batch = upload([firsts, batches], offsets.device)[:, :, None]
    samples = torch.arange(max(batches), device=offsets.device)
    return torch.cat([offsets[first + torch.minimum(samples, batch)].view(-1), offsets[-1:]])


def lookup(
    run: Callable[[Tensor, Tensor, Tensor | None], Tensor],
    spec: str,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    batch_sizes: BatchSizes,
) -> Tensor:
    """Looks up with `run`, and flattens: by rank, then by feature, a `[batch_sizes[feature][rank], dim]` block each."""
    if torch.jit.is_tracing():
        raise NotImplementedError(f"torch.jit.trace would freeze {_NAME} and the number of ids; use torch.compile")
    padded = run(indices, padded_offsets(spec, indices, offsets, batch_sizes), per_sample_weights)
    dims = _pooled_dims(spec)
    unit = math.gcd(*dims)  # Rows are gathered in pieces of this many elements.
    widths = [dim // unit for dim in dims]
    *columns, pitch = accumulate([0, *widths])
    blocks, rows = [], [0] * len(dims)
    for rank in range(len(batch_sizes[0])):
        for feature, width in enumerate(widths):
            blocks.append([batch_sizes[feature][rank] * width, width, rows[feature] * pitch + columns[feature]])
            rows[feature] += batch_sizes[feature][rank]
    of_count, of_width, of_start = upload(blocks, padded.device).t()
    block, within = spread(of_count, sum([count for count, _, _ in blocks]))
    own_width = of_width[block]
    pieces = of_start[block] + within + within // own_width * (pitch - own_width)
    return padded.view(padded.shape[0] * pitch, unit).index_select(0, pieces).view(-1)
