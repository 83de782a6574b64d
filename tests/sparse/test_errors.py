"""Bad arguments raise an error that names them, and nothing is written out of bounds."""

import re

import pytest
import torch

import opspack
from opspack import sparse
from tests.sparse.cases import on

t = torch.tensor
LENGTHS, IDS, PICKS, SIZES = t([[1, 2], [0, 1], [2, 0]]), torch.arange(6), t([2, 0]), t([2, 2, 2])
FLAT, OFFSETS, NEGATIVE = LENGTHS.flatten(), t([0, 1, 3, 3, 4, 6, 6]), t([[1, 2], [0, -1], [2, 0]])
POOLED = torch.ones(2, 6)


def bucketize(lengths=FLAT, ids=IDS, sizes=SIZES, world=2, **options):
    return "block_bucketize_sparse_features", (lengths, ids, True, True, sizes, world), options


def call(name, *args):
    return name, args, {}


BAD_DATA = {
    "permute[1] = 3 names no key": call("permute_2D_sparse_data", t([0, 3]), LENGTHS, IDS, None, 6),
    "permute[0] = -1 names no segment": call("permute_1D_sparse_data", t([-1]), FLAT, IDS, None, 6),
    "lengths.flatten()[3] = -1 is negative": call("permute_2D_sparse_data", PICKS, NEGATIVE, IDS, None, 5),
    "lengths[3] = -1 is negative": call("permute_1D_sparse_data", PICKS, NEGATIVE.flatten(), IDS, None, 1),
    "lengths[2].sum() = 2 takes the sum": call("permute_2D_sparse_data", PICKS, LENGTHS, IDS[:5], None, 5),
    "permuted_lengths_sum is too small: 5": call("permute_2D_sparse_data", PICKS, LENGTHS, IDS, None, 2),
    "indices[1] = 2 is out of range": call("keyed_jagged_index_select_dim1", IDS, FLAT, OFFSETS, t([0, 2]), 2),
    "offsets[6] = 12 is more": call("keyed_jagged_index_select_dim1", IDS, FLAT, OFFSETS * 2, t([0]), 2),
    "permute[0] = 2 is out of range": call("invert_permute", PICKS),
    "= 1 repeats another entry": call("invert_permute", t([1, 0, 1])),
    "permute[0] = 6 is out of range": call("expand_into_jagged_permute", t([6]), OFFSETS, t([0, 1]), 1),
    "output_offset[1] = 9 is more than output_size": call("expand_into_jagged_permute", t([1]), OFFSETS, t([0, 9]), 2),
    "csr_seg[1] = 4 is more than": call("segment_sum_csr", 2, t([0, 4]), IDS),
    "csr_seg[2] = 1 is less than": call("segment_sum_csr", 1, t([0, 4, 1]), IDS),
    "indices_group[0][0] = 2 is out of range": call("group_index_select_dim0", [POOLED], [PICKS]),
    "indices[1] = 1 is out of range": call("batch_index_select_dim0", IDS, t([1, 1]), [1, 1], [2, 1], [2, 2]),
    "offsets[6] = 6 is more than len": call("jagged_unique_indices", t([0, 9]), t([0, 1]), OFFSETS, IDS[:5]),
    "lengths[3] = -1 is negative; l": bucketize(NEGATIVE.flatten()),
    "lengths add up to 6, but indices has 4": bucketize(ids=IDS[:4]),
    "block_sizes[1] = -2 is negative": bucketize(sizes=t([2, -2, 2])),
    "total_num_blocks[2] = 3 cannot": bucketize(total_num_blocks=t([2, 4, 3])),
    "total_num_blocks[0] = 0 cannot": bucketize(total_num_blocks=t([0, 4, 2])),
    "batch_size_per_feature adds up to 9": bucketize(batch_size_per_feature=t([3, 3, 3])),
    "batch_size_per_feature[1] = -1": bucketize(batch_size_per_feature=t([4, -1, 3])),
    "indices[5] = 5 is out of range": call("bounds_check_indices", t([3, 4, 5]), IDS, OFFSETS, 0, t([0])),
    "offsets[-1] = 3 is not len(indices)": call("bounds_check_indices", t([9]), IDS, t([0, 3]), 0, t([0])),
}

BAD_SHAPES = {
    "view it as [keys, batch]": call("permute_2D_sparse_data", PICKS, FLAT, IDS),
    "permute has dtype torch.float32": call("permute_2D_sparse_data", PICKS.float(), LENGTHS, IDS),
    "weights has 5 entries": call("permute_2D_sparse_data", PICKS, LENGTHS, IDS, IDS[:5]),
    "stride is 4 but lengths has 6": call("permute_2D_sparse_data_input1D", PICKS, FLAT, IDS, 4),
    "batch_size is 0 but lengths has 6": call("keyed_jagged_index_select_dim1", IDS, FLAT, OFFSETS, IDS[:0], 0),
    "output_offset has 7 entries": call("expand_into_jagged_permute", PICKS, OFFSETS, OFFSETS, 6),
    "batch_size is 0; it must": call("segment_sum_csr", 0, OFFSETS, IDS),
    "my_size is 0": bucketize(world=0),
    "4 features of block_sizes cannot share": bucketize(sizes=t([1, 1, 1, 1])),
    "block_bucketize_pos[0] has 2 entries": bucketize(block_bucketize_pos=[PICKS] * 3),
    "groups names 'c'": call("regroup_keyed_tensor", [POOLED], [["a", "b"]], [[2, 4]], [["c"]]),
    "has shape [2, 6]; it must be [batch, 7]": call("regroup_keyed_tensor", [POOLED], [["a"]], [[7]], [["a"]]),
    "does not lie within": call("regroup_keyed_tensor", [POOLED], [["a", "b"]], [[-2, 8]], [["b"]]),
    "pooled_embs[1] has dtype": call("regroup_keyed_tensor", [POOLED, POOLED.half()], [["a"], ["b"]], [[6], [6]], []),
    "permute_list[1] = 2 names no block": call("permute_pooled_embs", POOLED, [0, 2, 6], [0, 2]),
    "offset_dim_list is [0, 7, 6]": call("permute_pooled_embs", POOLED, [0, 7, 6], [0]),
    "input_group[0] has no rows": call("group_index_select_dim0", [POOLED[:0]], [PICKS]),
    "inputs has 6 entries": call("batch_index_select_dim0", IDS, PICKS, [2], [3], [3]),
    "input_num_indices[1] is 0": call("batch_index_select_dim0", IDS, PICKS, [2, 0], [3, 3], [1, 1], True),
    "bounds_check_mode is 7": call("bounds_check_indices", SIZES, IDS, OFFSETS, 7, t([0])),
}


def expect(message, case, device):
    name, args, kwargs = on(device, case)
    with pytest.raises((ValueError, IndexError, TypeError), match=re.escape(message)):
        getattr(sparse, name)(*args, **kwargs)
        opspack.check()


@pytest.mark.parametrize("message", BAD_DATA)
def test_bad_data(backend, message):
    expect(message, BAD_DATA[message], backend)


@pytest.mark.parametrize("message", BAD_SHAPES)
def test_bad_shapes(device, message):
    expect(message, BAD_SHAPES[message], device)


@pytest.mark.parametrize("backend", ["emulated"], indirect=True)
@pytest.mark.parametrize("message", BAD_DATA)
def test_later_kernels_survive_bad_data(backend, monkeypatch, message):
    """On a GPU the error comes late, so the rest of the op runs on whatever the first kernel made of the data."""
    name, args, kwargs = BAD_DATA[message]
    with monkeypatch.context() as patch:
        patch.setattr(opspack.runtime.faults, "poll_thread", lambda: None)
        getattr(sparse, name)(*args, **kwargs)
    with pytest.raises((ValueError, IndexError)):
        opspack.runtime.faults.poll_thread()
