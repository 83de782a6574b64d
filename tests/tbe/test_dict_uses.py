"""`EmbeddingDict` with the rest of the library, `from_modules`, and `lookup` and `matrix` on both modules."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opspack
from opspack import EmbeddingDict, Feature, Jagged, QuantizedTableBatchedEmbedding, Table, TableBatchedEmbedding
from tests.tbe import by_name, plain


def loss_of(outputs):
    return sum(output.sin().sum() for output in outputs.values())


@pytest.mark.parametrize("options", [{}, {"location": "host", "cache_rows": 9}], ids=["device", "cached"])
def test_training_with_accumulation_scaling_and_clipping(device, options):
    module = by_name.build(device, **options)
    tables = by_name.tables_of(module)
    optimizer = opspack.optim.Adagrad(module.parameters(), lr=0.1, eps=0.1)
    stock, scaler = torch.optim.Adagrad(tables.values(), lr=0.1, eps=0.1), torch.amp.GradScaler(device, 4.0)
    for _ in range(3):
        for batch in by_name.draw(module, 5), {"tags": by_name.draw_feature(module, "tags", "jagged", 3)}:
            scaler.scale(loss_of(module(batch)) + module.matrix("tag").square().sum()).backward()
            (loss_of(by_name.expected(tables, module.features, batch)) + tables["tag"].square().sum()).backward()
        scaler.unscale_(optimizer)
        for own in module.parameters(), tables.values():
            nn.utils.clip_grad_norm_(own, 5.0)
        assert "lookups" in repr(module.weight.grad)
        scaler.step(optimizer), scaler.update(), stock.step(), optimizer.zero_grad(), stock.zero_grad()
    for name, table in tables.items():
        plain.assert_close(module.table(name).cpu(), table, 10)
    assert (module.cache_stats()["misses"] > 0) == bool(options)


def test_a_prefetched_batch_misses_no_row(device):
    module = by_name.build(device, location="host", cache_rows=46)
    batch = by_name.draw(module)
    module.prefetch(batch)
    module(batch)
    assert module.cache_stats()["misses"] == 0 < module.cache_stats()["hits"]
    by_name.check(module, batch)


def test_half_tables_and_an_update_in_backward(device):
    module = by_name.build(device, dtype=torch.bfloat16, output_dtype=torch.float32)
    tables, batch = by_name.tables_of(module), by_name.draw(module)
    optimizer = opspack.optim.SGD(module.parameters(), lr=0.5, stochastic_rounding=False, in_backward=True)
    loss_of(module(batch)).backward()
    loss_of(by_name.expected(tables, module.features, batch)).backward()
    assert module.weight.grad is None and optimizer.state[module.weight]["step"] == 1
    for name, table in tables.items():
        plain.assert_close(module.table(name).cpu(), table - 0.5 * table.grad)


def test_state_dicts_copies_and_pickles():
    module = by_name.build()
    batch = by_name.draw(module)
    assert list(module.state_dict()) == ["tables.user.weight", "tables.item.weight", "tables.tag.weight"]
    flat = TableBatchedEmbedding(by_name.TABLES[::-1])
    flat.load_state_dict(module.state_dict())
    loaded = EmbeddingDict(by_name.TABLES, module.features, device="meta")
    loaded.load_state_dict(flat.state_dict(), assign=True)
    for other in loaded, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        torch.testing.assert_close(other(batch), module(batch), rtol=0, atol=0)
        assert "lookups" in repr(by_name.check(other, batch))
    assert repr(module) == "EmbeddingDict([user: 30 x 8, item: 11 x 12, tag: 5 x 8], features=7)"


def test_modules_of_other_features_share_a_weight():
    first, second = by_name.build(), by_name.build(features={"other": Feature("item", "none")})
    second.weight, ids = first.weight, torch.tensor([3])
    loss_of(first({"bought": ids}) | second({"other": ids})).backward()
    assert "2 lookups" in repr(first.weight.grad)
    torch.testing.assert_close(plain.dense_grads(first)[1][3], 2 * first.table("item")[3].cos())


def test_a_second_derivative():
    module = by_name.build(tables=[*by_name.TABLES[:2], Table("tag", 5, 8, trainable=False)])
    tables, batch = by_name.tables_of(module), by_name.draw(module)
    with pytest.raises(NotImplementedError, match="padding_idx"):
        torch.autograd.grad(loss_of(module(batch)), module.weight, create_graph=True)[0].sum().backward()
    ids, trained = torch.tensor([[1, 2], [2, 4]]), [tables["user"], tables["item"]]
    outputs = module(dict.fromkeys(["user", "clicks", "tags", "friends"], ids))
    (first,) = torch.autograd.grad(sum(own.sum() for own in outputs.values()) ** 2, module.weight, create_graph=True)
    (first + 1).square().sum().backward()
    total = 2 * tables["user"][ids].sum() + tables["item"][ids].sum() / 2 + tables["tag"][ids].sum() / 2
    sum((own + 1).square().sum() for own in torch.autograd.grad(total**2, trained, create_graph=True)).backward()
    for actual, table in zip(plain.dense_grads(module), trained, strict=False):
        plain.assert_close(actual, table.grad, 1000)


@torch.no_grad()
def test_a_quantized_copy_takes_the_same_batches(backend):
    module = by_name.build(backend)
    served = QuantizedTableBatchedEmbedding.from_float(module, {"user": "int8", "item": "int4", "tag": "fp16"})
    tables = {name: served.dequantize(name).cpu().double() for name in served.formats}
    batch, ids = by_name.draw(module), torch.tensor([[1], [4]], device=backend)
    for name, wanted in by_name.expected(tables, served.features, batch).items():
        plain.assert_close(served(batch)[name].cpu(), wanted, 30)
    plain.assert_close(served.lookup("item", ids).cpu(), tables["item"][ids.cpu()])
    plain.assert_close(served.matrix("user").cpu(), tables["user"])


def test_a_tracker_feeds_a_compiled_quantized_copy():
    module = by_name.build()
    served = pickle.loads(pickle.dumps(QuantizedTableBatchedEmbedding.from_float(module, "fp32")))
    tracker, optimizer = opspack.RowTracker(module), opspack.optim.SGD(module.parameters(), lr=1)
    batch = {"recent": torch.tensor([[0, 4]]), "user": torch.tensor([7])}
    loss_of(module(batch)).backward()
    optimizer.step()
    changes = tracker.take()
    assert {name: rows.tolist() for name, (rows, _) in changes.items()} == {"user": [7], "item": [4]}
    for name, change in changes.items():
        served.update_rows(name, *change)
    torch.testing.assert_close(torch.compile(served, fullgraph=True, backend="aot_eager")(batch), module(batch))


@pytest.mark.parametrize(
    ("dims", "pooling"), [([8] * 3, "sum"), ([4, 8, 8, 6], "mean"), ([3, 8], "sum"), ([8] * 3, "none"), ([4, 8], None)]
)
def test_lookup_and_matrix_add_to_a_batch_unreduced(backend, dims, pooling):
    shapes = [(9, dim) for dim in dims]
    module = plain.build(shapes, backend, pooling=pooling or "sum")
    if pooling is None:
        module = by_name.build(backend, module.tables, {"t0": "t0"})
    tables, ids = plain.tables_of(module), torch.randint(9, (5, 1, 3), device=backend)
    loss = (module.lookup("t1", ids) @ module.matrix("t1").t()).sin().sum() + module.lookup("t0", ids[0, 0, 0]).sum()
    wanted = (tables[1][ids] @ tables[1].t()).sin().sum() + tables[0][ids[0, 0, 0]].sum()
    if pooling is not None:
        batch = plain.draw([9] * len(dims), 4, 3, backend)
        loss, wanted = loss + module(*batch).sum(), wanted + plain.lookup(tables, *batch, pooling=pooling).sum()
    (loss + wanted).backward()
    assert "lookups" in repr(module.weight.grad)
    for actual, table in zip(plain.dense_grads(module), tables, strict=True):
        torch.testing.assert_close(actual, table.grad.float(), rtol=1e-4, atol=1e-3)


def test_a_tied_head_holds_only_its_table():
    module = by_name.build(tables=[Table("user", 100_000, 8), *by_name.TABLES[1:]])
    F.linear(module.lookup("user", torch.tensor([5])), module.matrix("tag")).sum().backward()
    assert sum(tensor.nbytes for tensor in module.weight.grad._contents.read().tensors()) < 1000


def test_bad_lookups():
    module = plain.build([(9, 4)])
    with pytest.raises(KeyError, match="no table named 'other'"):
        module.matrix("other")
    with pytest.raises(TypeError, match="ids of 't0' must be a tensor, got list"):
        module.lookup("t0", [1])
    with pytest.raises(IndexError, match="id 9, at flat position 1 of 't0'"):
        module.lookup("t0", torch.tensor([[0], [9]]))


def test_from_modules_trains_as_they_do(device):
    modules = nn.ModuleDict(
        {
            "user": nn.Embedding(9, 4),
            "recent": nn.Embedding(7, 6, padding_idx=-1),
            "clicks": nn.EmbeddingBag(7, 6, padding_idx=6),
            "words": nn.EmbeddingBag.from_pretrained(torch.randn(8, 5), mode="sum"),
        }
    ).to(device)
    modules["clicks"].weight = modules["recent"].weight
    module = EmbeddingDict.from_modules(modules)
    assert [(t.name, t.trainable) for t in module.tables] == [("user", True), ("recent", True), ("words", False)]
    assert module.features["clicks"] == Feature("recent", "mean", 6) and module.weight.device.type == device
    modules.cpu()
    optimizers = [opspack.optim.SGD(module.parameters(), lr=0.1), torch.optim.SGD(modules.parameters(), lr=0.1)]
    for _ in range(3):
        batch = {name: torch.randint(7, (5, 4)) for name in modules}
        got = {name: own.cpu() for name, own in module({name: ids.to(device) for name, ids in batch.items()}).items()}
        wanted = {name: modules[name](ids) for name, ids in batch.items()}
        torch.testing.assert_close(got, wanted)
        (loss_of(got) + loss_of(wanted)).backward()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()


def test_from_modules_that_are_all_frozen_or_differ_in_dtype():
    modules = {"a": nn.Embedding(3, 2).requires_grad_(False), "b": nn.Embedding(3, 2).half().requires_grad_(False)}
    with pytest.raises(ValueError, match=r"modules\['b'\] has dtype=torch.float16"):
        EmbeddingDict.from_modules(modules)
    module = EmbeddingDict.from_modules(modules, dtype=torch.float32)
    assert not module.weight.requires_grad and torch.equal(module.table("b"), modules["b"].weight.float())
    module.requires_grad_().matrix("a").sum().backward()
    assert plain.dense_grads(module)[0].sum() == 6


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


def _hooked():
    module = nn.Embedding(3, 2)
    module.weight.register_hook(torch.neg)
    return module


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Embedding(3, 2, max_norm=1.0), "max_norm=1.0"),
        (lambda: nn.EmbeddingBag(3, 2, mode="max"), "mode='max'"),
        (lambda: nn.Embedding(3, 2, scale_grad_by_freq=True), "scale_grad_by_freq=True"),
        (lambda: nn.Linear(3, 2), "got Linear"),
        (lambda: Scaled(3, 2), "Scaled with a forward of its own"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Embedding(3, 2)), "parametrization"),
        (_hooked, "hooks"),
    ],
)
def test_from_modules_refuses_what_it_would_lose(make, message):
    with pytest.raises((TypeError, ValueError), match=rf"modules\['a'\].*{message}"):
        EmbeddingDict.from_modules({"a": make()})


def test_recomputation_and_reused_buffers():
    module = by_name.build()
    values, offsets = plain.draw([5], 4, 5)
    batch = dict.fromkeys(module.features, Jagged(values, offsets))
    wanted = torch.autograd.grad(loss_of(module(batch)), module.weight)[0].to_dense()
    again = torch.utils.checkpoint.checkpoint(lambda: loss_of(module(batch)), use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(again, module.weight)[0].to_dense(), wanted)
    loss = loss_of(module(batch))
    values.zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, module.weight)[0].to_dense(), wanted)
