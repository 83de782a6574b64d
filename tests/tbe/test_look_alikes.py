"""What works on a module with a parameter for each table takes effect here too, or is refused."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, distribute_tensor

import opspack
from opspack.tbe.checkpoint import is_table_view
from tests.optim.plain import Twin
from tests.tbe import plain

SHAPES, ROWS = [(5, 4), (9, 4)], [5, 9]
LOCATIONS = [{}, {"location": "host"}, {"location": "host", "cache_rows": 4}]
VIEWS = {
    "table": lambda module: module.table("t1"),
    "attribute": lambda module: module.tables.t1.weight,
    "entry": lambda module: module.state_dict()["tables.t1.weight"],
    "trainable": lambda module: module.table("t1")[2:].requires_grad_(),
}


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(
    ("statement", "cure"),
    [
        ("tables.t0.weight = ones", r"table\('t0'\).copy_"),
        ("tables.t0.weight = torch.nn.Parameter(ones)", r"table\('t0'\).copy_"),
        ("tables.t0.weight = tables.t1.weight", "feature_table_map"),
        ("tables.t0.weight.data = ones", r"table\('t0'\).copy_"),
        ("tables.t0 = torch.nn.Embedding(5, 4)", r"table\('t0'\).copy_"),
        ("tables.t0.weight.requires_grad_(False)", "trainable=False"),
        ("tables.t0.weight.requires_grad = False", "trainable=False"),
        ("tables.t0.requires_grad = False", "trainable=False"),
    ],
)
def test_refused(statement, cure, quantized):
    module = plain.build(SHAPES)
    module = opspack.QuantizedTableBatchedEmbedding.from_float(module, "int8") if quantized else module
    before = module.weight.clone()
    with pytest.raises((AttributeError, NotImplementedError), match=cure):
        exec(statement, {"tables": module.tables, "ones": torch.ones(5, 4), "torch": torch})
    assert torch.equal(module.weight, before)


@pytest.mark.parametrize("options", LOCATIONS, ids=str)
def test_writes_in_place_take_effect(device, options):
    module = plain.build(SHAPES, device, **options)
    tracker = opspack.RowTracker(module)
    nn.init.ones_(module.tables.t1.weight)
    module.tables.t1.weight += 1
    module.tables.t1.weight.data *= 3
    assert (module.table("t1") == 6).all() and (tracker.take()["t1"][1] == 6).all()


def test_a_tables_weight_is_an_ordinary_tensor_to_others():
    module = plain.build(SHAPES)
    weight, expected = module.tables.t1.weight, module.table("t1").clone()
    layer, file = nn.Embedding.from_pretrained(weight, freeze=False), io.BytesIO()
    torch.save(weight, file)
    file.seek(0)
    for other in torch.load(file, weights_only=True), copy.deepcopy(weight), weight.clone():
        assert type(other) is torch.Tensor and torch.equal(other, expected)
    assert isinstance(copy.deepcopy(layer).weight, nn.Parameter)
    assert torch.equal(torch.compile(lambda: module.tables.t1.weight * 2, backend="aot_eager")(), expected * 2)
    product = torch.compile(lambda rows: rows @ rows.T, fullgraph=True, backend="aot_eager")
    assert torch.equal(product(weight), expected @ expected.T) and not isinstance(weight, nn.Parameter)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(torch.arange(9)), expected)
    layer(torch.tensor([0])).sum().backward()
    torch.optim.SGD(layer.parameters(), lr=1).step()
    assert torch.equal(module.table("t1")[0], expected[0] - 1)


@pytest.mark.parametrize("options", LOCATIONS, ids=str)
@pytest.mark.parametrize("view", VIEWS)
def test_a_stock_optimizer_refuses_a_view(device, view, options):
    module = plain.build(SHAPES, device, **options)
    tensor = VIEWS[view](module)
    assert is_table_view(tensor) and not is_table_view(tensor.clone()) and not is_table_view(module.weight)
    with pytest.raises(ValueError, match=r"view of a table.*the module's parameters\(\)"):
        torch.optim.SGD([tensor]).step()


def test_a_closure_may_give_a_view_its_gradient():
    module = plain.build(SHAPES)
    view, expected = module.table("t1").requires_grad_(), module.table("t1") - 1
    with pytest.raises(ValueError, match="view of a table"):
        torch.optim.SGD([view], lr=1).step(lambda: module(*plain.draw(ROWS, 2, 3)).sum().backward())
    torch.optim.SGD([view], lr=1).step(closure=lambda: view.sum().backward())
    assert torch.equal(module.table("t1"), expected)


def test_tables_may_be_pickled():
    module = plain.build(SHAPES)
    assert list(pickle.loads(pickle.dumps(module.tables))) == list(module.tables)


def test_a_frozen_layer_on_a_table_may_be_in_an_optimizer():
    module = plain.build(SHAPES)
    layer, bias = nn.Embedding.from_pretrained(module.table("t0")), nn.Parameter(torch.zeros(1))
    bias.sum().backward()
    torch.optim.SGD([layer.weight, bias], lr=1).step()
    assert bias.item() == -1


@pytest.mark.parametrize("options", LOCATIONS, ids=str)
@pytest.mark.parametrize("how", [setattr, nn.Module.__setattr__, lambda m, *args: m.register_parameter(*args)])
def test_a_new_weight_takes_effect(device, options, how):
    module, batch = plain.build(SHAPES, device, **options), plain.draw(ROWS, 8, 5, device)
    module(*batch)
    values = torch.randn(module.weight.shape, device=device)
    how(module, "weight", weight := nn.Parameter(values.clone()))
    assert module.weight is weight and torch.equal(module.table("t0").flatten().cpu(), values[:20].cpu())
    optimizer = opspack.optim.RowwiseAdagrad(module.parameters(), lr=0.1)
    twin = Twin(module, "RowwiseAdagrad", lr=0.1)
    for model, stepper in (module, optimizer), (twin, twin):
        model(*batch).square().sum().backward()
        stepper.step()
    twin.check()


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Parameter(torch.ones(14, 4)),
        lambda: nn.Parameter(torch.ones(56).double()),
        lambda: nn.Parameter(torch.ones(112)[::2]),
        lambda: plain.build([(7, 8)]).weight,
        lambda: plain.build(SHAPES, location="host").weight,
    ],
)
def test_a_weight_that_does_not_fit(make):
    module = plain.build(SHAPES)
    old = module.weight
    with pytest.raises(ValueError, match=r"weight must be a contiguous|weight belongs to a module of other"):
        module.weight = make()
    assert module.weight is old


def test_two_modules_share_a_weight(device):
    first, second = plain.build(SHAPES, device), plain.build(SHAPES, device)
    second.weight, batch = first.weight, plain.draw(ROWS, 8, 5, device)
    optimizer, twin = opspack.optim.RowwiseAdagrad(second.parameters(), lr=0.1), Twin(first, "RowwiseAdagrad", lr=0.1)
    for models, stepper in ((first, second), optimizer), ((twin, twin), twin):
        sum(model(*batch).square().sum() for model in models).backward()
        stepper.step()
    twin.check()


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_fully_shard_may_ignore_the_weight(mesh):
    model = nn.Sequential(plain.build(SHAPES), nn.Linear(8, 2))
    fully_shard(model, mesh=mesh, ignored_params={model[0].weight})
    model.load_state_dict({key: torch.ones_like(value) for key, value in model.state_dict().items()})
    assert (model[0].weight == 1).all()


def test_a_dtensor_is_not_loaded(mesh):
    module = plain.build(SHAPES)
    before = module.weight.clone()
    state = {"tables.t0.weight": torch.ones(5, 4)}
    state["tables.t1.weight"] = distribute_tensor(torch.ones(9, 4), mesh, [Replicate()])
    with pytest.raises(RuntimeError, match=r"is a DTensor; pass its full_tensor\(\)"):
        module.load_state_dict(state)
    assert torch.equal(module.weight, before)
