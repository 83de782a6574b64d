"""The modules under `fx.symbolic_trace` and `torch.jit.trace`."""

import copy
import io
import pickle

import pytest
import torch
from torch import fx, nn

import opspack
from opspack import QuantizedTableBatchedEmbedding
from tests.tbe import plain

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore::torch.jit.TracerWarning")
SHAPES, ROWS = [(50, 8), (9, 8)], [50, 9]


class Model(nn.Module):
    def __init__(self, embedding, call=lambda embedding, *batch: embedding(*batch)):
        super().__init__()
        self.embedding, self.call = embedding, call

    def forward(self, indices, offsets):
        return self.call(self.embedding, indices, offsets).sin()


def build(kind, device):
    if kind == "quantized":
        return QuantizedTableBatchedEmbedding.from_float(plain.build(SHAPES, device), "int8")
    options = {"cached": {"location": "host", "cache_rows": 4}, "unpooled": {"pooling": "none"}}
    return plain.build(SHAPES, device, **options.get(kind, {}))


def assert_same(traced, model, device):
    batch = plain.draw(ROWS, 7, 6, device)
    found, expected = traced(*batch), model(*batch)
    assert torch.equal(found, expected) and found.requires_grad == expected.requires_grad
    if found.requires_grad:
        pairs = (found, traced), (expected, model)
        grads = [torch.autograd.grad(output.sum(), list(owner.parameters()))[0].to_dense() for output, owner in pairs]
        torch.testing.assert_close(*grads)


@pytest.mark.parametrize("kind", ["float", "cached", "unpooled", "quantized"])
@pytest.mark.parametrize("nested", [False, True])
def test_fx(device, kind, nested):
    model = Model(build(kind, device)) if nested else build(kind, device)
    traced = fx.symbolic_trace(model)
    assert_same(traced, model, device)
    assert_same(copy.deepcopy(traced), model, device)
    assert not nested or traced.state_dict().keys() == model.state_dict().keys()


@pytest.mark.parametrize("kind", ["float", "quantized"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_traced_model_is_traced_again(kind, nested):
    model = Model(build(kind, "cpu")) if nested else build(kind, "cpu")
    traced = fx.symbolic_trace(model)
    for again in fx.symbolic_trace(traced), pickle.loads(pickle.dumps(traced)):
        assert_same(again, model, "cpu")


def test_fx_with_batch_sizes_and_with_constant_ids():
    batch = plain.draw(ROWS, 2, 3)
    for call in lambda module, *own: module(*own, None, [[3, 4], [5, 2]]), lambda module, *_: module(*batch):
        model = Model(build("float", "cpu"), call)
        assert_same(fx.symbolic_trace(model), model, "cpu")


def test_fx_keeps_an_update():
    def call(module, rows, values):
        module.update_rows("t0", rows, values)
        return values

    traced = fx.symbolic_trace(fx.symbolic_trace(Model(build("quantized", "cpu"), call)))
    traced.graph.eliminate_dead_code()
    traced.recompile()
    traced(torch.tensor([3]), torch.full((1, 8), 2.0))
    assert (traced.embedding.dequantize("t0")[3] == 2).all()


def test_fx_refuses_a_sync():
    def call(pair, values, _):
        pair.sync_to_device()
        return values + pair.dev

    with pytest.raises(NotImplementedError, match="sync outside the traced code"):
        fx.symbolic_trace(Model(opspack.HostDeviceBufferPair(3), call))


@pytest.mark.parametrize("kind", ["float", "cached", "unpooled", "quantized"])
def test_jit(device, kind):
    model, file = Model(build(kind, device)), io.BytesIO()
    traced = torch.jit.trace(model, plain.draw(ROWS, 2, 3, device))
    assert_same(traced, model, device)
    torch.jit.save(traced, file)
    file.seek(0)
    assert_same(torch.jit.load(file), model, device)


def test_jit_refuses_batch_sizes():
    model = Model(build("float", "cpu"), lambda module, *batch: module(*batch, None, [[1], [3]]))
    with pytest.raises(NotImplementedError, match=r"use torch.compile"):
        torch.jit.trace(model, plain.draw(ROWS, 2, 3))
