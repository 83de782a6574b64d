"""Calls after the first run from plans. They must act as the launchers do."""

import copy
import pickle

import pytest
import torch

import opspack
from opspack.tbe import ops
from tests import plans
from tests.conftest import CUDA
from tests.tbe import plain

pytestmark = pytest.mark.parametrize("backend", ["cpu", "emulated", CUDA], indirect=True)

SHAPES = [(2000, 8), (9, 8)]
ROWS = [rows for rows, _ in SHAPES]


def step(module, optimizer, batch, grad):
    output = module(*batch)
    output.backward(grad(output))
    optimizer.step()
    optimizer.zero_grad()
    return output


def warmed(device, **options):
    module = plain.build(SHAPES, device, **options)
    optimizer = opspack.optim.Adam(module.parameters())
    step(module, optimizer, plain.draw(ROWS, 3, 2, device), torch.ones_like)
    return module, optimizer


def shifted(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
def test_same_bits_as_the_launchers_while_all_changes(backend, pooling):
    pair = warmed(backend, pooling=pooling)
    twin = copy.deepcopy(pair)
    grads = [torch.sin, torch.sin, lambda x: shifted(x.sin()), lambda x: x.sin().t().contiguous().t(), torch.cos]
    for number, (size, longest) in enumerate([(5, 2), (40, 9), (0, 1), (7, 0), (300, 40)] * 4):
        indices, offsets = plain.draw(ROWS, size, longest, backend)
        indices = indices.int() if number in (6, 7, 11) else indices
        weighted = pooling != "none" and number >= 14
        batch = indices, offsets, torch.rand(len(indices), device=backend) if weighted else None
        grad = grads[number // 2 % len(grads)]
        for module, optimizer in pair, twin:
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + number)
            if number == 10:
                module.half()
        found = step(*pair, batch, grad)
        with plans.directly():
            assert torch.equal(found, step(*twin, batch, grad))
        assert torch.equal(pair[0].weight, twin[0].weight)


def test_a_new_batch_size_runs_no_launcher(backend, monkeypatch):
    module, optimizer = warmed(backend)
    step(module, optimizer, plain.draw(ROWS, 4, 0, backend, lengths=[[3] * 4] * 2), torch.ones_like)
    monkeypatch.delattr(ops, "meta")
    before = module.weight.detach().clone()
    step(module, optimizer, plain.draw(ROWS, 50, 7, backend), torch.ones_like)
    assert not torch.equal(module.weight, before)


def test_later_calls_are_checked_too(backend):
    module, _ = warmed(backend)
    indices, offsets = plain.draw(ROWS, 3, 0, backend, lengths=[[1, 2, 1]] * 2)
    weights = torch.ones(len(indices), device=backend)
    module(indices, offsets, weights)
    for batch, error, message in [
        ((indices, offsets[1:]), ValueError, "offsets has 6 entries"),
        ((indices, offsets[:0]), ValueError, "offsets has 0 entries"),
        ((indices[:, None], offsets), ValueError, "indices must have shape"),
        ((indices.double(), offsets), TypeError, "indices must be"),
        ((indices, offsets, weights[1:]), ValueError, "per_sample_weights must have shape"),
        ((indices + 9, offsets), IndexError, "is no row of table"),
    ]:
        with pytest.raises(error, match=message):
            module(*batch)
            opspack.check()


def test_ids_changed_before_backward_are_refused(backend):
    module, _ = warmed(backend)
    indices, offsets = plain.draw(ROWS, 3, 2, backend)
    output = module(indices, offsets)
    indices.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_a_pickled_optimizer_updates_its_own_tables(backend):
    module, optimizer = warmed(backend)
    before, twin = module.weight.detach().clone(), pickle.loads(pickle.dumps((module, optimizer)))
    step(*twin, plain.draw(ROWS, 9, 4, backend), torch.ones_like)
    assert torch.equal(module.weight, before) and not torch.equal(twin[0].weight, before)
