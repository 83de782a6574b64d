"""An eager step of `EmbeddingDict`, beside the flat call and a dict of `nn.EmbeddingBag`s with sparse gradients.

The workload is `criteo` with uneven bags, and no two batches have one size. The rule is row-wise Adagrad. torch has
none, so it is timed with one written here, and with its own SGD, which does less.
"""

import functools
import gc
import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn

import opspack
from benchmarks.timing import CALLS
from benchmarks.workloads import WORKLOADS

CONTENDERS = ["opspack", "flat", "torch-sgd", "torch-adagrad"]


@functools.lru_cache(1)
def batches(device):
    """The workload, and each of its batches both flat and by name."""
    torch.manual_seed(0)
    workload, drawn = replace(WORKLOADS["criteo"], ragged=True).on(device), []
    for _ in range(CALLS):
        flat, size = workload.draw(device), workload.batch
        edges, named = flat.offsets[::size].tolist(), {}
        for t, (begin, end) in enumerate(itertools.pairwise(edges)):
            offsets = flat.offsets[t * size : (t + 1) * size + 1] - begin
            named[f"t{t}"] = opspack.Jagged(flat.indices[begin:end].clone(), offsets)
        drawn.append((flat, named))
    return workload, drawn


class RowwiseAdagrad(torch.optim.Optimizer):
    """For sparse gradients, in plain PyTorch."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.sums = {table: table.new_zeros(len(table)) for table in self.param_groups[0]["params"]}

    @torch.no_grad()
    def step(self):
        for table, sums in self.sums.items():
            sparse = table.grad.coalesce()
            rows, grad = sparse.indices()[0], sparse.values()
            sums.index_add_(0, rows, grad.square().mean(1))
            table.index_add_(0, rows, grad / (sums[rows].sqrt() + 1e-8)[:, None], alpha=-self.defaults["lr"])


@functools.lru_cache(1)
def build(name, device):
    """A function from a batch to its list of outputs, and the optimizer."""
    gc.collect()  # Earlier contenders' tables.
    torch.cuda.empty_cache()
    workload, _ = batches(device)
    if name.startswith("torch"):
        options = {"mode": "sum", "sparse": True, "include_last_offset": True, "device": device}
        bags = nn.ModuleDict(
            {f"t{t}": nn.EmbeddingBag(*shape[:2], **options) for t, shape in enumerate(workload.shapes)}
        )
        optimizer = (torch.optim.SGD if name == "torch-sgd" else RowwiseAdagrad)(bags.parameters(), lr=0.01)
        return lambda _, named: [bags[key](own.values, own.offsets) for key, own in named.items()], optimizer
    if name == "flat":
        module = workload.module(device)
        return lambda flat, _: [module(*flat[:2])], opspack.optim.RowwiseAdagrad(module.parameters(), lr=0.01)
    tables = [opspack.Table(f"t{t}", *shape[:2]) for t, shape in enumerate(workload.shapes)]
    module = opspack.EmbeddingDict(tables, {table.name: table.name for table in tables}, device=device)
    return lambda _, named: [*module(named).values()], opspack.optim.RowwiseAdagrad(module.parameters(), lr=0.01)


@pytest.mark.parametrize("case", ["gradients given", "joined, from a loss"])
@pytest.mark.parametrize("name", CONTENDERS)
def test_eager_step(measure, device, name, case):
    """Each output is given a gradient of its own; or they are joined, as a model does, and take part in a loss."""
    workload, drawn = batches(device)
    (forward, optimizer), rotation = build(name, device), itertools.cycle(drawn)
    whole = torch.randn(workload.output_shape(drawn[0][0]), device=device) / workload.batch
    pieces = [whole] if name == "flat" else [own.clone() for own in whole.split([s.dim for s in workload.shapes], 1)]

    def given():
        torch.autograd.backward(forward(*next(rotation)), pieces)
        optimizer.step()
        optimizer.zero_grad()

    def from_a_loss():
        outputs = forward(*next(rotation))
        ((outputs[0] if name == "flat" else torch.cat(outputs, 1)) * whole).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    floor = workload.floor_bytes(drawn[0][0], training=True)
    measure("features by name: eager step", case, name, given if case == "gradients given" else from_a_loss, floor)
