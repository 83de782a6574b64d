"""Defines `torch.ops.fbgemm`, with the schemas in `schemas.txt`.

Each op decomposes into opspack's, which bring the fake kernels and the gradients.
"""

from pathlib import Path
from typing import Any

import torch

from opspack import jagged, quantized, sparse, transfer
from opspack.compat import adapters, errors, hashing, joining, pooled, unsupported, vectors
from opspack.runtime import private

KERNELS: dict[str, adapters.Op] = {
    "asynchronous_complete_cumsum": adapters.cumsum(jagged.asynchronous_complete_cumsum, "complete"),
    "asynchronous_exclusive_cumsum": adapters.cumsum(jagged.asynchronous_exclusive_cumsum, "exclusive"),
    "asynchronous_inclusive_cumsum": adapters.cumsum(jagged.asynchronous_inclusive_cumsum, "inclusive"),
    "offsets_range": jagged.offsets_range,
    "jagged_1d_to_dense": jagged.jagged_1d_to_dense,
    "jagged_2d_to_dense": jagged.jagged_2d_to_dense,
    "jagged_dense_elementwise_add": jagged.jagged_dense_elementwise_add,
    "batched_dense_vec_jagged_2d_mul": jagged.batched_dense_vec_jagged_2d_mul,
    "jagged_jagged_bmm": jagged.jagged_jagged_bmm,
    "jagged_slice": jagged.jagged_slice,
    "asynchronous_batched_complete_cumsum": jagged.asynchronous_complete_cumsum,
    "dense_to_jagged": adapters.dense_to_jagged,
    "jagged_dense_elementwise_add_jagged_output": adapters.with_offsets(
        jagged.jagged_dense_elementwise_add_jagged_output
    ),
    "jagged_dense_dense_elementwise_add_jagged_output": adapters.with_offsets(
        jagged.jagged_dense_dense_elementwise_add_jagged_output
    ),
    "jagged_dense_elementwise_mul": adapters.with_offsets(jagged.jagged_dense_elementwise_mul),
    "jagged_softmax": adapters.with_offsets(jagged.jagged_softmax),
    "jagged_dense_bmm": adapters.with_offsets(jagged.jagged_dense_bmm),
    "jagged_to_padded_dense": adapters.jagged_to_padded_dense,
    "jagged_index_select": adapters.jagged_index_select,
    "jagged_1d_to_truncated_values": adapters.jagged_1d_to_truncated_values,
    "masked_select_jagged_1d": adapters.masked_select_jagged_1d,
    "lengths_range": adapters.lengths_range,
    "jagged_index_select_2d_forward_v2": adapters.jagged_index_select_2d,
    "stacked_jagged_1d_to_dense": adapters.stacked_jagged_to_dense,
    "stacked_jagged_2d_to_dense": adapters.stacked_jagged_to_dense,
    "permute_1D_sparse_data": adapters.permutation(sparse.permute_1D_sparse_data),
    "permute_2D_sparse_data": adapters.permutation(sparse.permute_2D_sparse_data),
    "permute_2D_sparse_data_input1D": adapters.permutation(sparse.permute_2D_sparse_data_input1D, 1),
    "block_bucketize_sparse_features": adapters.block_bucketize,
    "invert_permute": sparse.invert_permute,
    "expand_into_jagged_permute": sparse.expand_into_jagged_permute,
    "segment_sum_csr": adapters.segment_sum_csr,
    "keyed_jagged_index_select_dim1": adapters.keyed_jagged_index_select_dim1,
    "jagged_unique_indices": sparse.jagged_unique_indices,
    "regroup_keyed_tensor": sparse.regroup_keyed_tensor,
    "batch_index_select_dim0": sparse.batch_index_select_dim0,
    "group_index_select_dim0": sparse.group_index_select_dim0,
    "permute_sparse_data": adapters.permutation(sparse.permute_2D_sparse_data),
    "permute_sparse_features": adapters.permutation(sparse.permute_2D_sparse_data),
    "block_bucketize_sparse_features_inference": adapters.bucketize_for_inference,
    "block_bucketize_sparse_features_2d_weights": adapters.bucketize_2d_weights,
    "permute_sequence_embeddings": adapters.permute_sequence_embeddings,
    "bounds_check_indices": adapters.bounds_check_indices,
    "index_select_dim0": adapters.index_select_dim0,
    "all_to_one_device": adapters.all_to_one_device,
    "merge_pooled_embeddings": adapters.merge_pooled_embeddings,
    "sum_reduce_to_one": adapters.sum_reduce_to_one,
    "reorder_batched_ad_lengths": joining.reorder_lengths,
    "reorder_batched_ad_indices": joining.reorder_indices,
    "cat_reorder_batched_ad_indices": joining.cat_reorder_indices,
    "reorder_batched_sequence_embeddings": joining.reorder_embeddings,
    "pack_segments": joining.pack_segments,
    "pack_segments_v2": joining.pack_segments_v2,
    "is_uvm_tensor": lambda tensor: False,
    "kt_regroup_arguments": pooled.kt_regroup_arguments,
    "permute_multi_embedding": pooled.permute_multi_embedding,
    "permute_pooled_embs": pooled.permute_pooled_embs,
    "permute_pooled_embs_split": pooled.permute_pooled_embs,
    "permute_pooled_embs_auto_grad": pooled.permute_pooled_embs,
    "permute_pooled_embs_auto_grad_split": pooled.permute_pooled_embs,
    "permute_duplicate_pooled_embs": pooled.permute_duplicate_pooled_embs,
    "permute_duplicate_pooled_embs_split": pooled.permute_duplicate_pooled_embs,
    "permute_duplicate_pooled_embs_auto_grad": pooled.permute_duplicate_pooled_embs,
    "permute_duplicate_pooled_embs_auto_grad_split": pooled.permute_duplicate_pooled_embs,
    "FloatToFused8BitRowwiseQuantized": adapters.encode_8bit,
    "FloatToFusedNBitRowwiseQuantizedSBHalf": quantized.FloatToFusedNBitRowwiseQuantizedSBHalf,
    "HalfToFused8BitRowwiseQuantized": adapters.encode_8bit,
    "HalfToFusedNBitRowwiseQuantizedSBHalf": quantized.FloatToFusedNBitRowwiseQuantizedSBHalf,
    "FloatOrHalfToFused8BitRowwiseQuantized": adapters.encode_8bit,
    "FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf": quantized.FloatToFusedNBitRowwiseQuantizedSBHalf,
    "Fused8BitRowwiseQuantizedToFloatOrHalf": quantized.Fused8BitRowwiseQuantizedToFloatOrHalf,
    "FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf": quantized.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf,
    "emb_inplace_update": quantized.emb_inplace_update,
    "Fused8BitRowwiseQuantizedToFloat": adapters.decode_8bit_to(torch.float32),
    "FusedNBitRowwiseQuantizedSBHalfToFloat": adapters.decode_nbit_to(torch.float32),
    "Fused8BitRowwiseQuantizedToHalf": adapters.decode_8bit_to(torch.float16),
    "FusedNBitRowwiseQuantizedSBHalfToHalf": adapters.decode_nbit_to(torch.float16),
    "Fused8BitRowwiseQuantizedToBfloat16": adapters.decode_8bit_to(torch.bfloat16),
    "FusedNBitRowwiseQuantizedSBHalfFrontToFloatOrHalf": adapters.with_constants(
        quantized.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf, False
    ),
    "masked_index_put": transfer.masked_index_put_,
    "masked_index_select": transfer.masked_index_select_,
    "create_zch_buffer": hashing.create_zch_buffer,
    "murmur_hash3": hashing.murmur_hash3,
    "zero_collision_hash": hashing.zero_collision_hash,
}

_MISSING = (
    *("init_address_lookup", "prune_embedding_tables", "remap_indices_update_utils"),
    *("new_unified_tensor", "new_managed_tensor"),
)
"""Ops that TorchRec may call. Any other unknown name gets torch's own AttributeError."""

_WAITING = (
    *("dense_to_jagged", "jagged_1d_to_truncated_values", "jagged_index_select", "jagged_slice", "lengths_range"),
    *("jagged_unique_indices", "keyed_jagged_index_select_dim1", "masked_select_jagged_1d", "permute_"),
    *("kt_regroup_arguments", "all_to_one_device", "merge_pooled_embeddings", "sum_reduce_to_one"),
    "zero_collision_hash",
)
"""How the names of the ops start that may wait for the GPU: to learn a size, to read a routing, or to copy.

The compiler judges the ops that they decompose into, so one that is given its size still joins a CUDA graph.
"""


def _adapted(kernel: adapters.Op, schema: torch.FunctionSchema) -> adapters.Op:
    """Gives `kernel` every argument, with the vectors flat.

    The dispatcher leaves out trailing arguments that have the schema's default, which opspack's may not share.
    """
    defaults, places = [argument.default_value for argument in schema.arguments], vectors.places(schema)

    def run(*given: Any) -> Any:
        args = [*given, *defaults[len(given) :]]
        vectors.flatten(args, places)
        return kernel(*args)

    return errors.as_either(run)


def register() -> torch.library.Library:
    library = torch.library.Library("fbgemm", "FRAGMENT")
    for schema in Path(__file__).with_name("schemas.txt").read_text(encoding="utf-8").splitlines():
        waits = [torch.Tag.cudagraph_unsafe] if schema.startswith(_WAITING) else []
        name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *waits))
        library.impl(name, _adapted(KERNELS[name], private.parse_schema(schema)), "CompositeImplicitAutograd")
    for name in _MISSING:
        setattr(torch.ops.fbgemm, name, unsupported.function(f"torch.ops.fbgemm.{name}"))
    return library
