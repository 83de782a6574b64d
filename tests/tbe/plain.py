"""Builds modules and batches for the tests, and computes what they should give with `F.embedding_bag` in float64."""

import torch
import torch.nn.functional as F

from opspack import Table, TableBatchedEmbedding


def build(shapes, device="cpu", **options):
    """A module whose tables, named t0, t1 and so on, have the `(rows, dim)` in `shapes` and values near 1 in size."""
    module = TableBatchedEmbedding([Table(f"t{i}", *shape) for i, shape in enumerate(shapes)], device=device, **options)
    for table in module.tables:
        module.table(table.name).normal_()
    return module


def draw(rows, batch, longest, device="cpu", lengths=None):
    """Indices and offsets for features with `rows` rows each, and bags of 0 to `longest` ids."""
    lengths = torch.randint(longest + 1, (len(rows), batch)) if lengths is None else torch.as_tensor(lengths)
    indices = torch.cat([torch.randint(count, (int(own.sum()),)) for count, own in zip(rows, lengths, strict=True)])
    return indices.to(device), F.pad(lengths.flatten().cumsum(0), (1, 0)).to(device)


def tables_of(module):
    """Differentiable float64 copies of the tables."""
    return [module.table(table.name).double().requires_grad_() for table in module.tables]


def lookup(tables, indices, offsets, weights=None, features=None, pooling="sum"):
    """Ids that are not rows add nothing, but count in a mean.

    It runs on the CPU. On CUDA, torch's embedding backward has a rare race, and reads that compute-sanitizer reports.
    """
    device, tables, indices, offsets = indices.device, [table.cpu() for table in tables], indices.cpu(), offsets.cpu()
    features = range(len(tables)) if features is None else features
    batch, outputs = (len(offsets) - 1) // len(features), []
    for feature, table in enumerate(tables[number] for number in features):
        own = offsets[feature * batch : (feature + 1) * batch + 1].long()
        ids = indices[own[0] : own[-1]].long()
        scales = ((ids >= 0) & (ids < len(table))).double()
        ids = ids.clamp(0, len(table) - 1)
        if pooling == "none":
            outputs.append(F.embedding(ids, table) * scales[:, None])
            continue
        if weights is not None:
            scales = scales * weights[own[0] : own[-1]].cpu()
        sums = F.embedding_bag(
            ids, table, own - own[0], mode="sum", per_sample_weights=scales, include_last_offset=True
        )
        outputs.append(sums / own.diff().clamp(min=1)[:, None] if pooling == "mean" else sums)
    return torch.cat(outputs, 0 if pooling == "none" else 1).to(device)


def dense_grads(module):
    return module._layout.split(module.weight.grad.to_dense())


def assert_close(actual, expected, terms=1):
    """Allows one rounding to the actual dtype, and fp32 error in sums of `terms` values near 1."""
    rtol = max(torch.finfo(actual.dtype).eps, 1e-5)
    torch.testing.assert_close(actual.double(), expected.detach().double(), rtol=rtol, atol=1e-5 * terms**0.5)


def check_lookup(module, indices, offsets, weights=None, features=None, pooling="sum", run=None):
    """Compares the output and all gradients of `run`, by default the module, with the plain computation."""
    tables = tables_of(module)
    own_weights = None if weights is None else weights.detach().requires_grad_()
    plain_weights = None if weights is None else weights.detach().double().requires_grad_()
    module.zero_grad()
    output = (module if run is None else run)(indices, offsets, own_weights)
    expected = lookup(tables, indices, offsets, plain_weights, features, pooling)
    assert_close(output, expected, int(offsets.diff().max()) if len(offsets) > 1 else 1)

    grad = torch.randn_like(output)
    output.backward(grad)
    expected.backward(grad.double())
    repeats = int(indices.unique(return_counts=True)[1].max()) if len(indices) else 1
    for actual, table in zip(dense_grads(module), tables, strict=True):
        assert_close(actual, table.grad, repeats)
    if weights is not None:
        assert_close(own_weights.grad, plain_weights.grad, max(table.dim for table in module.tables))
