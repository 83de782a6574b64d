"""One training module whose tables are in several locations, and lookups that overlap an update."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import opspack
from opspack.compat.enums import BoundsCheckMode, ComputeDevice, EmbOptimType, PoolingMode
from opspack.compat.enums import EmbeddingLocation as Location
from opspack.compat.training import SplitTableBatchedEmbeddingBagsCodegen as Split
from opspack.tbe.host import row_cache
from opspack.transfer import host_memory
from tests.compat.test_training import FEATURES, ROWS, assert_equal, batch, build, contents, step
from tests.tbe import plain

DEVICE, MANAGED, CACHING = Location.DEVICE, Location.MANAGED, Location.MANAGED_CACHING
MIXES = [[DEVICE, MANAGED], [CACHING, DEVICE], [MANAGED, CACHING]]
each_mix = pytest.mark.parametrize("locations", MIXES, ids=["device-managed", "caching-device", "managed-caching"])


def pair(device, locations, **options):
    first, second = build(device, **options), build(device, locations, **options)
    second.load_state_dict(first.state_dict())
    return first, second


@each_mix
@pytest.mark.parametrize("optimizer", ["EXACT_ROWWISE_ADAGRAD", "PARTIAL_ROWWISE_ADAM"])
def test_views_of_uncached_tables_and_of_all_state_stay_live(device, locations, optimizer):
    modules, seen = pair(device, locations, optimizer=EmbOptimType[optimizer]), []
    for module in modules:
        tables = [own for own, at in zip(module.split_embedding_weights(), locations, strict=True) if at != CACHING]
        views = tables + [state for own in module.split_optimizer_states() for state in own]
        for seed in range(3):
            step(module, seed)
            seen.append([view.clone() for view in views])
            for view in views:
                view.mul_(0.5)
    torch.testing.assert_close(seen[:3], seen[3:], rtol=0, atol=0)
    assert_equal(*modules)


def test_each_table_is_where_it_was_asked_to_be_and_the_cache_has_the_planned_size(device):
    shapes = [(4096, 4), (1024, 64), (640, 8)]
    specs = [
        (*shape, at, ComputeDevice[device.upper()]) for shape, at in zip(shapes, [DEVICE, DEVICE, CACHING], strict=True)
    ]
    module = Split(specs, cache_load_factor=0.25)
    assert [module.weights_dev.numel(), module.weights_uvm.numel()] == [4096 * 4 + 1024 * 64, 640 * 8]
    assert [host_memory.owns(host_memory.host_view(own)) for own in (module.weights_dev, module.weights_uvm)] == [0, 1]
    assert row_cache.find(module.weights_dev) is None
    assert row_cache.find(module.weights_uvm)._weight.cached.shape == (160, 8)


@each_mix
@pytest.mark.parametrize("pooling", PoolingMode)
@pytest.mark.parametrize("compiled", [False, True])
def test_results_and_gradients_equal_those_of_one_location(device, locations, pooling, compiled):
    modules = pair(device, locations, shapes=[(45, 8), (70, 8)], pooling_mode=pooling, optimizer=EmbOptimType.ADAM)
    if compiled:
        modules[1].compile(fullgraph=True, backend="aot_eager")
    results, (indices, offsets) = [], plain.draw(ROWS, 9, 3, device)
    for module in modules:
        weights = None if pooling == PoolingMode.NONE else torch.ones(len(indices), device=device, requires_grad=True)
        for _ in range(2):
            output = module(indices, offsets, weights)
            output.sin().sum().backward()
        results.append((output, None if weights is None else weights.grad, contents(module)))
    torch.testing.assert_close(*results)
    assert modules[1].iter.tolist() == [2]


@each_mix
def test_a_variable_batch_and_a_bad_id(device, locations):
    modules = pair(device, locations, bounds_check_mode=BoundsCheckMode.FATAL)
    indices, offsets = (torch.tensor(own, device=device) for own in ([3, 44, 69, 7, 3, 1], [0, 2, 3, 4, 4, 6]))
    outputs = [module(indices, offsets, batch_size_per_feature_per_rank=[[1, 0], [1, 1], [0, 2]]) for module in modules]
    for output in outputs:
        output.square().sum().backward()
    assert torch.equal(*outputs)
    assert_equal(*modules)
    with pytest.raises(IndexError, match=r"indices\[1\] = 70"):
        modules[1](torch.tensor([0, 70, 0], device=device), torch.arange(4, device=device))
        opspack.check()


@each_mix
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_trains_by_itself(device, locations, clone):
    first, second = pair(device, locations, optimizer=EmbOptimType.PARTIAL_ROWWISE_ADAM)
    step(first, 0)
    step(second, 0)
    third = clone(second)
    views = third.split_optimizer_states()
    for module in first, second, third:
        step(module, 1)
    assert_equal(first, second)
    assert_equal(first, third)
    torch.testing.assert_close(views, first.split_optimizer_states(), rtol=0, atol=0)


def test_a_released_pickle_with_all_tables_on_the_host_is_parted():
    """The release stored this module after its first step."""
    stored = torch.load(Path(__file__).with_name("mixed.b323650.pt"), weights_only=False)
    torch.manual_seed(0)
    module = build("cpu", [DEVICE, CACHING], optimizer=EmbOptimType.PARTIAL_ROWWISE_ADAM)
    step(module, 0)
    for own in stored, module:
        step(own, 1)
    torch.testing.assert_close(contents(stored), contents(module))
    assert not host_memory.owns(stored.weights_dev) and host_memory.owns(stored.weights_uvm)


@pytest.mark.parametrize("locations", [None, [CACHING, DEVICE]])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_next_batch_is_looked_up_before_backward(device, locations, compiled):
    """As in a semi-synchronous pipeline. Per-sample weights get their gradient from the tables that backward finds."""
    module = build(device, locations)
    tables = [table.clone().requires_grad_() for table in module.split_embedding_weights()]
    if compiled:
        module.compile(fullgraph=True, backend="aot_eager")
    pending = []
    for seed in range(2):
        (indices, offsets), grad = batch(seed, device)
        weights = torch.rand(len(indices), device=device, requires_grad=True)
        pending.append((module(indices, offsets, weights), indices, offsets, weights, grad))
    for output, indices, offsets, weights, grad in pending:
        output.backward(grad)
        columns = []
        for feature, table in enumerate(FEATURES):
            starts = offsets[9 * feature :][:10]
            own = slice(int(starts[0]), int(starts[-1]))
            bags = indices[own], tables[table], starts[:-1] - starts[0]
            columns.append(F.embedding_bag(*bags, mode="sum", per_sample_weights=weights[own]))
        of_weights, *of_tables = torch.autograd.grad(torch.cat(columns, 1), [weights, *tables], grad)
        tables = [(table - 0.5 * own).detach().requires_grad_() for table, own in zip(tables, of_tables, strict=True)]
        torch.testing.assert_close((weights.grad, module.split_embedding_weights()), (of_weights, tables))
