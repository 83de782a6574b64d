"""The distinct ids of each table."""

from torch import Tensor

from opspack.jagged.cumsum import checked_offsets
from opspack.meta import jagged as jagged_meta
from opspack.meta import sparse as meta
from opspack.runtime.operators import operator
from opspack.runtime.tracing import traceable
from opspack.sparse.kernels.unique import find_unique


@operator("sparse_unique_indices", meta.unique_indices, waits=True)
def _unique(table_offsets: Tensor, offsets: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    lengths, new_offsets = meta.unique_bags(table_offsets, offsets, indices)
    offsets = checked_offsets(offsets, indices.shape[0], "offsets", "len(indices)")
    edges = checked_offsets(table_offsets, table_offsets.shape[0] - 1, "hash_size_offsets", "the number of features")
    unique, reverse = find_unique(indices.device, lengths, new_offsets, indices.contiguous(), offsets, edges)
    return lengths, new_offsets, unique, reverse.to(indices.dtype)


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
