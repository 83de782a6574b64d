"""A program may replace `apply_split_helper` to choose the first values of the optimizer's state."""

import importlib

import pytest
import torch

from opspack.compat.enums import ComputeDevice, EmbOptimType
from opspack.compat.enums import EmbeddingLocation as Location
from tests.compat.test_training import build


@pytest.fixture
def training():
    return importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")


def replace_helper(monkeypatch, training, change):
    """Passes each buffer of `momentum1` through `change`."""
    original = training.apply_split_helper

    def helper(keep, assign, *args, **kwargs):
        def changing(store):
            buffers = "momentum1_dev", "momentum1_host", "momentum1_uvm"
            return lambda name, value: store(name, change(value) if name in buffers else value)

        original(changing(keep), changing(assign), *args, **kwargs)

    monkeypatch.setattr(training, "apply_split_helper", helper)


@pytest.mark.parametrize("locations", [None, [Location.DEVICE, Location.MANAGED_CACHING]])
@pytest.mark.parametrize("optimizer", ["EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD"])
def test_the_first_accumulator_takes_effect(monkeypatch, training, device, locations, optimizer):
    replace_helper(monkeypatch, training, lambda buffer: buffer + 3)
    module = build(device, locations, optimizer=EmbOptimType[optimizer], eps=0.0)
    assert all(state.eq(3).all() for (state,) in module.split_optimizer_states())
    before = module.split_embedding_weights()[1][5].clone()
    module(torch.tensor([5], device=device), torch.tensor([0, 0, 1, 1], device=device)).sum().backward()
    torch.testing.assert_close(module.split_embedding_weights()[1][5], before - 0.5 / (3 + 1) ** 0.5)


def test_a_module_on_the_meta_device_gets_the_values_when_it_leaves(monkeypatch, training):
    replace_helper(monkeypatch, training, lambda buffer: buffer + 3)
    module = build(optimizer=EmbOptimType.EXACT_ADAGRAD).to("meta").to_empty(device="cpu")
    assert all(state.eq(3).all() for (state,) in module.split_optimizer_states())


def test_what_cannot_take_effect_is_refused(monkeypatch, training):
    replace_helper(monkeypatch, training, torch.Tensor.half)
    with pytest.raises(NotImplementedError, match=r"makes momentum1 of torch\.float16"):
        build(optimizer=EmbOptimType.EXACT_ADAGRAD)
    monkeypatch.setattr(training, "construct_split_state", lambda *args: None)
    with pytest.raises(NotImplementedError, match="replacing construct_split_state"):
        build()


def test_construct_split_state(training):
    places = Location.MANAGED_CACHING, Location.DEVICE, Location.MANAGED
    specs = [(rows, 4, at, ComputeDevice.CUDA) for rows, at in zip([2, 3, 5], places, strict=True)]
    assert training.construct_split_state(specs, False, True) == training.SplitState(12, 0, 28, [*places], [0, 0, 8])
    assert training.construct_split_state(specs, True, False) == (10, 0, 0, [Location.DEVICE] * 3, [0, 2, 5])
