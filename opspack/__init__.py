"""Fast operators for recommendation models, native to `torch.compile`."""

from opspack import _checkout  # noqa: F401  (first: it makes opspack.meta importable)

# isort: split
from opspack import compat, optim
from opspack.attention import jagged_attention
from opspack.capture import graphed
from opspack.distributed import replicate
from opspack.jagged import (
    asynchronous_complete_cumsum,
    asynchronous_exclusive_cumsum,
    asynchronous_inclusive_cumsum,
    batched_dense_vec_jagged_2d_mul,
    dense_to_jagged,
    jagged_1d_to_dense,
    jagged_2d_to_dense,
    jagged_concat,
    jagged_dense_bmm,
    jagged_dense_dense_elementwise_add_jagged_output,
    jagged_dense_elementwise_add,
    jagged_dense_elementwise_add_jagged_output,
    jagged_dense_elementwise_mul,
    jagged_index_select,
    jagged_jagged_bmm,
    jagged_reduce,
    jagged_slice,
    jagged_softmax,
    jagged_split,
    jagged_to_nested,
    jagged_to_padded_dense,
    masked_select_jagged_1d,
    nested_to_jagged,
    offsets_range,
)
from opspack.jagged.batch import Jagged
from opspack.optim.warm_start import warm_start
from opspack.quantized import (
    Delta,
    FloatToFused8BitRowwiseQuantized,
    FloatToFusedNBitRowwiseQuantizedSBHalf,
    Fused8BitRowwiseQuantizedToFloatOrHalf,
    FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf,
    QuantizedTableBatchedEmbedding,
    RowTracker,
    emb_inplace_update,
    quantize,
)
from opspack.runtime.compile_caches import tag_with_sources as _tag_with_sources
from opspack.runtime.faults import check
from opspack.serving import package
from opspack.sparse import (
    batch_index_select_dim0,
    block_bucketize_sparse_features,
    bounds_check_indices,
    expand_into_jagged_permute,
    group_index_select_dim0,
    invert_permute,
    jagged_unique_indices,
    keyed_jagged_index_select_dim1,
    permute_1D_sparse_data,
    permute_2D_sparse_data,
    permute_2D_sparse_data_input1D,
    permute_pooled_embs,
    regroup_keyed_tensor,
    segment_sum_csr,
)
from opspack.tbe.embedding_dict import EmbeddingDict
from opspack.tbe.features import Feature
from opspack.tbe.gradient import RowGradient
from opspack.tbe.layout import DynamicTable, Table
from opspack.tbe.module import TableBatchedEmbedding
from opspack.transfer import (
    HostDeviceBufferPair,
    masked_index_put,
    masked_index_put_,
    masked_index_select,
    masked_index_select_,
)

__version__ = "0.2.0"

_tag_with_sources()

__all__ = [
    "Delta",
    "DynamicTable",
    "EmbeddingDict",
    "Feature",
    "FloatToFused8BitRowwiseQuantized",
    "FloatToFusedNBitRowwiseQuantizedSBHalf",
    "Fused8BitRowwiseQuantizedToFloatOrHalf",
    "FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf",
    "HostDeviceBufferPair",
    "Jagged",
    "QuantizedTableBatchedEmbedding",
    "RowGradient",
    "RowTracker",
    "Table",
    "TableBatchedEmbedding",
    "asynchronous_complete_cumsum",
    "asynchronous_exclusive_cumsum",
    "asynchronous_inclusive_cumsum",
    "batch_index_select_dim0",
    "batched_dense_vec_jagged_2d_mul",
    "block_bucketize_sparse_features",
    "bounds_check_indices",
    "check",
    "compat",
    "dense_to_jagged",
    "emb_inplace_update",
    "expand_into_jagged_permute",
    "graphed",
    "group_index_select_dim0",
    "invert_permute",
    "jagged_1d_to_dense",
    "jagged_2d_to_dense",
    "jagged_attention",
    "jagged_concat",
    "jagged_dense_bmm",
    "jagged_dense_dense_elementwise_add_jagged_output",
    "jagged_dense_elementwise_add",
    "jagged_dense_elementwise_add_jagged_output",
    "jagged_dense_elementwise_mul",
    "jagged_index_select",
    "jagged_jagged_bmm",
    "jagged_reduce",
    "jagged_slice",
    "jagged_softmax",
    "jagged_split",
    "jagged_to_nested",
    "jagged_to_padded_dense",
    "jagged_unique_indices",
    "keyed_jagged_index_select_dim1",
    "masked_index_put",
    "masked_index_put_",
    "masked_index_select",
    "masked_index_select_",
    "masked_select_jagged_1d",
    "nested_to_jagged",
    "offsets_range",
    "optim",
    "package",
    "permute_1D_sparse_data",
    "permute_2D_sparse_data",
    "permute_2D_sparse_data_input1D",
    "permute_pooled_embs",
    "quantize",
    "regroup_keyed_tensor",
    "replicate",
    "segment_sum_csr",
    "warm_start",
]
