"""Sums over segments, and the distinct ids of each table."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opspack.jagged.cumsum import checked_offsets
from opspack.jagged.kernels.offsets import Offsets
from opspack.jagged.reductions import jagged_reduce
from opspack.meta import jagged as jagged_meta
from opspack.meta import sparse as meta
from opspack.runtime.operators import operator
from opspack.runtime.tracing import traceable
from opspack.sparse.kernels.batches import feature_of_ids
from opspack.sparse.kernels.segments import sum_segments

_BOUND = "len(values) / batch_size"


@operator("sparse_sum_integers", meta.sum_integers)
def _sum_integers(values: Tensor, csr_seg: Tensor, batch_size: int) -> Tensor:
    out = meta.sum_integers(values, csr_seg, batch_size)
    offsets = Offsets.of(csr_seg, values.shape[0] // batch_size, "csr_seg", _BOUND)
    sum_segments(out.device, out, values.contiguous(), offsets, batch_size)
    return out


@traceable
def segment_sum_csr(batch_size: int, csr_seg: Tensor, values: Tensor) -> Tensor:
    """The sums of `values[csr_seg[i] * batch_size : csr_seg[i + 1] * batch_size]`, in the dtype of `values`."""
    values = values if values.dim() == 1 else values.reshape(-1)
    if not values.is_floating_point():
        return _sum_integers(values, csr_seg, batch_size)
    meta.count_sums(values, csr_seg, batch_size)
    return jagged_reduce(
        values, checked_offsets(csr_seg, values.shape[0] // batch_size, "csr_seg", _BOUND) * batch_size
    )


@operator("sparse_unique_indices", meta.traced_unique_indices, waits=True)
def _unique(table_offsets: Tensor, offsets: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    lengths, new_offsets, _, reverse = meta.unique_indices(table_offsets, offsets, indices, 0)
    count, bags, features = indices.shape[0], lengths.shape[0], table_offsets.shape[0] - 1
    batch, device = bags // features, indices.device
    offsets = checked_offsets(offsets, count, "offsets", "len(indices)")
    edges = checked_offsets(table_offsets, features, "hash_size_offsets", "the number of features")
    first_bags = F.pad(edges, (1, 0)) * batch  # Run t + 1 is table t. Runs may be empty.
    first_bags = torch.cat([first_bags, first_bags.new_full((1,), bags)])
    runs = feature_of_ids(offsets, first_bags, count).int()

    # Two sorts, where one of id + table start would do for ids within their table, keep any int64 id apart.
    ids, order = indices.sort()
    runs, regrouped = runs[order].sort(stable=True)
    ids, order = ids[regrouped], order[regrouped]
    fresh = torch.ones_like(ids, dtype=torch.bool)
    fresh[1:] = (ids[1:] != ids[:-1]) | (runs[1:] != runs[:-1])
    reverse[order] = (fresh.cumsum(0) - 1).to(reverse.dtype)
    firsts = fresh.nonzero()[:, 0]

    starts = torch.searchsorted(runs[firsts], torch.arange(len(first_bags), device=device, dtype=torch.int32))
    bag = torch.arange(bags, device=device)
    run = (torch.searchsorted(first_bags, bag, right=True) - 1).clamp(0, len(first_bags) - 2)
    distinct, places = starts.diff()[run], first_bags.diff()[run].clamp(min=1)
    lengths.copy_(distinct // places + (bag - first_bags[run] < distinct % places))
    new_offsets.copy_(F.pad(lengths.cumsum(0), (1, 0)) + starts[0])
    return lengths, new_offsets, ids[firsts], reverse


@traceable
def jagged_unique_indices(
    hash_size_cumsum: Tensor, hash_size_offsets: Tensor, offsets: Tensor, indices: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each table's sorted distinct ids, as `(lengths, offsets, unique, reverse)` with `unique[reverse] == indices`.

    Each run of features from one entry of `hash_size_offsets` to the next shares a table, whose distinct ids are spread
    evenly over its bags. Ids may have any value, so only the length of `hash_size_cumsum` matters. The call waits for
    the device.
    """
    entries = jagged_meta.check_ints("hash_size_offsets", hash_size_offsets, indices)
    jagged_meta.check_ints("hash_size_cumsum", hash_size_cumsum, indices)
    meta.check_count("hash_size_cumsum", hash_size_cumsum, entries, "entries of hash_size_offsets")
    return _unique(hash_size_offsets, offsets, indices)
