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


# The shapes of these ops' results depend on data, or on a plan that lies in tensors.
UNTRACED = ("permute_duplicate_pooled_embs", "permute_duplicate_pooled_embs_auto_grad")


@pytest.mark.parametrize("name", [name for name in recording.OP_ARGUMENTS if name not in UNTRACED])
def test_compiled_op(name):
    op = getattr(torch.ops.fbgemm, name)
    compiled = torch.compile(lambda *args: op(*args), fullgraph=True, backend="aot_eager")
    assert_same(compiled(*recording.OP_ARGUMENTS[name]), recorded()[name][1])
