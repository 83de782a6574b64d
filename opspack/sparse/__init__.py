"""Operators on keyed jagged tensors: the ids of several features, and their pooled embeddings."""

from opspack.sparse.bounds import bounds_check_indices
from opspack.sparse.bucketize import block_bucketize_sparse_features
from opspack.sparse.permute import (
    expand_into_jagged_permute,
    invert_permute,
    keyed_jagged_index_select_dim1,
    permute_1D_sparse_data,
    permute_2D_sparse_data,
    permute_2D_sparse_data_input1D,
)
from opspack.sparse.regroup import permute_pooled_embs, regroup_keyed_tensor
from opspack.sparse.segments import segment_sum_csr
from opspack.sparse.select import batch_index_select_dim0, group_index_select_dim0
from opspack.sparse.unique import jagged_unique_indices

__all__ = [
    "batch_index_select_dim0",
    "block_bucketize_sparse_features",
    "bounds_check_indices",
    "expand_into_jagged_permute",
    "group_index_select_dim0",
    "invert_permute",
    "jagged_unique_indices",
    "keyed_jagged_index_select_dim1",
    "permute_1D_sparse_data",
    "permute_2D_sparse_data",
    "permute_2D_sparse_data_input1D",
    "permute_pooled_embs",
    "regroup_keyed_tensor",
    "segment_sum_csr",
]
