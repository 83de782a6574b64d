"""The inference module, beyond what FBGEMM's CPU build could record."""

import copy
import re

import pytest
import torch

import opspack
from opspack.compat.enums import EmbeddingLocation, PoolingMode, SparseType
from opspack.compat.inference import IntNBitTableBatchedEmbeddingBagsCodegen as IntNBit
from tests.tbe import plain

ROWS, DIM = 6, 12


def build(device="cpu", **options):
    """An int8 and an int4 table, and the values that they stand for."""
    fbgemm, location = torch.ops.fbgemm, EmbeddingLocation.HOST if device == "cpu" else EmbeddingLocation.DEVICE
    rows = {bits: fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(torch.randn(ROWS, DIM), bits) for bits in (8, 4)}
    module = IntNBit(
        [("same", ROWS, DIM, SparseType(f"int{bits}"), location) for bits in rows],
        weight_lists=[(own[:, :-4], own[:, -4:]) for own in rows.values()],
        output_dtype=SparseType.FP32,
        device=device,
        **options,
    )
    return module, [fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat(own, bits).to(device) for bits, own in rows.items()]


def check(module, tables, pooling="sum"):
    indices, offsets = plain.draw([ROWS] * 2, 9, 3, tables[0].device)
    plain.assert_close(
        module(indices, offsets), plain.lookup([t.double() for t in tables], indices, offsets, None, None, pooling), 3
    )


@pytest.mark.parametrize(("alignment", "pooling"), [(1, "sum"), (16, "none"), (32, "sum")])
def test_lookup(device, alignment, pooling):
    module, tables = build(device, row_alignment=alignment, pooling_mode=PoolingMode.from_str(pooling))
    check(module, tables, pooling)
    check(torch.compile(copy.deepcopy(module), fullgraph=True, backend="aot_eager"), tables, pooling)


@pytest.mark.parametrize("by_op", [False, True])
def test_update_in_place(device, by_op):
    module, tables = build(device, row_alignment=16)
    int8, int4 = (rows for rows, _ in module.split_embedding_weights(False))
    payload = torch.cat([int4[0], int8[1], int4[2]])
    if by_op:
        weights = module.weights_host if device == "cpu" else module.weights_dev
        layout = module.weights_placements, module.weights_offsets, module.weights_tys, module.D_offsets
        updates = (torch.tensor(own, device=device) for own in ([1, 0, 1], [5, 4, 3], [0, 16, 32]))
        torch.ops.fbgemm.emb_inplace_update(weights, module.weights_uvm, *layout, payload, *updates, row_alignment=16)
    else:
        module.embedding_inplace_update_internal([1, 0, 1], [5, 4, 3], payload)
    tables[1][5], tables[0][4], tables[1][3] = tables[1][0], tables[0][1], tables[1][2]
    check(module, tables)


def test_pruned_and_bad_ids(device):
    module, tables = build(device, index_remapping=[torch.tensor([3, -1, 0]), None], pooling_mode=PoolingMode.NONE)
    with pytest.warns(RuntimeWarning, match=re.escape("indices[2]")):
        output = module(torch.tensor([0, 1, 4, 4]), torch.tensor([0, 3, 4]))
        opspack.check()
    torch.testing.assert_close(output, torch.stack([tables[0][3], *torch.zeros_like(tables[0][:2]), tables[1][4]]))
    rows = module.split_embedding_weights(False)[0][0]
    expected = rows[[5, 1, 2, 3, 4, 5]]
    module.embedding_inplace_update_internal([0, 0], [1, 2], rows[4:].flatten().clone())
    assert torch.equal(rows, expected)


def test_bad_updates_change_nothing():
    module, tables = build()
    zeros = torch.zeros(26, dtype=torch.uint8)
    with pytest.raises(IndexError, match="has 6, which is no row of table 1"):
        module.embedding_inplace_update_internal([0, 1], [0, 6], zeros)
    with pytest.raises(ValueError, match="has 25 bytes; these rows need 26"):
        module.embedding_inplace_update_internal([0, 1], [0, 0], zeros[1:])
    with pytest.raises(ValueError, match=re.escape("q_weight_list[1] has shapes")):
        module.assign_embedding_weights([(zeros.new_zeros(ROWS, DIM), zeros.new_zeros(ROWS, 4))] * 2)
    check(module, tables)


def test_storage_comes_on_demand():
    module = IntNBit([("", ROWS, 16, SparseType.INT2, EmbeddingLocation.HOST)])
    with pytest.raises(RuntimeError, match="call initialize_weights"):
        module(torch.tensor([0]), torch.tensor([0, 1]))
    module.fill_random_weights()
    assert module.split_embedding_weights()[0][0].any()
    assert module(torch.tensor([0]), torch.tensor([0, 1])).dtype == torch.float16


@pytest.mark.parametrize(
    ("name", "weight_ty", "location", "options"),
    [
        ("SparseType.FP8", SparseType.FP8, EmbeddingLocation.HOST, {}),
        ("MANAGED_CACHING", SparseType.INT8, EmbeddingLocation.MANAGED_CACHING, {}),
        ("reverse_qparam", SparseType.INT8, EmbeddingLocation.HOST, {"reverse_qparam": True}),
        ("output_dtype", SparseType.INT8, EmbeddingLocation.HOST, {"output_dtype": SparseType.INT8}),
    ],
)
def test_unsupported_options_raise_by_name(name, weight_ty, location, options):
    with pytest.raises(NotImplementedError, match=name):
        IntNBit([("", ROWS, DIM, weight_ty, location)], device="cpu", **options)


def test_moving_and_sharing(device):
    module, tables = build()
    assert module.share_memory().split_embedding_weights()[0][0].is_shared()
    with pytest.raises(NotImplementedError, match=re.escape("cache_load_factor=0.5")):
        module.move_to_device_with_cache(torch.device("cuda"), 0.5)
    empty = copy.deepcopy(module).to("meta")
    for own in module, empty:
        own.move_to_device_with_cache(torch.device(device), 1.0)
    empty.assign_embedding_weights(module.split_embedding_weights())
    for own in module, empty:
        check(own, [table.to(device) for table in tables])
        assert own.weights_placements.tolist() == [EmbeddingLocation["HOST" if device == "cpu" else "DEVICE"]] * 2


def test_no_flat_buffer_where_rows_lie_further_apart_than_row_alignment_says():
    with pytest.raises(NotImplementedError, match="rows of 10 bytes; pass row_alignment=4"):
        build()[0].weights_host.numel()


def test_an_id_for_an_empty_shard_warns():
    module = IntNBit([("", 0, DIM, SparseType.INT8, EmbeddingLocation.HOST)])
    module.initialize_weights()
    with pytest.warns(RuntimeWarning, match="has no rows"):
        assert not module(torch.tensor([0]), torch.tensor([0, 1])).any()
