"""The ops run from plans, of which a few serve many sizes."""

import pytest
import torch

from opspack import sparse
from opspack.runtime import dispatch
from opspack.runtime.plans import runner
from tests import emulator
from tests.sparse.cases import NAMES, arguments, floats, jagged_ids, offsets_of, on

NEED_TORCH = ("jagged_unique_indices",)
SIZES = [(keys, batch) for keys in (3, 5, 8) for batch in range(9, 40, 3)]


@pytest.fixture(params=["cpu", "emulated"])
def launches(request, monkeypatch):
    """Gets an entry whenever a launcher is run in Python."""
    if request.param == "emulated":
        emulator.install(monkeypatch)
    runner.load()
    runner.forget()
    seen, choose = [], dispatch.Backends.__call__
    monkeypatch.setattr(dispatch.Backends, "__call__", lambda *args: seen.append(args[0]) or choose(*args))
    return seen


def assert_planned(launches, call):
    """`call(keys, batch)` needs Python for few sizes, and for none a second time."""
    direct = []
    for size in SIZES * 2:
        launches.clear()
        torch.manual_seed(0)
        call(*size)
        direct.append(bool(launches))
    assert 1 <= sum(direct[: len(SIZES)]) <= 6
    assert not any(direct[len(SIZES) :])


@pytest.mark.parametrize("name", [name for name in NAMES if name not in NEED_TORCH])
def test_forward(launches, name):
    assert_planned(launches, lambda *size: getattr(sparse, name)(*arguments(*size)[name]))


@pytest.mark.parametrize("name", ["regroup_keyed_tensor", "permute_pooled_embs", "block_bucketize_sparse_features"])
def test_with_backward(launches, name):
    def call(*size):
        results = floats(getattr(sparse, name)(*on("cpu", arguments(*size)[name])))
        torch.autograd.backward(results, [*map(torch.ones_like, results)])

    assert_planned(launches, call)


@pytest.mark.parametrize("mode", [0, 1, 2])
def test_bounds_check(launches, mode):
    def call(keys, batch):
        lengths, ids, _ = jagged_ids(keys, batch)
        version = ids._version
        sparse.bounds_check_indices(torch.full((keys,), 100), ids, offsets_of(lengths), mode, torch.tensor([0]))
        assert ids._version > version

    assert_planned(launches, call)


def test_regroup_gives_gradients_to_those_that_need_them():
    """One input has no gradient, one is given twice, and one result is not used."""
    fixed, trained = torch.randn(2, 1), torch.randn(2, 2, requires_grad=True)
    given = [fixed, trained, trained], [["a"], ["b", "c"], ["d"]], [[1], [1, 1], [2]], [["d", "a", "c"], ["b"]]
    for _ in range(3):
        used, _ = sparse.regroup_keyed_tensor(*given)
        (grad,) = torch.autograd.grad(used.square().sum(), trained, create_graph=True)
        torch.testing.assert_close(grad, trained * torch.tensor([2, 4]))
        assert torch.autograd.grad(grad.sum(), trained)[0].tolist() == [[2, 4]] * 2
