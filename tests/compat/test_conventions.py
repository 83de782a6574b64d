"""What holds for every op and module: arguments are read flat, errors are RuntimeErrors, and the compiler is told."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

import opspack
from opspack.compat import ops
from opspack.compat.dense import DenseTableBatchedEmbeddingBagsCodegen as Dense
from opspack.compat.enums import EmbeddingLocation, SparseType
from opspack.compat.inference import IntNBitTableBatchedEmbeddingBagsCodegen as Inference
from tests.compat import recording
from tests.compat.recording import BUCKETS, CODES, IDS, KEYED, LENGTHS, OFFSETS, PICKS, POOLED, VALUES, wave
from tests.compat.test_training import FEATURES, SHAPES, batch, build, contents

fbgemm, t = torch.ops.fbgemm, torch.tensor

JOINED = t([0, 1, 3, 3, 5, 6, 6]), t([0, 1, 1, 3, 5, 6, 6]), t([0, 1, 3])
STORED = torch.zeros(16, dtype=torch.uint8), torch.zeros(0, dtype=torch.uint8), t([3]).int(), t([0]), t([2]).byte()
ROUTING = t([[1, 0, 0, 0, 4, 0], [0, 0, 0, 4, 3, 0]]).int(), t([3, 4]).int(), t([7]).int(), [7]
ARGUMENTS = {
    **recording.OP_ARGUMENTS,
    **{f"permute_duplicate_pooled_embs{form}_split": recording.REPEATED for form in ("", "_auto_grad")},
    **{f"masked_index_{op}": (wave(3, 4), t([2, -1, 0]), -wave(3, 4), t([3]).int()) for op in ("put", "select")},
    "block_bucketize_sparse_features": (*BUCKETS, wave(6), None, -1, None, False, t([4, 4]), t([True, False])),
    "keyed_jagged_index_select_dim1": (wave(6), LENGTHS, OFFSETS, PICKS, 2, wave(6)),
    "jagged_unique_indices": (t([0, 5, 10]), t([0, 1, 2]), OFFSETS, IDS),
    "bounds_check_indices": (t([3, 9]), IDS, OFFSETS, 2, t([0]), wave(6)),
    "emb_inplace_update": (*STORED, t([0, 4]).int(), CODES[0], t([0]).int(), t([1]), t([0, 8])),
    "permute_multi_embedding": (POOLED, *ROUTING),
    "regroup_keyed_tensor": (POOLED, *KEYED),
    "all_to_one_device": (POOLED, recording.CPU),
    "is_uvm_tensor": (VALUES,),
    "FusedNBitRowwiseQuantizedSBHalfFrontToFloatOrHalf": (CODES.roll(4), 8, 1),
    "reorder_batched_ad_lengths": (JOINED[0].diff(), JOINED[2], 3),
    "reorder_batched_ad_indices": (JOINED[0], wave(6), *JOINED[1:], 3),
    "cat_reorder_batched_ad_indices": (JOINED[0], [IDS[:3], IDS[3:]], *JOINED[1:], 3, False, 6),
    "reorder_batched_sequence_embeddings": (JOINED[0], VALUES, *JOINED[1:], 3),
    "create_zch_buffer": (4, True),
    "murmur_hash3": (IDS, 0, 1),
    "zero_collision_hash": (IDS, torch.arange(16)[:, None], 16, True, -1, True),
    "pack_segments": (VALUES, LENGTHS, 2),
    "pack_segments_v2": (VALUES, LENGTHS, 2, False, True),
}
each_op = pytest.mark.parametrize("name", ops.KERNELS)


def call(name, leaves, structure):
    """The results, and the arguments afterwards, with every tensor flat."""
    given = tree_unflatten(tree_map_only(torch.Tensor, torch.clone, leaves), structure)
    return tree_map_only(torch.Tensor, torch.flatten, (getattr(fbgemm, name)(*given), given))


def with_each_tensor(name, change):
    leaves, structure = tree_flatten(ARGUMENTS[name])
    for at, leaf in enumerate(leaves):
        for changed in change(leaf) if isinstance(leaf, torch.Tensor) else ():
            yield [*leaves[:at], changed, *leaves[at + 1 :]], structure


# FBGEMM gives the dimensions of these ops' values a meaning, or checks them.
SHAPED = ("asynchronous_", "jagged_to_padded", "jagged_1d", "jagged_slice", "masked_select_jagged", "stacked_jagged_1d")
SHAPED += ("murmur_hash3", "zero_collision_hash")


@each_op
def test_vectors_are_read_flat(name):
    def listed(*given):
        return tree_map_only(torch.Tensor, torch.Tensor.tolist, call(name, *given))

    def shapes(tensor):
        is_vector = tensor.dim() == 1 and not (name.startswith(SHAPED) and tensor is ARGUMENTS[name][0])
        return [tensor[None], tensor[:, None]] if is_vector else []

    expected = listed(*tree_flatten(ARGUMENTS[name]))
    for given in with_each_tensor(name, shapes):
        assert listed(*given) == expected


def test_a_matrix_is_rows_only_if_the_lengths_count_those():
    lengths, ids = t([[2], [4]]), torch.arange(6)
    assert fbgemm.permute_2D_sparse_data(t([1, 0]), lengths, ids.view(3, 2))[1].tolist() == [2, 3, 4, 5, 0, 1]
    assert torch.equal(fbgemm.permute_2D_sparse_data(t([1, 0]), lengths, VALUES)[1], VALUES.roll(4, 0))


def served():
    specs = [("", rows, dim, SparseType.FP32, EmbeddingLocation.HOST) for rows, dim in SHAPES]
    module = Inference(specs, FEATURES, device="cpu")
    module.initialize_weights()
    module.assign_embedding_weights([(wave(*shape).view(torch.uint8), None) for shape in SHAPES])
    return module


each_module = pytest.mark.parametrize("make", [build, lambda: Dense(SHAPES, FEATURES, use_cpu=True), served])


@each_module
@pytest.mark.parametrize("shape", [(-1, 1), (1, -1)])
def test_modules_read_their_arguments_flat(make, shape):
    (indices, offsets), grad = batch(0)
    results = []
    for own in (-1,), shape:
        torch.manual_seed(0)
        module, weights = make(), wave(len(indices)).view(own).requires_grad_()
        output = module(indices.view(own), offsets.view(own), weights)
        if output.requires_grad:
            output.backward(grad)
            results.append((output, weights.grad.flatten(), contents(module) if make is build else module.weights.grad))
        else:
            results.append(output)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@each_op
def test_every_error_is_a_runtime_error(name):
    def damaged(tensor):
        wrong = [tensor.to(torch.complex64), tensor[1:], tensor[:0], tensor.flatten()[:1].sum(), tensor[None, None]]
        return wrong + ([tensor - 9, tensor + 9] if tensor.dtype in (torch.int32, torch.int64) else [])

    errors = []
    for given in with_each_tensor(name, damaged):
        try:
            call(name, *given)
        except Exception as error:
            errors.append(error)
    assert [repr(error) for error in errors if not isinstance(error, RuntimeError)] == []


@pytest.mark.parametrize("compiled", [False, True])
def test_an_error_is_caught_as_either_type(device, compiled):
    def permute(order, lengths):
        return fbgemm.permute_1D_sparse_data(order, lengths, lengths, None, 1)

    run = torch.compile(permute, fullgraph=True, backend="aot_eager") if compiled else permute
    with pytest.raises(RuntimeError, match="permute") as caught:
        run(t([3], device=device), t([1], device=device))
        opspack.check()
    assert isinstance(caught.value, IndexError | ValueError)


@each_module
def test_a_modules_error_is_caught_as_either_type(make):
    (indices, offsets), _ = batch(0)
    for given, kind in ((indices, offsets[1:]), ValueError), ((indices.float(), offsets), TypeError):
        with pytest.raises(RuntimeError) as caught:
            make()(*given)
        assert isinstance(caught.value, kind)


def is_traced_with_unknown_sizes(name):
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        given = tree_map_only(torch.Tensor, lambda own: mode.from_tensor(own, static_shapes=True), ARGUMENTS[name])
        getattr(fbgemm, name)(*given)
    return bool(mode.shape_env.pending_fresh_unbacked_symbols)


@each_op
def test_opcheck_and_the_tag_of_ops_that_wait(name):
    op = getattr(fbgemm, name).default
    assert torch.Tag.cudagraph_unsafe in op.tags or not is_traced_with_unknown_sizes(name)
    results = tree_flatten(call(name, *tree_flatten(ARGUMENTS[name]))[0])[0]
    # opcheck adds the results into the first, so it cannot differentiate an op that returns lengths and then floats.
    starts_with_floats = isinstance(results[0], torch.Tensor) and results[0].is_floating_point()
    trains = starts_with_floats and not name.startswith("masked_index")
    given = tree_map_only(
        torch.Tensor, lambda own: own.clone().requires_grad_(trains and own.is_floating_point()), ARGUMENTS[name]
    )
    assert set(torch.library.opcheck(op, given).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("shape", "levels"), [((2, 3), 1), ((2, 3, 4, 5), 1), ((2, 3, 4, 5), 2)])
def test_opcheck_of_dense_to_jagged_with_no_total(shape, levels):
    given = torch.randn(shape, requires_grad=True), [t([0, 1, 3]), t([0, 2, 2, 6])][:levels]
    assert set(torch.library.opcheck(fbgemm.dense_to_jagged.default, given).values()) == {"SUCCESS"}


@pytest.mark.parametrize("width", [5, 8])
def test_8_bit_rows_are_padded_only_on_a_gpu(device, width):
    rows, padded = wave(2, 3, width).to(device), width if device == "cpu" else 8
    packed = fbgemm.FloatToFused8BitRowwiseQuantized(rows)
    decoded = fbgemm.Fused8BitRowwiseQuantizedToFloat(packed)
    assert (packed.shape, decoded.shape) == ((2, 3, padded + 8), (2, 3, padded))
    assert (decoded[..., :width] - rows).abs().max() <= 1 / 255 + 1e-6


def test_padded_8_bit_rows_have_their_shape_when_traced():
    with FakeTensorMode():
        rows = torch.empty(2, 5, dtype=torch.half, device="cuda")
        assert fbgemm.HalfToFused8BitRowwiseQuantized(rows).shape == (2, 16)
