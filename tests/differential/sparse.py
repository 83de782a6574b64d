"""Draws for the keyed-jagged ops."""

from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch

import opspack
from tests.differential.draws import FLOATS, quarters
from tests.differential.harness import Call, differentiated
from tests.sparse.cases import offsets_of


class _Keyed(NamedTuple):
    keys: int
    batch: int
    lengths: torch.Tensor  # Flat.
    offsets: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor | None


def _keyed(draw, least_keys=0, rows=1000, spare=True):
    """`spare` allows ids after the last bag."""
    keys = draw.size(40, least_keys)
    batch = draw.size(draw.budget // 8 // max(keys, 1))
    lengths = draw.split(draw.size(draw.budget // 4), keys * batch).to(draw.offset_dtype)
    count = int(lengths.sum()) + (draw.size(50) if spare and draw.chance(0.2) else 0)
    weights = quarters(count, dtype=draw.option("dtype", FLOATS)) if draw.chance() else None
    return _Keyed(keys, batch, lengths, offsets_of(lengths).to(draw.offset_dtype), draw.ids(rows, count), weights)


def _picks(draw, sizes):
    """Picks among segments of `sizes`: a permutation, or with repeats. Also the rows that they select."""
    count = len(sizes)
    picks = torch.randperm(count) if draw.chance() else draw.ids(count, draw.size(2 * count)).long()
    picks = picks[sizes[picks].cumsum(0) <= draw.budget]
    return picks.to(draw.index_dtype), int(sizes[picks].sum())


def _permute(function, draw):
    k = _keyed(draw)
    by_key = k.lengths.view(k.keys, k.batch)
    picks, total = _picks(draw, k.lengths if function is opspack.permute_1D_sparse_data else by_key.sum(1))
    draw.spoil(picks, k.lengths, edges=[k.keys, len(k.lengths)])
    lengths = by_key if function is opspack.permute_2D_sparse_data else k.lengths
    stride = [k.batch] if function is opspack.permute_2D_sparse_data_input1D else []
    return differentiated(function, picks, lengths, k.ids, *stride, k.weights, draw.hint(total))


def _select_samples(draw):
    k = _keyed(draw, 1)
    samples, total = _picks(draw, k.lengths.view(k.keys, k.batch).sum(0))
    draw.spoil(samples, k.lengths, k.offsets, edges=[k.batch, len(k.ids) + 1])
    arguments = k.ids, k.lengths, k.offsets, samples, k.batch, k.weights, draw.hint(total)
    return differentiated(opspack.keyed_jagged_index_select_dim1, *arguments)


def _invert(draw):
    permute = torch.randperm(draw.size(draw.budget), dtype=draw.index_dtype)
    draw.spoil(permute)
    return differentiated(opspack.invert_permute, permute)


def _expand(draw):
    k = _keyed(draw)
    picks, total = _picks(draw, k.lengths)
    targets = offsets_of(k.lengths[picks]).to(draw.offset_dtype)
    draw.spoil(picks, k.offsets, targets, edges=[len(k.lengths), total + 1])
    return differentiated(opspack.expand_into_jagged_permute, picks, k.offsets, targets, total + draw.choice([0, 0, 9]))


def _segment_sum(draw):
    batch = draw.size(64, 1)
    lengths = draw.split(draw.size(draw.budget // batch), draw.size(draw.budget // 8))
    offsets = offsets_of(lengths).to(draw.offset_dtype)
    count = int(offsets[-1]) * batch + draw.choice([0, 0, 5])
    values = quarters(count, dtype=draw.option("dtype", FLOATS)) if draw.chance() else draw.ids(1000, count)
    draw.spoil(offsets, edges=[count // batch + 1])
    return differentiated(opspack.segment_sum_csr, batch, offsets, values)


def _bucketize(draw):
    k = _keyed(draw, 1, rows=draw.choice([50, 5000, 2**31 - 1]), spare=False)
    world = draw.size(min(300, draw.budget // max(len(k.lengths), 1)), 1)

    def per_feature(low, high):
        return torch.randint(low, high, (k.keys,), dtype=draw.index_dtype)

    sizes = per_feature(0, draw.choice([3, 100, 2**24]))
    batches = draw.split(len(k.lengths), k.keys).to(draw.offset_dtype) if draw.chance(0.3) else None
    blocks = per_feature(1, 5) * world if draw.chance(0.3) else None
    boundaries = [offsets_of(draw.split(4000, world)).to(draw.index_dtype) for _ in sizes] if draw.chance(0.3) else None
    keeps = torch.rand(k.keys) < 0.5 if draw.chance(0.2) else None
    draw.spoil(k.lengths, k.lengths, k.ids, sizes, batches, blocks)
    arguments = k.lengths, k.ids, draw.chance(), draw.chance(), sizes, world, k.weights, batches, -1, boundaries
    return differentiated(opspack.block_bucketize_sparse_features, *arguments, draw.chance(0.2), blocks, keeps)


def _bounds_check(draw):
    k, mode = _keyed(draw, 1, spare=False), draw.randrange(4)
    rows = torch.randint(1000, 1003, (k.keys,))
    first_bags = offsets_of(draw.split(len(k.lengths), k.keys)).int() if draw.chance(0.3) else None
    draw.spoil(k.ids, k.ids, k.offsets, rows, first_bags, edges=[1000, 1002, len(k.ids) + 1])

    def run(side):
        own_rows, *written = side.put([rows, k.ids, k.offsets, torch.zeros(1, dtype=torch.int64)])
        opspack.bounds_check_indices(own_rows, *written[:2], mode, written[2], *side.put([k.weights, first_bags]))
        return written

    return Call(run)


def _unique(draw):
    k = _keyed(draw, 1, rows=draw.choice([5, 1000]), spare=False)
    tables = offsets_of(draw.split(k.keys, k.keys)).to(draw.index_dtype)
    draw.spoil(k.offsets, k.ids, tables, edges=[len(k.ids) + 1])
    return differentiated(opspack.jagged_unique_indices, torch.arange(k.keys + 1) * 1000, tables, k.offsets, k.ids)


def _pooled(draw, counts):
    """For each of `counts`, the widths of that many blocks and a tensor of them."""
    widths = [[draw.width(70) if draw.chance(0.9) else 0 for _ in range(count)] for count in counts]
    batch = draw.size(draw.budget // max(sum(map(sum, widths)), 1))
    return widths, [quarters(batch, sum(own), dtype=draw.option("dtype", FLOATS)) for own in widths]


def _regroup(draw):
    widths, pooled = _pooled(draw, [draw.size(4, 1) for _ in range(draw.size(20, 1))])
    keys = [[f"{tensor} {block}" for block in range(len(own))] for tensor, own in enumerate(widths)]
    names = [key for own in keys for key in own]
    groups = [draw.choices(names, k=draw.size(len(names))) for _ in range(draw.size(3, 1))]
    if draw.malformed:
        draw.choice(widths)[0] += draw.choice([-1, 1, -100, 2**31, 2**32])
    return differentiated(opspack.regroup_keyed_tensor, pooled, keys, widths, groups)


def _permute_pooled(draw):
    (widths,), (pooled,) = _pooled(draw, [draw.size(30, 1)])
    starts, picks = torch.tensor([*accumulate(widths, initial=0)]), torch.randperm(len(widths))
    draw.spoil(starts, picks)
    return differentiated(opspack.permute_pooled_embs, pooled, starts.tolist(), picks.tolist())


def _matrices(draw, same_count):
    """Matrices, and picks of their rows."""
    number = draw.size(6, 1)
    widths = [draw.width(70) for _ in range(number)]
    most = draw.budget // sum(widths)
    matrices = [quarters(draw.size(most, 1), width, dtype=draw.option("dtype", FLOATS)) for width in widths]
    counts = [draw.size(most)] * number if same_count else [draw.size(most) for _ in widths]
    picks = [draw.ids(len(matrix), count) for matrix, count in zip(matrices, counts, strict=True)]
    draw.spoil(*picks, edges=[len(matrix) for matrix in matrices])
    return matrices, picks


def _group_select(draw):
    return differentiated(opspack.group_index_select_dim0, *_matrices(draw, False))


def _batch_select(draw):
    by_sample = draw.chance()
    matrices, picks = _matrices(draw, by_sample)
    flat, sizes = torch.cat([matrix.flatten() for matrix in matrices]), zip(*(m.shape for m in matrices), strict=True)
    arguments = flat, torch.cat(picks), [*map(len, picks)], *map(list, sizes), by_sample
    return differentiated(opspack.batch_index_select_dim0, *arguments)


_PERMUTES = opspack.permute_1D_sparse_data, opspack.permute_2D_sparse_data, opspack.permute_2D_sparse_data_input1D
CASES = {
    **{function.__name__: partial(_permute, function) for function in _PERMUTES},
    "keyed_jagged_index_select_dim1": _select_samples,
    "invert_permute": _invert,
    "expand_into_jagged_permute": _expand,
    "segment_sum_csr": _segment_sum,
    "block_bucketize_sparse_features": _bucketize,
    "bounds_check_indices": _bounds_check,
    "jagged_unique_indices": _unique,
    "regroup_keyed_tensor": _regroup,
    "permute_pooled_embs": _permute_pooled,
    "group_index_select_dim0": _group_select,
    "batch_index_select_dim0": _batch_select,
}
