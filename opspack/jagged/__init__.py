"""Operators on jagged tensors: rows stored back to back in `values`, and cut into segments by `offsets`."""

from opspack.jagged.cumsum import (
    asynchronous_complete_cumsum,
    asynchronous_exclusive_cumsum,
    asynchronous_inclusive_cumsum,
    offsets_range,
)
from opspack.jagged.nested import jagged_to_nested, nested_to_jagged
from opspack.jagged.padding import (
    dense_to_jagged,
    jagged_1d_to_dense,
    jagged_2d_to_dense,
    jagged_dense_dense_elementwise_add_jagged_output,
    jagged_dense_elementwise_add,
    jagged_dense_elementwise_add_jagged_output,
    jagged_dense_elementwise_mul,
    jagged_to_padded_dense,
)
from opspack.jagged.products import jagged_dense_bmm, jagged_jagged_bmm
from opspack.jagged.reductions import batched_dense_vec_jagged_2d_mul, jagged_reduce, jagged_softmax
from opspack.jagged.selection import (
    jagged_concat,
    jagged_index_select,
    jagged_slice,
    jagged_split,
    masked_select_jagged_1d,
)

__all__ = [
    "asynchronous_complete_cumsum",
    "asynchronous_exclusive_cumsum",
    "asynchronous_inclusive_cumsum",
    "batched_dense_vec_jagged_2d_mul",
    "dense_to_jagged",
    "jagged_1d_to_dense",
    "jagged_2d_to_dense",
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
    "masked_select_jagged_1d",
    "nested_to_jagged",
    "offsets_range",
]
