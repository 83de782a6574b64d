"""Builds `EmbeddingDict`s and their batches, and computes what they should give with plain PyTorch in float64."""

import torch
import torch.nn.functional as F

from opspack import EmbeddingDict, Feature, Jagged, Table
from tests.tbe import plain

TABLES = [Table("user", 30, 8), Table("item", 11, 12), Table("tag", 5, 8)]
FEATURES = {
    "user": "user",
    "recent": Feature("item", "none", padding_idx=0),
    "clicks": Feature("item", "mean", padding_idx=0),
    "bought": Feature("item", padding_idx=-1),
    "friends": Feature("user", "none"),
    "tags": Feature("tag", "mean"),
    "topics": Feature("tag", "none", padding_idx=2),
}
FORMS = ("single", "padded", "jagged", "weighted", "nested")


def build(device="cpu", tables=TABLES, features=FEATURES, **options):
    """Its padding rows are not zero, so that a test sees where they are read."""
    module = EmbeddingDict(tables, features, device=device, **options)
    for table in module.tables:
        module.table(table.name).normal_()
    return module


def draw_feature(module, name, form, batch, longest=5):
    """A `Jagged` has unused values at both ends, which are no rows, and whose weights are not finite."""
    feature, device = module.features[name], module.weight.device
    rows = len(module.table(feature.table))
    if form in ("single", "padded"):
        return torch.randint(rows, (batch,) if form == "single" else (batch, longest)).to(device)
    offsets = F.pad(torch.randint(longest + 1, (batch,)).cumsum(0), (1, 0))
    values = torch.randint(rows, (int(offsets[-1]),))
    if form == "nested":
        return torch.nested.nested_tensor_from_jagged(values.to(device), offsets.to(device))
    weights = None
    if form == "weighted" and feature.pooling != "none":
        weights = F.pad(torch.randn(len(values)), (2, 3), value=torch.nan).to(device).requires_grad_()
    return Jagged(F.pad(values, (2, 3), value=rows).to(device), offsets.to(device) + 2, weights)


def draw(module, batch=6, forms=FORMS[:4], longest=5):
    """The features take turns at `forms`."""
    return {
        name: draw_feature(module, name, forms[number % len(forms)], batch, longest)
        for number, name in enumerate(module.features)
    }


def expected_feature(table, feature, given):
    """On the CPU, with the `padding_idx` of torch's own functions."""
    if isinstance(given, torch.Tensor) and given.is_nested:
        given = Jagged(given.values(), given.offsets())
    if not isinstance(given, Jagged):
        ids = given.cpu().long()
        if feature.pooling == "none":
            return F.embedding(ids, table, feature.padding_idx)
        given = Jagged(ids.flatten(), torch.arange(len(ids) + 1) * ids.shape[1:].numel())
    offsets = given.offsets.cpu().long()
    used = slice(int(offsets[0]), int(offsets[-1]))
    ids = given.values.cpu().long()[used]
    if feature.pooling == "none":
        return F.pad(F.embedding(ids, table, feature.padding_idx), (0, 0, used.start, len(given.values) - used.stop))
    bags = {"offsets": offsets - used.start, "include_last_offset": True, "padding_idx": feature.padding_idx}
    if given.weights is None:
        return F.embedding_bag(ids, table, mode=feature.pooling, **bags)
    sums = F.embedding_bag(ids, table, mode="sum", per_sample_weights=given.weights.cpu().double()[used], **bags)
    counts = F.embedding_bag(ids, torch.ones(len(table), 1), mode="sum", **bags)
    return sums / counts.clamp(min=1) if feature.pooling == "mean" else sums


def expected(tables, features, batch):
    return {name: expected_feature(tables[f.table], f, batch[name]) for name, f in features.items() if name in batch}


def tables_of(module):
    """Differentiable float64 copies on the CPU, by name."""
    return {table.name: module.table(table.name).cpu().double().requires_grad_() for table in module.tables}


def flat(output):
    return output.values() if output.is_nested else output


def check(module, batch, run=None):
    """Compares the outputs and all gradients of `run`, by default the module, with the plain computation."""
    tables = tables_of(module)
    weights = [own.weights for own in batch.values() if isinstance(own, Jagged) and own.weights is not None]
    outputs, wanted = (module if run is None else run)(batch), expected(tables, module.features, batch)
    assert list(outputs) == list(wanted)
    loss = plain_loss = 0
    for name, output in outputs.items():
        plain.assert_close(flat(output).cpu(), wanted[name], 30)
        grad = torch.randn_like(flat(output))
        loss, plain_loss = loss + (flat(output) * grad).sum(), plain_loss + (wanted[name] * grad.cpu()).sum()
    of_tables, *of_weights = torch.autograd.grad(loss, [module.weight, *weights])
    plain_grads = torch.autograd.grad(plain_loss, [*tables.values(), *weights], materialize_grads=True)
    for table, actual, own in zip(module.tables, module._layout.split(of_tables.to_dense()), plain_grads, strict=False):
        plain.assert_close(actual.cpu(), own * table.trainable, 1000)
    for actual, own in zip(of_weights, plain_grads[len(tables) :], strict=True):
        plain.assert_close(actual, own, 100)
    return of_tables
