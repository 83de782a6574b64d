"""opspack gives what FBGEMM gave, and resumes from what it saved."""

import json

import pytest
import torch
from torch.utils._pytree import tree_flatten

from tests.compat import recording
from tests.compat.conftest import needs_torchrec
from tests.compat.recording import recorded


def assert_same(actual, expected):
    """The same structure, dtypes and shapes. The recording has seven digits."""
    texts = json.dumps(recording.encode(actual), sort_keys=True), json.dumps(recording.encode(expected), sort_keys=True)
    (leaves, structure), (expected_leaves, expected_structure) = (
        tree_flatten(recording.decode(text)) for text in texts
    )
    assert structure == expected_structure
    for leaf, wanted in zip(leaves, expected_leaves, strict=True):
        if isinstance(wanted, torch.Tensor):
            torch.testing.assert_close(leaf, wanted)
        else:
            assert leaf == wanted


@pytest.mark.parametrize("name", [name for name in recording.PROGRAMS if not name.startswith("torchrec")])
def test_program(name):
    assert_same(recording.PROGRAMS[name](), recorded()[name])


@pytest.mark.parametrize("name", recording.TRAININGS)
def test_a_bare_state_dict_resumes(name):
    run, module = recorded()[f"training_{name}"], recording.training_module(**recording.TRAININGS[name])
    module.load_state_dict(run["state"])
    assert_same(recording.train(module, 2), run["second"])


@needs_torchrec
def test_a_torchrec_checkpoint_resumes():
    run = recorded()["torchrec_training"]
    assert_same(recording.torchrec_training(), run)
    assert_same(recording.torchrec_training(run[0]), run)


# One of each kind of adapter. The other ops are opspack's own, whose tests compile them.
COMPILED = [
    *("asynchronous_complete_cumsum", "lengths_range", "jagged_to_padded_dense", "dense_to_jagged"),
    *("jagged_index_select_2d_forward_v2", "stacked_jagged_1d_to_dense", "permute_2D_sparse_data"),
    *("block_bucketize_sparse_features_inference", "batch_index_select_dim0", "permute_pooled_embs_auto_grad"),
    *("regroup_keyed_tensor", "kt_regroup_arguments", "sum_reduce_to_one", "FusedNBitRowwiseQuantizedSBHalfToHalf"),
]


@pytest.mark.parametrize("name", COMPILED)
def test_compiled_op(name):
    op = getattr(torch.ops.fbgemm, name)
    compiled = torch.compile(lambda *args: op(*args), fullgraph=True, backend="aot_eager")
    assert_same(compiled(*recording.OP_ARGUMENTS[name]), recorded()[name][1])
