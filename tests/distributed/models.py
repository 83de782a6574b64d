"""One model, with opspack's tables or with plain parameters, and how the ranks compare the two."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import opspack
from tests.tbe import plain

SHAPES = [(3000, 4), (2000, 6)]
HOT_ROWS = [7, 20]  # Batches keep to these, so that the ranks meet in the same rows.
WIDTH = sum(dim for _, dim in SHAPES)


class PlainTables(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.pooling = module._layout.pooling
        self.tables = nn.ParameterList(table.detach().float() for table in plain.tables_of(module))

    def forward(self, indices, offsets, weights=None):
        tables = [table.double() for table in self.tables]
        return plain.lookup(tables, indices, offsets, weights, pooling=self.pooling).float()


class Model(nn.Module):
    def __init__(self, count=1, shapes=SHAPES, device="cpu", **options):
        super().__init__()
        self.embs = nn.ModuleList(plain.build(shapes, device, **options) for _ in range(count))
        self.head = nn.Linear(WIDTH, 1, device=device)

    def look_up(self, number, *batch):
        return self.embs[number](*batch).float()

    def forward(self, indices, offsets, weights=None, uses=None):
        """`uses` lists the modules to look up, by default each once."""
        total = self.head.weight.new_ones(1, WIDTH)
        for position, number in enumerate(range(len(self.embs)) if uses is None else uses):
            total = total + self.look_up(number, indices, offsets, weights) / (position + 2)
        return self.head(total.tanh()).square().sum()


def batch(size=5, device="cpu", weighted=False):
    indices, offsets = plain.draw(HOT_ROWS, size, 3, device)
    return (indices, offsets, torch.rand(len(indices), device=device)) if weighted else (indices, offsets)


def values(model):
    """Each table, and each other parameter."""
    found = []
    for module in model.modules():
        if isinstance(module, opspack.TableBatchedEmbedding):
            found += [module.table(table.name).to(module.weight.device) for table in module.tables]
        else:
            found += [parameter.detach() for parameter in module.parameters(recurse=False)]
    return found


def assert_same_on_all_ranks(tensors):
    own = torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors])
    gathered = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, own)
    assert all(torch.equal(own, other) for other in gathered)


def replicated(kind=Model, **options):
    """Each rank draws other values, and has another seed for rounding."""
    torch.manual_seed(42 + dist.get_rank())
    return opspack.replicate(kind(**options))


def adagrad(parameters):
    return opspack.optim.Adagrad(parameters, lr=0.1, eps=0.1)


def plain_adagrad(parameters):
    return torch.optim.Adagrad(parameters, lr=0.1, eps=0.1)


def compare(
    program, *, wrap=DistributedDataParallel, optimizers=(adagrad, plain_adagrad), atol=2e-5, ddp=(), **options
):
    """Runs `program(model, optimizer)` with replicated tables, and with plain ones under DDP. Returns the first."""
    model = replicated(**options)
    assert_same_on_all_ranks(values(model.embs))
    torch.manual_seed(42 + dist.get_rank())
    twin = options.pop("kind", Model)(**options)
    twin.embs = nn.ModuleList(map(PlainTables, twin.embs))
    twin = DistributedDataParallel(twin, **dict(ddp))
    start = [value.clone() for value in values(twin)]
    for own, make in zip((wrap(model, **dict(ddp)), twin), optimizers, strict=True):
        torch.manual_seed(7 + dist.get_rank())
        program(own, make(own.parameters()))
    assert_same_on_all_ranks(values(model))
    for actual, expected in zip(values(model), values(twin), strict=True):
        torch.testing.assert_close(actual.float(), expected, rtol=0, atol=atol)
    assert (values(twin)[0] - start[0]).abs().max() > 2 * atol
    return model


def steps(backward, count=3):
    """The program that calls `backward(model, step)` and then steps."""

    def program(model, optimizer):
        for step in range(count):
            backward(model, step)
            optimizer.step()
            optimizer.zero_grad()

    return program


def syncing(model, syncs):
    return contextlib.nullcontext() if syncs else model.no_sync()
