"""`TableBatchedEmbedding` as an `nn.Module`: construction, copies, conversions and very large tables."""

import copy
import pickle

import pytest
import torch
from torch import nn

import opspack
from opspack import Table, TableBatchedEmbedding
from tests.optim.plain import Twin
from tests.tbe import plain

SHAPES, ROWS = [(50, 8), (9, 4)], [50, 9]


def check_trains(module, device):
    optimizer, twin = opspack.optim.SGD(module.parameters(), lr=0.1), Twin(module, "SGD", lr=0.1)
    batch = plain.draw(ROWS, 8, 5, device)
    optimizer.zero_grad()
    for model, stepper in (module, optimizer), (twin, twin):
        model(*batch).sum().backward()
        stepper.step()
    assert isinstance(module.weight.grad, opspack.RowGradient)
    twin.check()


def test_backward_uses_the_batch_that_autograd_saved(backend):
    module, (indices, offsets) = plain.build(SHAPES, backend), plain.draw(ROWS, 8, 5, backend)
    tables = plain.tables_of(module)
    (4 * plain.lookup(tables, indices, offsets)).sum().backward()
    twice = module(indices, offsets).sum()
    twice.backward(retain_graph=True)
    twice.backward()
    moved, old = module(indices, offsets).sum(), indices.data
    indices.data = old.clone()
    old.zero_()
    moved.backward()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        from_copies = module(indices, offsets).sum()
    spoiled = module(indices, offsets).sum()
    indices.zero_()
    from_copies.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoiled.backward()
    for found, table in zip(plain.dense_grads(module), tables, strict=True):
        plain.assert_close(found, table.grad)


def test_a_gradient_that_a_hook_keeps_stays_unreduced(device):
    module, kept = plain.build(SHAPES, device), []
    module.weight.register_hook(kept.append)
    check_trains(module, device)
    assert module.weight.grad.to_dense().any() and torch.equal(module.weight.grad.to_dense(), kept[0].to_dense())
    module.weight.grad.zero_()
    assert kept[0].to_dense().any()


def test_initial_weights():
    table = TableBatchedEmbedding([Table("a", 3, 1), Table("b", 400, 64)]).table("b")
    assert table.abs().max() <= 0.05 and table.std().item() == pytest.approx(0.05 / 3**0.5, rel=0.03)


def test_repr():
    assert repr(plain.build(SHAPES)) == "TableBatchedEmbedding([t0: 50 x 8, t1: 9 x 4], features=2, pooling='sum')"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copies_are_independent(device, duplicate):
    module = plain.build(SHAPES, device)
    module(*plain.draw(ROWS, 8, 5, device)).sum().backward()
    before, other = module.weight.detach().clone(), duplicate(module)
    assert torch.equal(other.weight, before)
    check_trains(other, device)
    assert torch.equal(module.weight, before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_to(device, dtype):
    module = plain.build(SHAPES)
    module(*plain.draw(ROWS, 8, 5)).sum().backward()
    before, grad = module.table("t1").clone(), module.weight.grad.to_dense()
    module.to(device, dtype)
    assert torch.equal(module.table("t1"), before.to(device, dtype))
    assert torch.equal(module.weight.grad.to_dense().cpu().float(), grad)
    check_trains(module, device)


def test_built_on_meta(device):
    with torch.device("meta"):
        module = plain.build(SHAPES, None)
        assert module(torch.zeros(7).long(), torch.zeros(7).long()).shape == (3, 12)
    module.to_empty(device=device).reset_parameters()
    check_trains(module, device)


def test_share_memory():
    module = plain.build(SHAPES).share_memory()
    assert module.weight.is_shared()
    check_trains(module, "cpu")


def test_frozen(device):
    module = plain.build(SHAPES, device).requires_grad_(False)
    assert not module(*plain.draw(ROWS, 8, 5, device)).requires_grad


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_from_embedding_bags(device, mode):
    user, item = (nn.EmbeddingBag(*shape, mode=mode, device=device) for shape in SHAPES)
    module = TableBatchedEmbedding.from_embedding_bags(nn.ModuleDict({"user": user, "item": item, "seen": item}))
    assert list(module.tables) == [Table("user", 50, 8), Table("item", 9, 4)]
    ids = torch.randint(9, (3, 5, 2), device=device)
    expected = torch.cat([user(ids[0]), item(ids[1]), item(ids[2])], 1)
    torch.testing.assert_close(module(ids.flatten(), torch.arange(0, 31, 2, device=device)), expected)


@pytest.mark.parametrize("option", [{"mode": "max"}, {"max_norm": 1.0}, {"padding_idx": 0}, {"mode": "sum"}])
def test_from_embedding_bags_refuses_what_it_would_change(option):
    with pytest.raises(ValueError, match=rf"bags\['1'\] has {next(iter(option))}="):
        TableBatchedEmbedding.from_embedding_bags([nn.EmbeddingBag(5, 4), nn.EmbeddingBag(5, 4, **option)])


@pytest.mark.parametrize(
    ("mode", "cure", "ids"), [("sum", "pad with the id -1", [1, -1, 3]), ("mean", "leave the padding out", [1, 3])]
)
def test_the_advice_for_padding_idx_is_true(mode, cure, ids):
    bag = nn.EmbeddingBag(5, 4, mode=mode, padding_idx=0)
    expected = bag(torch.tensor([[1, 0, 3]]))
    with pytest.raises(ValueError, match=cure):
        TableBatchedEmbedding.from_embedding_bags(bag)
    bag.padding_idx = None
    module = TableBatchedEmbedding.from_embedding_bags(bag)
    torch.testing.assert_close(module(torch.tensor(ids), torch.tensor([0, len(ids)])), expected)


@pytest.mark.parametrize("mode", [{"kernel": "v1"}, {"kernel": "v2"}, {"pooling": "none"}], ids=str)
def test_tables_past_2_to_the_31(device, mode):
    """The tables are never filled, so on a CPU only the pages that are touched take memory."""
    rows = 2**25 + 3
    tables = [Table("large", rows, 64), Table("after", 5, 64)]
    module = TableBatchedEmbedding(tables, dtype=torch.float16, device="meta", **mode).to_empty(device=device)
    looked_up = [module.table("large")[rows - 1], module.table("after")[4]]
    for row, value in zip(looked_up, (3, 7), strict=True):
        row.fill_(value)
    output = module(*(torch.tensor(ints, dtype=torch.int32, device=device) for ints in ([rows - 1, 4], [0, 1, 2])))
    assert output.flatten().tolist() == [3] * 64 + [7] * 64
    output.sum().backward()
    opspack.optim.SGD(module.parameters(), lr=1).step()
    assert torch.cat(looked_up).tolist() == [2] * 64 + [6] * 64


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [{"kernel": "v1"}, {"kernel": "v2"}, {"pooling": "none"}], ids=str)
def test_output_past_2_to_the_32(mode):
    batch = 2**24 + 5
    module = plain.build([(2, 256)], "cuda", dtype=torch.float16, **mode)
    indices = torch.zeros(batch, dtype=torch.int32, device="cuda")
    indices[-1] = 1
    output = module(indices, torch.arange(batch + 1, dtype=torch.int32, device="cuda"))
    assert torch.equal(output[-2:], module.table("t0"))
    grad = output.detach().zero_()
    grad[-2], grad[-1] = 2, 3
    output.backward(grad)
    assert module.weight.grad.to_dense().tolist() == [2] * 256 + [3] * 256
    del output, grad, module
    torch.cuda.empty_cache()
