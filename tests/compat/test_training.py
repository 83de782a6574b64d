"""The training modules, beyond what FBGEMM's CPU build could record."""

import copy
import pickle
import re
import sys

import pytest
import torch

import opspack
from opspack.compat.dense import DenseTableBatchedEmbeddingBagsCodegen as Dense
from opspack.compat.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbOptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)
from opspack.compat.enums import EmbeddingLocation as Location
from opspack.compat.training import SplitTableBatchedEmbeddingBagsCodegen as Split
from tests.tbe import plain

SHAPES, FEATURES = [(45, 4), (70, 8)], [0, 1, 0]
ROWS = [SHAPES[table][0] for table in FEATURES]
ADAM = {"optimizer": EmbOptimType.ADAM}


def build(device="cpu", locations=None, shapes=SHAPES, **options):
    locations = locations or [Location.HOST if device == "cpu" else Location.DEVICE] * 2
    specs = [(*shape, own, ComputeDevice[device.upper()]) for shape, own in zip(shapes, locations, strict=True)]
    module = Split(specs, FEATURES, **{"learning_rate": 0.5, **options})
    module.init_embedding_weights_uniform(-1, 1)
    return module


def batch(seed, device="cpu"):
    torch.manual_seed(seed)
    return plain.draw(ROWS, 9, 3, device), torch.randn(9, 16).to(device)


def step(module, seed):
    inputs, grad = batch(seed, module.current_device)
    module(*inputs).backward(grad)


def contents(module):
    return module.split_embedding_weights(), module.get_optimizer_state()


def assert_equal(first, second):
    torch.testing.assert_close(contents(first), contents(second), rtol=0, atol=0, check_device=False)


ADAM_OPTIONS = {"eps": 0.1, "beta1": 0.5, "beta2": 0.75}, {"eps": 0.1, "betas": (0.5, 0.75)}
ROWWISE = "EXACT_ROWWISE_ADAGRAD", "RowwiseAdagrad"


@pytest.mark.parametrize(
    ("kind", "rule", "given", "meant"),
    [
        (*ROWWISE, {"weight_decay_mode": WeightDecayMode.L2, "max_norm": 1.5}, {"max_norm": 1.5}),
        (*ROWWISE, {"weight_decay_mode": WeightDecayMode.DECOUPLE}, {"decoupled_weight_decay": True}),
        ("ADAM", "Adam", *ADAM_OPTIONS),
        ("PARTIAL_ROWWISE_ADAM", "PartialRowwiseAdam", *ADAM_OPTIONS),
        ("LAMB", "LAMB", *ADAM_OPTIONS),
        ("PARTIAL_ROWWISE_LAMB", "PartialRowwiseLAMB", *ADAM_OPTIONS),
        ("LARS_SGD", "LARS", {"momentum": 0.5, "eta": 0.25}, {"momentum": 0.5, "eta": 0.25}),
    ],
)
def test_optimizer_equals_the_native_one(device, kind, rule, given, meant):
    module = build(device, optimizer=EmbOptimType[kind], weight_decay=0.125, **given)
    native = plain.build(SHAPES, device, feature_table_map=FEATURES)
    for number, table in enumerate(module.split_embedding_weights()):
        native.table(f"t{number}").copy_(table)
    optimizer = getattr(opspack.optim, rule)(native.parameters(), lr=0.5, weight_decay=0.125, **meant)
    for seed in range(2):
        step(module, seed)
        inputs, grad = batch(seed, device)
        native(*inputs).backward(grad)
        optimizer.step()
        optimizer.zero_grad()
        module.update_hyper_parameters({"lr": 0.25, "weight_decay": 0.25})
        optimizer.param_groups[0].update(lr=0.25, weight_decay=0.25)
    for number, (table, states) in enumerate(zip(*contents(module), strict=True)):
        assert states and torch.equal(table, native.table(f"t{number}"))
        for name, state in states.items():
            assert torch.equal(state, optimizer.state[native.weight][f"tables.t{number}.{name}"])


@pytest.mark.parametrize(
    "locations", [[Location.MANAGED] * 2, [Location.MANAGED_CACHING] * 2, [Location.DEVICE, Location.MANAGED_CACHING]]
)
def test_placement_changes_no_result_and_checkpoints_cross_it(device, locations):
    first, second = build(device, **ADAM), build(device, locations, **ADAM)
    step(first, 0)
    second.load_state_dict(first.state_dict())
    for seed in 1, 2:
        second.prefetch(*batch(seed, device)[0])
        step(first, seed)
        step(second, seed)
    assert_equal(first, second)
    third = build(**ADAM)
    third.load_state_dict(second.state_dict())
    assert_equal(first, third)
    assert third.iter.tolist() == [3]


def test_rows_that_were_saved_in_fbgemms_cache_win():
    module = build(locations=[Location.DEVICE, Location.MANAGED_CACHING])
    expected = [table.clone() for table in module.split_embedding_weights()]
    expected[1][6] = 7
    cache = {
        "cache_hash_size_cumsum": torch.tensor([-1, 0, -1, 70]),
        "lxu_cache_state": torch.tensor([[-1, 6]]),
        "uvm_cache_stats": torch.zeros(6, dtype=torch.int64),
        "lxu_cache_weights": torch.full((2, 8), 7.0),
    }
    module.load_state_dict({**module.state_dict(), **cache})
    torch.testing.assert_close(module.split_embedding_weights(), expected)


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    module = build(**ADAM)
    before = copy.deepcopy(module)
    with pytest.raises(RuntimeError, match=re.escape("is [0, 44, 0, 114], not [0, 45, 0, 115]")):
        module.load_state_dict(build(shapes=[(44, 4), (70, 8)], **ADAM).state_dict())
    with pytest.raises(RuntimeError, match=re.escape("momentum2_host has no [45, 4] floats")):
        module.load_state_dict(build(optimizer=EmbOptimType.PARTIAL_ROWWISE_ADAM).state_dict())
    assert_equal(module, before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_trains_by_itself(device, clone):
    module = build(**ADAM)
    step(module, 0)
    other = clone(module).to(device)
    step(module, 1)
    step(other, 1)
    torch.testing.assert_close(contents(module), contents(other), check_device=False)


def test_from_the_meta_device(device):
    module, empty = build(device, **ADAM), build(device, **ADAM).to("meta")
    assert all(table.is_meta for table in empty.split_embedding_weights())
    empty.to_empty(device=device).load_state_dict(module.state_dict())
    step(module, 0)
    step(empty, 0)
    assert_equal(module, empty)


def test_flat_buffers_are_live_and_no_optimizer_finds_them():
    module = build(optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD)
    step(module, 0)
    start = module.weights_physical_offsets[1]
    assert module.weights_host[start:].data_ptr() == module.split_embedding_weights()[1].data_ptr()
    assert module.weights_offsets.tolist() == [0, start, 0]
    assert torch.equal(module.get_states("momentum1")[1], torch.cat([s for (s,) in module.split_optimizer_states()]))
    assert module.weights_dev.numel() == module.momentum2_host.numel() == 0
    assert [parameter.numel() for parameter in module.parameters()] == [0]


def test_freezing_and_resetting_rows():
    module = build(optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD)
    assert not module.requires_grad_(False)(*batch(0)[0]).requires_grad
    step(module.requires_grad_(), 0)
    tables, states = copy.deepcopy(contents(module))
    row = int(states[1]["sum"].argmax())
    tables[1][row] = states[1]["sum"][row] = 0
    module.reset_embedding_weight_momentum(*map(torch.tensor, ([0, row], [0, 1, 2], [1], [1])))
    torch.testing.assert_close(contents(module), (tables, states))


def test_a_bad_id_warns_trains_nothing_and_is_left_as_it_was(device):
    module = build(device)
    before = copy.deepcopy(module)
    indices, offsets = torch.tensor([45, -7], device=device), torch.tensor([0, 1, 2, 2], device=device)
    with pytest.warns(RuntimeWarning, match="is no row of table"):
        output = module(indices, offsets)
        opspack.check()
    output.sum().backward()
    assert not output.any() and indices.tolist() == [45, -7]
    assert_equal(module, before)
    with pytest.raises(IndexError):
        build(device, bounds_check_mode=BoundsCheckMode.V2_FATAL)(indices, offsets)
        opspack.check()


def test_switches(monkeypatch):
    assert build()._placement.parts[0].native._layout.kernel == "auto"
    assert build(use_experimental_tbe=True)._placement.parts[0].native._layout.kernel == "v2"
    for name in "FBGEMM_TBE_V2", "FBGEMM_EXPERIMENTAL_TBE":
        with monkeypatch.context() as patch:
            patch.setenv(name, "1")
            assert build()._placement.parts[0].native._layout.kernel == "v2"
            patch.setenv(name, "0")
            assert build(use_experimental_tbe=True)._placement.parts[0].native._layout.kernel == "v2"
    monkeypatch.setenv("FBGEMM_TBE_BOUNDS_CHECK_MODE", "4")
    assert build()._placement.parts[0].native._layout.bounds == "ignore"
    monkeypatch.setenv("FBGEMM_EXPERIMENTAL_TBE", "yes")
    with pytest.raises(ValueError, match="FBGEMM_EXPERIMENTAL_TBE is 'yes'"):
        build()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("optimizer", EmbOptimType.SHAMPOO),
        ("weight_decay_mode", WeightDecayMode.COUNTER),
        ("weights_precision", SparseType.INT8),
        ("cache_algorithm", CacheAlgorithm.LFU),
        ("cache_precision", SparseType.FP16),
        ("optimizer_state_dtypes", {"momentum1": SparseType.BF16}),
        ("gather_uvm_cache_stats", True),
        ("enable_raw_embedding_streaming", True),
    ],
)
def test_unsupported_options_raise_by_name(name, value):
    with pytest.raises(NotImplementedError, match=f"{name}="):
        build(locations=[Location.MANAGED_CACHING] * 2, **{name: value})


def test_options_without_effect():
    with pytest.warns(UserWarning, match="weight_decay=0.5 has no effect with EXACT_SGD"):
        build(weight_decay=0.5)
    with pytest.raises(TypeError, match="no argument 'lr'"):
        build(lr=0.5)


def test_compiled_step(device):
    module = build(device, optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD)
    other = copy.deepcopy(module)
    other.compile(fullgraph=True, backend="aot_eager")
    for seed in range(2):
        step(module, seed)
        step(other, seed)
    assert_equal(module, other)


def test_dense_without_pooling(device):
    module = Dense([(5, 6), (0, 6), (3, 6)], pooling_mode=PoolingMode.NONE, use_cpu=device == "cpu")
    output = module(torch.tensor([4, 2, 2], device=device), torch.tensor([0, 1, 1, 3], device=device))
    output.sum().backward()
    assert torch.equal(output, module.weights.view(8, 6)[[4, 7, 7]])
    assert module.weights.grad.view(8, 6)[:, 0].tolist() == [0, 0, 0, 0, 1, 0, 0, 2]


@pytest.mark.parametrize("sizes", [None, [[1], [1], [1]]])
@pytest.mark.parametrize("compiled", [False, True])
def test_an_id_for_an_empty_shard_is_a_bad_id(device, sizes, compiled):
    module = build(device, shapes=[(0, 4), (70, 8)], optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD)
    if compiled:
        module.compile(fullgraph=True, backend="aot_eager")
    indices, offsets = torch.tensor([-1, 0, 0], device=device), torch.arange(4, device=device)
    for _ in range(2):
        row = module.split_embedding_weights()[1][0].clone()
        with pytest.warns(RuntimeWarning, match=re.escape("indices[2] = 0 is for a table or shard that has no rows")):
            output = module(indices, offsets, batch_size_per_feature_per_rank=sizes).flatten()
            opspack.check()
        output.sum().backward()
        assert torch.equal(output, torch.nn.functional.pad(row, (4, 4)))
    assert indices.tolist() == [-1, 0, 0]
    with pytest.raises(IndexError, match="has no rows"):
        build(device, shapes=[(0, 4), (70, 8)], bounds_check_mode=BoundsCheckMode.FATAL)(indices, offsets)
        opspack.check()


def test_inside_distributed_data_parallel(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    module = build()
    other = copy.deepcopy(module)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(module)
        for seed in range(2):
            inputs, grad = batch(seed)
            wrapped(*inputs).backward(grad)
            step(other, seed)
    finally:
        torch.distributed.destroy_process_group()
    assert_equal(module, other)


@pytest.mark.parametrize("clone", [lambda module: module, copy.deepcopy])
def test_state_loaded_through_old_views_reaches_cached_rows(device, clone):
    first = build(device, **ADAM)
    second = clone(build(device, [Location.MANAGED_CACHING] * 2, cache_load_factor=1.0, **ADAM))
    second.load_state_dict(first.state_dict())
    for module in first, second:
        states = module.get_optimizer_state()
        step(module, 0)
        module.flush()
        for state in states:
            state["exp_avg"].fill_(3)
        step(module, 0)
    assert_equal(first, second)


@pytest.mark.parametrize("optimizer", ["ADAM", "EXACT_ROWWISE_ADAGRAD", "PARTIAL_ROWWISE_ADAM"])
def test_old_views_of_state_are_live_without_a_flush(backend, optimizer):
    first = build(backend, optimizer=EmbOptimType[optimizer])
    second = build(backend, [Location.MANAGED_CACHING] * 2, cache_load_factor=1.0, optimizer=EmbOptimType[optimizer])
    second.load_state_dict(first.state_dict())
    seen = []
    for module in first, second:
        states = [state for own in module.split_optimizer_states() for state in own]
        step(module, 0)
        seen.append([state.clone() for state in states])
        states[0].fill_(3)
        step(module, 0)
    torch.testing.assert_close(*seen, rtol=0, atol=0)
    assert_equal(first, second)


def test_enforce_hbm_keeps_managed_tables_on_the_device(device):
    first, second = build(device), build(device, [Location.MANAGED_CACHING] * 2, enforce_hbm=True)
    second.load_state_dict(first.state_dict())
    assert not second._placement.has_host_part and second.weights_uvm.numel()
    assert_equal(first, second)


def test_host_tables_are_not_copied_to_the_device_to_be_saved(device):
    module = build(device, [Location.MANAGED] * 2)
    saved = module.state_dict()["weights_uvm"]
    assert saved.is_cpu and torch.equal(saved, torch.cat([t.flatten() for t in module.split_embedding_weights()]).cpu())


def test_share_memory():
    module = build(**ADAM)
    other = copy.deepcopy(module)
    for seed in range(2):
        step(module, seed)
        step(other, seed)
        module.share_memory()
    assert_equal(module, other)
    assert all(tensor.is_shared() for tensor in torch.utils._pytree.tree_leaves([contents(module), module.iter]))


def test_assigned_settings_take_effect_or_raise():
    module = build(**ADAM)
    other = build(**ADAM, eps=0.5, gradient_clipping=True)
    other.load_state_dict(module.state_dict())
    module.optimizer_args = module.optimizer_args._replace(eps=0.5, gradient_clipping=True)
    step(module, 0)
    step(other, 0)
    assert_equal(module, other)
    module.pooling_mode = PoolingMode.SUM
    with pytest.raises(NotImplementedError, match="changing pooling_mode"):
        module.pooling_mode = PoolingMode.MEAN


def test_integer_weights_are_cast():
    module, ((indices, offsets), _) = build(), batch(0)
    assert torch.equal(module(indices, offsets, indices), module(indices, offsets, indices.float()))


def test_metrics_and_scripting():
    module = build()
    assert module.get_cache_miss_counter().tolist() == [0, 0] and module.uuid != build().uuid
    with pytest.raises(NotImplementedError, match="gather_uvm_cache_stats"):
        module.print_uvm_cache_stats()
    with pytest.raises(NotImplementedError, match="script of SplitTableBatchedEmbeddingBagsCodegen"):
        torch.jit.script(torch.nn.Sequential(module))
