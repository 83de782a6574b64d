"""Snapshots of what programs may depend on. A release may add lines to them, and never changes or removes one.

`EXPECTTEST_ACCEPT=1 pytest tests/test_public.py` rewrites them.
"""

import importlib
import inspect

import torch
from expecttest import assert_expected_inline

import opspack
from opspack.tbe.base import TableModule


def describe(name, function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return f"{name}{inspect.Signature([p for p in parameters if p.name != 'self'])}"


def public(module):
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from (f"{name}.{line}" for line in public(value))
            continue
        yield name if value is opspack.RowGradient else describe(name, value)
        bases = [base for base in getattr(value, "__mro__", ()) if base is value or base is TableModule]
        for member in sorted({member for base in bases for member in vars(base)}):
            if not member.startswith("_") and member != "extra_repr":
                found = getattr(value, member)
                yield describe(f"{name}.{member}", found) if callable(found) else f"{name}.{member}"


def test_functions_and_classes():
    assert_expected_inline(
        "\n".join(public(opspack)),
        """\
Delta(since, sequence, modules, dense)
Delta.load(path)
Delta.save(path)
DynamicTable(name, rows, dim, *, init=None, lr_scale=1.0, trainable=True, eviction='lru', ttl=None, min_count=1, init_scale=0.01, seed=0)
DynamicTable.eviction
DynamicTable.init_scale
DynamicTable.min_count
DynamicTable.seed
DynamicTable.ttl
EmbeddingDict(tables, features, *, kernel='auto', bounds='raise', dtype=torch.float32, output_dtype=None, device=None, location='device', cache_rows=None)
EmbeddingDict.cache_stats()
EmbeddingDict.dot(name, queries, ids)
EmbeddingDict.entries(name)
EmbeddingDict.features
EmbeddingDict.flush()
EmbeddingDict.forward(batch)
EmbeddingDict.from_modules(modules, **options)
EmbeddingDict.id_stats(name)
EmbeddingDict.lookup(name, ids)
EmbeddingDict.matrix(name)
EmbeddingDict.prefetch(batch)
EmbeddingDict.register_parameter(name, param)
EmbeddingDict.reset_parameters()
EmbeddingDict.reset_rows(name, ids, optimizer=None)
EmbeddingDict.table(name)
EmbeddingDict.tables
Feature(table, pooling='sum', padding_idx=None)
Feature.padding_idx
Feature.pooling
FloatToFused8BitRowwiseQuantized(input)
FloatToFusedNBitRowwiseQuantizedSBHalf(input, bit_rate, scale_bias_last=True)
Fused8BitRowwiseQuantizedToFloatOrHalf(input, output_dtype=0, scale_bias_last=True, quant_padding_float_type=True)
FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(input, bit_rate, output_dtype=0, scale_bias_last=True)
HostDeviceBufferPair(shape, dtype=torch.float32, fill=0, device=None)
HostDeviceBufferPair.dev
HostDeviceBufferPair.fill_random_(low=0, high=None, generator=None)
HostDeviceBufferPair.from_file(path, shape, dtype=torch.float32, device=None)
HostDeviceBufferPair.from_tensor(tensor, device=None)
HostDeviceBufferPair.host
HostDeviceBufferPair.load(path)
HostDeviceBufferPair.save(path)
HostDeviceBufferPair.sync_to_device(rows=None, non_blocking=False)
HostDeviceBufferPair.sync_to_host(rows=None, non_blocking=False)
HostDeviceBufferPair.wait()
Jagged(values, offsets, weights=None)
Jagged.offsets
Jagged.values
Jagged.weights
QuantizedTableBatchedEmbedding(tables, formats, feature_table_map=None, pooling='sum', bounds='raise', output_dtype=torch.float32, device=None, *, row_alignment=4)
QuantizedTableBatchedEmbedding.dequantize(name, dtype=torch.float32)
QuantizedTableBatchedEmbedding.dot(name, queries, ids)
QuantizedTableBatchedEmbedding.entries(name)
QuantizedTableBatchedEmbedding.formats
QuantizedTableBatchedEmbedding.forward(indices, offsets, per_sample_weights=None)
QuantizedTableBatchedEmbedding.from_float(module, formats, **options)
QuantizedTableBatchedEmbedding.from_state_dict(state_dict, prefix='', **options)
QuantizedTableBatchedEmbedding.load_packed(name, packed)
QuantizedTableBatchedEmbedding.lookup(name, ids)
QuantizedTableBatchedEmbedding.matrix(name)
QuantizedTableBatchedEmbedding.sequence
QuantizedTableBatchedEmbedding.table(name)
QuantizedTableBatchedEmbedding.tables
QuantizedTableBatchedEmbedding.update_packed_rows(name, rows, packed, ids=None)
QuantizedTableBatchedEmbedding.update_rows(name, rows, values, ids=None)
QuantizedTableBatchedEmbedding.usage
RowGradient
RowGradient.data
RowGradient.data_ptr()
RowGradient.is_shared()
RowGradient.numpy(*, force=False)
RowGradient.share_memory_()
RowGradient.storage()
RowGradient.to_dense(dtype=None, *, masked_grad=None)
RowGradient.tolist()
RowTracker(module, *, scan=False)
RowTracker.publish(formats, *, dense=True)
RowTracker.take(formats=None)
Table(name, rows, dim, *, init=None, lr_scale=1.0, trainable=True)
Table.init
Table.lr_scale
Table.trainable
TableBatchedEmbedding(tables, feature_table_map=None, pooling='sum', kernel='auto', bounds='raise', dtype=torch.float32, output_dtype=None, device=None, *, location='device', cache_rows=None)
TableBatchedEmbedding.cache_stats()
TableBatchedEmbedding.dot(name, queries, ids)
TableBatchedEmbedding.entries(name)
TableBatchedEmbedding.flush()
TableBatchedEmbedding.forward(indices, offsets, per_sample_weights=None, batch_size_per_feature_per_rank=None)
TableBatchedEmbedding.from_embedding_bags(bags, **options)
TableBatchedEmbedding.id_stats(name)
TableBatchedEmbedding.lookup(name, ids)
TableBatchedEmbedding.matrix(name)
TableBatchedEmbedding.prefetch(indices, offsets)
TableBatchedEmbedding.register_parameter(name, param)
TableBatchedEmbedding.reset_parameters()
TableBatchedEmbedding.reset_rows(name, ids, optimizer=None)
TableBatchedEmbedding.table(name)
TableBatchedEmbedding.tables
asynchronous_complete_cumsum(t_in)
asynchronous_exclusive_cumsum(t_in)
asynchronous_inclusive_cumsum(t_in)
batch_index_select_dim0(inputs, indices, input_num_indices, input_rows, input_columns, permute_output_dim_0_1=False)
batched_dense_vec_jagged_2d_mul(v, a_values, a_offsets)
block_bucketize_sparse_features(lengths, indices, bucketize_pos, sequence, block_sizes, my_size, weights=None, batch_size_per_feature=None, max_B=-1, block_bucketize_pos=None, keep_orig_idx=False, total_num_blocks=None, keep_orig_idx_per_feature=None)
bounds_check_indices(rows_per_table, indices, offsets, bounds_check_mode, warning, weights=None, B_offsets=None)
check()
compat.install()
dense_to_jagged(dense, x_offsets, total_L=None)
emb_inplace_update(dev_weights, uvm_weights, weights_placements, weights_offsets, weights_tys, D_offsets, update_weights, update_table_indices, update_row_indices, update_offsets, row_alignment=1, lxu_cache_weights=None, lxu_cache_locations=None, rows_per_table=None)
expand_into_jagged_permute(permute, input_offset, output_offset, output_size)
graphed(step, optimizers=(), *, check_padding=True)
group_index_select_dim0(input_group, indices_group)
invert_permute(permute)
jagged_1d_to_dense(values, offsets, max_sequence_length, padding_value=0)
jagged_2d_to_dense(values, offsets, max_sequence_length)
jagged_attention(q, k, v, offsets, *, activation='softmax', causal=True, scale=None, divisor=1.0, window=None, num_targets=None, context=0, q_offsets=None, max_length=None)
jagged_concat(a_values, a_offsets, b_values, b_offsets)
jagged_dense_bmm(x_values, x_offsets, y, max_L=None)
jagged_dense_dense_elementwise_add_jagged_output(x_values, x_offsets, y_0, y_1)
jagged_dense_elementwise_add(x_values, x_offsets, y)
jagged_dense_elementwise_add_jagged_output(x_values, x_offsets, y)
jagged_dense_elementwise_mul(x_values, x_offsets, y)
jagged_index_select(values, lengths, indices, num_dense_output_rows=None)
jagged_jagged_bmm(x_values, y_values, x_offsets, max_L=None)
jagged_reduce(values, offsets, reduce='sum')
jagged_slice(x_values, x_lengths, start, slice_length, total_L=None)
jagged_softmax(values, x_offsets, max_L=None)
jagged_split(values, a_offsets, b_offsets, a_total=None)
jagged_to_nested(values, offsets, max_length=None)
jagged_to_padded_dense(values, offsets, max_lengths, padding_value=0)
jagged_unique_indices(hash_size_cumsum, hash_size_offsets, offsets, indices)
keyed_jagged_index_select_dim1(values, lengths, offsets, indices, batch_size, weights=None, selected_lengths_sum=None)
masked_index_put(dst, indices, values, count=None)
masked_index_put_(dst, indices, values, count=None, use_pipeline=False, preferred_sms=-1)
masked_index_select(dst, indices, values, count=None)
masked_index_select_(dst, indices, values, count=None, use_pipeline=False, preferred_sms=-1)
masked_select_jagged_1d(values, lengths, mask, check_length=True, total_L=None)
nested_to_jagged(nested)
offsets_range(offsets, range_size)
optim.Adagrad(params, lr=0.01, *, eps=1e-10, initial_accumulator_value=0.0, weight_decay=0.0, max_gradient=None, stochastic_rounding=True, in_backward=False, seed=None)
optim.Adam(params, lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.0, *, max_gradient=None, stochastic_rounding=True, in_backward=False, seed=None)
optim.AdamW(params, lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01, *, max_gradient=None, stochastic_rounding=True, in_backward=False, seed=None)
optim.Combined(*optimizers)
optim.Combined.add_param_group(param_group)
optim.Combined.load_state_dict(state_dict)
optim.Combined.param_groups
optim.Combined.state
optim.Combined.state_dict()
optim.Combined.step(closure=None)
optim.Combined.zero_grad(set_to_none=True)
optim.LAMB(params, lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.0, *, max_gradient=None, stochastic_rounding=True, in_backward=False, seed=None)
optim.LARS(params, lr=0.01, *, momentum=0.9, eta=0.001, weight_decay=0.0, max_gradient=None, stochastic_rounding=True, in_backward=False, seed=None)
optim.PartialRowwiseAdam(params, lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.0, *, max_gradient=None, stochastic_rounding=True, in_backward=False, seed=None)
optim.PartialRowwiseLAMB(params, lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.0, *, max_gradient=None, stochastic_rounding=True, in_backward=False, seed=None)
optim.RowwiseAdagrad(params, lr=0.01, *, eps=1e-08, initial_accumulator_value=0.0, weight_decay=0.0, decoupled_weight_decay=False, max_norm=None, max_gradient=None, stochastic_rounding=True, in_backward=False, seed=None)
optim.SGD(params, lr=0.001, *, momentum=0.0, weight_decay=0.0, max_gradient=None, stochastic_rounding=True, in_backward=False, seed=None)
package(program, folder, *, inductor_configs=None)
permute_1D_sparse_data(permute, lengths, values, weights=None, permuted_lengths_sum=None)
permute_2D_sparse_data(permute, lengths, values, weights=None, permuted_lengths_sum=None)
permute_2D_sparse_data_input1D(permute, lengths, values, stride, weights=None, permuted_lengths_sum=None)
permute_pooled_embs(pooled_embs, offset_dim_list, permute_list)
quantize(model, formats, *, device=None)
regroup_keyed_tensor(pooled_embs, keys, lengths, groups)
replicate(model, group=None)
segment_sum_csr(batch_size, csr_seg, values)
warm_start(model, state_dict, optimizer=None, optimizer_state_dict=None)""",
    )


def test_op_schemas():
    importlib.import_module("opspack.compat.hashing")  # `compat.install` would register its ops.
    schemas = sorted(str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("opspack::"))
    assert_expected_inline(
        "\n".join(schemas),
        """\
opspack::cumsum(Tensor terms, str form) -> Tensor
opspack::dense_update_(Tensor(a0!)[] weights, Tensor(a1!)[] states, Tensor[] grads, Tensor settings, Tensor? factor, Tensor? skip, str rule, float limit) -> ()
opspack::dequantize_rows(Tensor input, SymInt bits, str header, bool header_last, SymInt? dim, str output_dtype) -> Tensor
opspack::dynamic_admit_(Tensor(a0!) maps, Tensor entries, Tensor scales, Tensor segments, str spec) -> (Tensor, Tensor, Tensor, Tensor, Tensor)
opspack::dynamic_find(Tensor maps, Tensor indices, Tensor offsets, str spec, str mode) -> Tensor
opspack::dynamic_start_(Tensor(a0!) weight, Tensor(a1!)[] element_states, Tensor(a2!)[] row_states, Tensor maps, Tensor[] admitted, str spec, float initial_state) -> ()
opspack::emb_inplace_update(Tensor(a0!) dev_weights, Tensor(a1!) uvm_weights, Tensor weights_placements, Tensor weights_offsets, Tensor weights_tys, Tensor D_offsets, Tensor update_weights, Tensor update_table_indices, Tensor update_row_indices, Tensor update_offsets, SymInt row_alignment, Tensor(a11!)? lxu_cache_weights, Tensor? lxu_cache_locations, Tensor? rows_per_table) -> ()
opspack::jagged_attention(Tensor q, Tensor k, Tensor v, Tensor offsets, Tensor? q_offsets, Tensor? num_targets, str activation, bool causal, float? scale, float divisor, SymInt? window, SymInt context, SymInt? max_length) -> (Tensor, Tensor)
opspack::jagged_attention_backward(Tensor grad, Tensor? out, Tensor log_sums, Tensor q, Tensor k, Tensor v, Tensor offsets, Tensor? q_offsets, Tensor? num_targets, str activation, bool causal, float? scale, float divisor, SymInt? window, SymInt context, SymInt? max_length) -> (Tensor, Tensor, Tensor)
opspack::jagged_attention_backward_waiting(Tensor grad, Tensor? out, Tensor log_sums, Tensor q, Tensor k, Tensor v, Tensor offsets, Tensor? q_offsets, Tensor? num_targets, str activation, bool causal, float? scale, float divisor, SymInt? window, SymInt context, SymInt? max_length) -> (Tensor, Tensor, Tensor)
opspack::jagged_attention_waiting(Tensor q, Tensor k, Tensor v, Tensor offsets, Tensor? q_offsets, Tensor? num_targets, str activation, bool causal, float? scale, float divisor, SymInt? window, SymInt context, SymInt? max_length) -> (Tensor, Tensor)
opspack::jagged_checked_offsets(Tensor offsets, SymInt limit, str name, str bound) -> Tensor
opspack::jagged_compress(Tensor values, Tensor words, SymInt rows, bool transposed) -> Tensor
opspack::jagged_concat(Tensor left, Tensor left_offsets, Tensor right, Tensor right_offsets) -> Tensor
opspack::jagged_copy_segments(Tensor values, Tensor source, Tensor target, SymInt rows, Tensor? picks, Tensor? shifts, bool transposed, str hint) -> Tensor
opspack::jagged_dense_bmm(Tensor x, Tensor offsets, Tensor y, SymInt max_length) -> Tensor
opspack::jagged_dense_bmm_waiting(Tensor x, Tensor offsets, Tensor y, SymInt max_length) -> Tensor
opspack::jagged_dots(Tensor values, Tensor offsets, Tensor vectors, SymInt heads, SymInt max_length) -> Tensor
opspack::jagged_jagged_bmm(Tensor x, Tensor y, Tensor offsets, SymInt max_length) -> Tensor
opspack::jagged_jagged_bmm_waiting(Tensor x, Tensor y, Tensor offsets, SymInt max_length) -> Tensor
opspack::jagged_max(Tensor values, Tensor offsets) -> Tensor
opspack::jagged_max_backward(Tensor grad, Tensor values, Tensor offsets, Tensor maxima) -> Tensor
opspack::jagged_pad(Tensor values, Tensor[] offsets, SymInt[] max_lengths, Scalar padding, Tensor? factor, Tensor? addend) -> Tensor
opspack::jagged_plan_mask(Tensor lengths, Tensor mask) -> (Tensor, Tensor)
opspack::jagged_plan_selection(Tensor lengths, SymInt rows, Tensor? picks, Tensor? starts, SymInt longest) -> (Tensor, Tensor, Tensor)
opspack::jagged_slots(Tensor[] offsets, SymInt[] max_lengths, SymInt rows, str bound) -> Tensor
opspack::jagged_softmax(Tensor values, Tensor offsets, SymInt max_length) -> Tensor
opspack::jagged_softmax_backward(Tensor grad, Tensor result, Tensor offsets, SymInt max_length) -> Tensor
opspack::jagged_split(Tensor values, Tensor left_offsets, Tensor right_offsets, SymInt left_rows) -> (Tensor, Tensor)
opspack::jagged_spread(Tensor sums, Tensor offsets, SymInt rows, Tensor? weights, SymInt heads, bool mean) -> Tensor
opspack::jagged_sum(Tensor values, Tensor offsets, Tensor? weights, SymInt heads, bool mean) -> Tensor
opspack::jagged_unpad(Tensor dense, Tensor[] offsets, SymInt rows, Tensor? other, Tensor? factor, Tensor? addend) -> Tensor
opspack::mark_rows_(Tensor(a0!) flags, Tensor entries, Tensor segments, str spec) -> ()
opspack::masked_index_put(Tensor dst, Tensor indices, Tensor values, Tensor? count) -> Tensor
opspack::masked_index_put_(Tensor(a0!) dst, Tensor indices, Tensor values, Tensor? count, SymInt sms) -> ()
opspack::masked_index_select(Tensor dst, Tensor indices, Tensor values, Tensor? count) -> Tensor
opspack::masked_index_select_(Tensor(a0!) dst, Tensor indices, Tensor values, Tensor? count, SymInt sms) -> ()
opspack::offsets_range(Tensor offsets, SymInt size) -> Tensor
opspack::quantize_rows(Tensor input, SymInt bits, str header, bool header_last) -> Tensor
opspack::quantized_lookup(Tensor weight, Tensor indices, Tensor offsets, Tensor? per_sample_weights, str spec, str output_dtype) -> Tensor
opspack::quantized_write_ids_(Tensor(a0!) weight, Tensor rows, Tensor values, Tensor ids, str spec, SymInt table, bool packed) -> ()
opspack::quantized_write_rows_(Tensor(a0!) weight, Tensor rows, Tensor values, str spec, SymInt table, bool packed) -> ()
opspack::sparse_bounds_check_(Tensor rows_per_table, Tensor(a1!) indices, Tensor(a2!) offsets, SymInt check_mode, Tensor(a4!) warning, Tensor? batch_offsets) -> ()
opspack::sparse_bucketize(Tensor lengths, Tensor indices, Tensor? weights, Tensor block_sizes, Tensor? batch_sizes, Tensor? boundaries, Tensor? block_counts, Tensor? keeps_ids, SymInt world, bool keeps_all_ids, bool with_positions, bool with_places) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)
opspack::sparse_checked_indices(Tensor indices, Tensor? limits, SymInt lowest, SymInt limit, str name, str bound) -> Tensor
opspack::sparse_expand_permute(Tensor permute, Tensor input_offset, Tensor output_offset, SymInt output_size) -> Tensor
opspack::sparse_gather(Tensor values, Tensor starts, Tensor? offsets, SymInt rows, bool transposed) -> Tensor
opspack::sparse_invert_permute(Tensor permute) -> Tensor
opspack::sparse_plan_permute(Tensor permute, Tensor lengths, SymInt rows, str name) -> (Tensor, Tensor, Tensor)
opspack::sparse_regroup(Tensor[] inputs, str plan, bool transposed) -> Tensor[]
opspack::sparse_select_flat(Tensor inputs, Tensor indices, Tensor table, SymInt units, bool by_sample) -> (Tensor, Tensor)
opspack::sparse_select_rows(Tensor[] inputs, Tensor[] indices, SymInt first) -> Tensor[]
opspack::sparse_sum_integers(Tensor values, Tensor csr_seg, SymInt batch_size) -> Tensor
opspack::sparse_unique_indices(Tensor table_offsets, Tensor offsets, Tensor indices) -> (Tensor, Tensor, Tensor, Tensor)
opspack::sync_buffer_(Tensor(a0!) dst, Tensor src, Tensor? rows, bool non_blocking) -> ()
opspack::tbe_dot(Tensor weight, Tensor indices, Tensor offsets, Tensor queries, Tensor? token, str spec) -> Tensor
opspack::tbe_lookup(Tensor weight, Tensor indices, Tensor offsets, Tensor? per_sample_weights, Tensor? token, str spec, str output_dtype) -> Tensor
opspack::tbe_merge(Tensor[] first, Tensor[] second, SymInt source_shift) -> (Tensor, Tensor, Tensor)
opspack::tbe_norm(Tensor[] gradient, str spec, float order) -> Tensor
opspack::tbe_pack(Tensor[] tensors, str forms, str spec) -> (Tensor, Tensor, Tensor)
opspack::tbe_sort(Tensor indices, Tensor offsets, Tensor? per_sample_weights, str spec) -> (Tensor, Tensor, Tensor)
opspack::tbe_table_grad(Tensor output_grad, Tensor indices, Tensor offsets, Tensor? per_sample_weights, Tensor? token, str spec, ScalarType dtype) -> Tensor
opspack::tbe_update_(Tensor(a0!) weight, Tensor(a1!)[] state, Tensor[] gradient, Tensor settings, str spec, str rule, bool stochastic) -> ()
opspack::tbe_weights_grad(Tensor output_grad, Tensor weight, Tensor indices, Tensor offsets, str spec) -> Tensor
opspack::traced_call(Tensor[] tensors, str call) -> Tensor[]
opspack::zch_probe_(Tensor ids, Tensor starts, Tensor sizes, Tensor(a3!) identities, Tensor(a4!)? metadata, Tensor(a5!)? runtime_meta, Tensor scores, Tensor admitted, SymInt max_probe, SymInt threshold, bool stalest) -> (Tensor, Tensor)
opspack::zch_search(Tensor ids, Tensor starts, Tensor sizes, Tensor identities, SymInt max_probe) -> Tensor""",
    )
