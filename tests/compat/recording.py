"""Programs in FBGEMM's API whose results on FBGEMM itself are in `recording.jsonl`.

To record them again, run this file where `fbgemm-gpu-cpu` and TorchRec are installed. They keep clear of the cases in
which that build is wrong, and draw nothing at random.
"""

import functools
import importlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

FILE = Path(__file__).with_suffix(".jsonl")
t = torch.tensor


def wave(*shape, phase=0):
    """Multiples of 1/8 from -1 to 1."""
    return ((torch.arange(torch.Size(shape).numel()) * 7 + phase * 5) % 17 - 8).view(shape) / 8


def encode(tree):
    def plain(tensor):
        values = tensor.flatten().tolist()
        values = [float(f"{value:.7g}") for value in values] if tensor.is_floating_point() else values
        return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape), "values": values}

    return json.loads(json.dumps(tree_map_only(torch.Tensor, plain, tree)))


def decode(text):
    def tensor(entry):
        return (
            t(entry["values"], dtype=getattr(torch, entry["dtype"])).view(entry["shape"]) if "dtype" in entry else entry
        )

    return json.loads(text, object_hook=tensor)


@functools.cache
def recorded():
    return dict(map(decode, FILE.read_text().splitlines()))


def api(suffix):
    return importlib.import_module(f"fbgemm_gpu.split_table_batched_embeddings_ops_{suffix}")


LENGTHS, OFFSETS, IDS = t([2, 0, 3, 1]), t([0, 2, 2, 5, 6]), t([4, 1, 0, 2, 2, 1])
VALUES, DENSE, PICKS = wave(6, 2), wave(4, 2, 2, phase=1), t([1, 0, 1], dtype=torch.int32)
BLOCKS = wave(2, 6), t([0, 1, 4, 6]), t([2, 0, 1]), t([0, 2, 3, 6]), t([1, 2, 0])
REPEATED = wave(2, 6), t([0, 1, 4, 6]), t([2, 0, 2, 1]), t([0, 2, 3, 5, 8]), t([1, 3, 2])
KEYED = [["a", "b"], ["c"]], [[1, 2], [4]], [["c", "a"], ["a", "b", "a", "c"]]
POOLED, ROWS, CPU = [wave(2, 3), wave(2, 4, phase=1)], wave(2, 8), torch.device("cpu")
BUCKETS = LENGTHS, IDS, True, True, t([2, 1]), 2
CODES = t([[3, 200, 17, 90, 0, 52, 0, 188]], dtype=torch.uint8)  # The last four are the fp16 numbers 0.25 and -1.
WIDE_CODES = torch.cat([CODES[:, :4], t([[0.25, -1]]).view(torch.uint8)], 1)

OP_ARGUMENTS = {
    **{f"asynchronous_{form}_cumsum": (LENGTHS.int(),) for form in ("complete", "inclusive", "exclusive")},
    "asynchronous_batched_complete_cumsum": (LENGTHS.view(2, 2),),
    "offsets_range": (OFFSETS[:-1], 6),
    "lengths_range": (LENGTHS,),
    "jagged_to_padded_dense": (IDS, [OFFSETS], [2], -1.0),
    "jagged_1d_to_dense": (IDS, OFFSETS, 2, 9),
    "jagged_2d_to_dense": (VALUES, OFFSETS, 2),
    "dense_to_jagged": (DENSE, [OFFSETS]),
    **{f"jagged_dense_elementwise_{op}": (VALUES, [OFFSETS], DENSE) for op in ("add", "add_jagged_output", "mul")},
    "jagged_dense_dense_elementwise_add_jagged_output": (VALUES, [OFFSETS], DENSE, DENSE),
    "batched_dense_vec_jagged_2d_mul": (wave(4, 3), VALUES, OFFSETS),
    "jagged_softmax": (VALUES, OFFSETS, 3),
    "jagged_jagged_bmm": (VALUES, VALUES, OFFSETS, 3),
    "jagged_dense_bmm": (VALUES, OFFSETS, DENSE, 3),
    "jagged_index_select": (VALUES, LENGTHS, t([2, 0, 2])),
    "jagged_index_select_2d_forward_v2": (VALUES, t([2, 0]), OFFSETS[1:], t([3, 5])),
    "jagged_slice": (VALUES[:, 0].contiguous(), LENGTHS, t([1, 0, 1, 0]), 1),
    "jagged_1d_to_truncated_values": (IDS, LENGTHS, 2),
    "masked_select_jagged_1d": (IDS, LENGTHS, IDS > 1),
    "stacked_jagged_1d_to_dense": (IDS, LENGTHS.view(2, 2), [0, 2, 6], [1, 2], 7),
    "stacked_jagged_2d_to_dense": (VALUES, LENGTHS.view(2, 2), [0, 2, 6], [1, 2]),
    "permute_1D_sparse_data": (PICKS * 2, LENGTHS, IDS, wave(6)),
    **{
        f"permute_{name}": (PICKS, LENGTHS.view(2, 2), IDS)
        for name in ("2D_sparse_data", "sparse_data", "sparse_features")
    },
    "permute_2D_sparse_data_input1D": (PICKS, LENGTHS, IDS, 2, wave(6), 10),
    "permute_sequence_embeddings": (PICKS[:2], LENGTHS.view(2, 2), wave(6)),
    "invert_permute": (t([2, 0, 1], dtype=torch.int32),),
    "expand_into_jagged_permute": (t([2, 0, 3, 1]), OFFSETS, t([0, 3, 5, 6, 6]), 6),
    "segment_sum_csr": (2, t([0, 1, 3], dtype=torch.int32), IDS),
    "block_bucketize_sparse_features": (*BUCKETS, wave(6)),
    "block_bucketize_sparse_features_inference": (*BUCKETS, None, None, -1, None, True, True),
    "block_bucketize_sparse_features_2d_weights": (*BUCKETS, VALUES, 2),
    "batch_index_select_dim0": (wave(10), t([1, 0, 1, 1]), [2, 2], [2, 2], [2, 3], True),
    "group_index_select_dim0": (POOLED, [PICKS, PICKS]),
    "index_select_dim0": (VALUES, IDS),
    **{f"permute_pooled_embs{form}": BLOCKS for form in ("", "_split", "_auto_grad", "_auto_grad_split")},
    **{f"permute_duplicate_pooled_embs{form}": REPEATED for form in ("", "_auto_grad")},
    "regroup_keyed_tensor": (POOLED, *KEYED),
    "kt_regroup_arguments": (POOLED[0], *KEYED),
    "merge_pooled_embeddings": (POOLED, 2, CPU),
    "sum_reduce_to_one": ([VALUES, VALUES * 2], CPU),
    **{f"{kind}ToFused8BitRowwiseQuantized": (ROWS,) for kind in ("Float", "FloatOrHalf")},
    "HalfToFused8BitRowwiseQuantized": (ROWS.half(),),
    **{f"{kind}ToFusedNBitRowwiseQuantizedSBHalf": (ROWS, 4) for kind in ("Float", "FloatOrHalf")},
    "HalfToFusedNBitRowwiseQuantizedSBHalf": (ROWS.half(), 2),
    **{f"Fused8BitRowwiseQuantizedTo{kind}": (WIDE_CODES,) for kind in ("Float", "Half", "Bfloat16", "FloatOrHalf")},
    **{f"FusedNBitRowwiseQuantizedSBHalfTo{kind}": (CODES, 4) for kind in ("Float", "Half", "FloatOrHalf")},
}


def call_op(name):
    op = getattr(torch.ops.fbgemm, name)
    return str(op.default._schema), op(*OP_ARGUMENTS[name])


def enums():
    from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType

    names = [
        "PoolingMode",
        "EmbeddingLocation",
        "ComputeDevice",
        "BoundsCheckMode",
        "CacheAlgorithm",
        "WeightDecayMode",
    ]
    kinds = [EmbOptimType, SparseType, *(getattr(api("training"), name) for name in names)]
    traits = [
        [str(own), own.as_int(), str(own.as_dtype()), own.bit_rate(), own.align_size(), own.is_float()]
        + [str(SparseType.from_int(own.as_int() % 7)), str(SparseType.from_dtype(own.as_dtype()))]
        + [own.default_config().get(name) for name in ("exponent_bits", "exponent_bias", "max_position")]
        for own in SparseType
    ]
    sizes = [api("inference").rounded_row_size_in_bytes(48, SparseType(own), 16) for own in ("fp32", "int8", "int2")]
    return [{member.name: member.value for member in kind} for kind in kinds], traits, sizes


# Table 1 starts where opspack leaves a gap. Two features share table 0.
SHAPES, FEATURES = [(5, 4), (3, 8)], [0, 0, 1]
BATCH = t([4, 1, 0, 2, 2, 1, 1, 2]), t([0, 2, 2, 5, 6, 7, 8])
TRAININGS = {
    "sgd": {"optimizer": "EXACT_SGD", "gradient_clipping": True, "max_gradient": 0.5},
    "adagrad": {"optimizer": "EXACT_ADAGRAD", "eps": 0.5},
    "rowwise": {"optimizer": "EXACT_ROWWISE_ADAGRAD"},
}


def training_module(optimizer, **options):
    tbe = api("training")
    specs = [(*shape, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU) for shape in SHAPES]
    return tbe.SplitTableBatchedEmbeddingBagsCodegen(
        specs, FEATURES, optimizer=tbe.OptimType[optimizer], learning_rate=0.25, **options
    )


def train(module, phase):
    weights = wave(8, phase=phase).requires_grad_()
    output = module(*BATCH, weights, t([1, 0, 1], dtype=torch.int32))
    output.backward(wave(2, 16, phase=phase))
    return snapshot([output, weights.grad, module.split_embedding_weights(), module.get_optimizer_state()])


def snapshot(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), tree)


def training(name):
    module = training_module(**TRAININGS[name])
    for phase, table in enumerate(module.split_embedding_weights()):
        table += wave(*table.shape, phase=phase)
    return {"first": train(module, 1), "state": snapshot(dict(module.state_dict())), "second": train(module, 2)}


def variable_batch():
    module = training_module("EXACT_SGD")
    for table in module.split_embedding_weights():
        table += wave(*table.shape)
    output = module(BATCH[0], BATCH[1], batch_size_per_feature_per_rank=[[1, 1], [0, 2], [2, 0]])
    output.backward(wave(*output.shape))
    return output, module.split_embedding_weights()


def dense():
    module = api("training").DenseTableBatchedEmbeddingBagsCodegen(SHAPES, FEATURES, use_cpu=True)
    module.weights.data.copy_(wave(44))
    output = module(*BATCH)
    output.backward(wave(2, 16))
    return output, module.weights.grad, module.split_embedding_weights(), dict(module.state_dict())


def inference(alignment):
    tbe, results = api("inference"), []
    types = [tbe.SparseType(name) for name in ("int8", "int4", "fp16")]
    module = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", 3, 8, own, tbe.EmbeddingLocation.HOST) for own in types],
        index_remapping=[t([2, -1, 0, -1, 1], dtype=torch.int32), None, t([1, 1, 0, 0, 2], dtype=torch.int32)],
        pooling_mode=tbe.PoolingMode.MEAN,
        device="cpu",
        output_dtype=tbe.SparseType.FP32,
        row_alignment=alignment,
    )
    module.initialize_weights()
    rows = [torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(wave(3, 8), bits) for bits in (8, 4)]
    module.assign_embedding_weights(
        [*((own[:, :-4], own[:, -4:]) for own in rows), (wave(3, 8).half().view(torch.uint8), None)]
    )
    results += snapshot([module.split_embedding_weights_with_scale_bias(mode) for mode in range(3)])
    results.append(module(BATCH[0].int(), BATCH[1].int()))
    module.embedding_inplace_update([1], [[2]], [module.split_embedding_weights(False)[1][0][:1].clone()])
    return results, module(BATCH[0].int(), BATCH[1].int(), wave(8)), dict(module.state_dict())


def torchrec_model():
    import torchrec
    from torchrec.distributed import embeddingbag, sharding_plan, types

    configs = [
        torchrec.EmbeddingBagConfig(rows, dim, name, feature_names=features)
        for (rows, dim), name, features in zip(SHAPES, "ab", (["f0", "f1"], ["f2"]), strict=True)
    ]
    collection = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    fused = {"optimizer": api("training").OptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.25}
    sharder, tables = (
        embeddingbag.EmbeddingBagCollectionSharder(fused),
        dict.fromkeys("ab", sharding_plan.table_wise(0)),
    )
    plan = sharding_plan.construct_module_sharding_plan(collection, tables, sharder, 1, 1, "cpu")
    model = torchrec.distributed.DistributedModelParallel(
        collection, device=CPU, plan=types.ShardingPlan({"": plan}), sharders=[sharder]
    )
    states = model.fused_optimizer.state_dict()["state"]
    sharded = {**model.state_dict(), **{f"{key}/{name}": s for key, own in states.items() for name, s in own.items()}}
    features = torchrec.KeyedJaggedTensor(["f0", "f1", "f2"], BATCH[0], offsets=BATCH[1])
    return lambda: model(features).values().backward(wave(2, 16)), {k: v.local_tensor() for k, v in sharded.items()}


def torchrec_training(checkpoint=None):
    """The tensors of a checkpoint after one step, unless it is given, and after the next."""
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"):
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        step, tensors = torchrec_model()
        for key, tensor in tensors.items():
            tensor.copy_(wave(*tensor.shape).abs() if checkpoint is None else checkpoint[key])
        if checkpoint is None:
            step()
        checkpoint = snapshot(tensors)
        step()
        return checkpoint, tensors
    finally:
        torch.distributed.destroy_process_group()


PROGRAMS = {
    **{name: functools.partial(call_op, name) for name in OP_ARGUMENTS},
    **{f"training_{name}": functools.partial(training, name) for name in TRAININGS},
    **{f"inference_{alignment}": functools.partial(inference, alignment) for alignment in (1, 16)},
    **{program.__name__: program for program in (enums, variable_batch, dense, torchrec_training)},
}

if __name__ == "__main__":
    assert importlib.import_module("fbgemm_gpu").__variant__ != "opspack", "record FBGEMM itself"
    FILE.write_text("".join(json.dumps([name, encode(run())]) + "\n" for name, run in PROGRAMS.items()))
