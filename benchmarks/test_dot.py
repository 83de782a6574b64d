"""A step of a sampled softmax: `dot`, beside gathering the rows and multiplying. All three are compiled."""

import itertools

import pytest
import torch

import opspack

ROWS, NEGATIVES, DIM = 100_000, 128, 256
QUERIES = {"cuda": 25_000, "cpu": 500}


@pytest.mark.parametrize("contender", ["opspack", "gather", "torch"])
def test_sampled_softmax(measure, device, contender):
    """The contender "gather" takes the rows with `lookup`, and "torch" from an `nn.Embedding`."""
    torch.manual_seed(0)
    if contender == "torch":
        table = torch.nn.Embedding(ROWS, DIM, device=device)
        optimizer, gather = torch.optim.SGD(table.parameters(), lr=0.01), table
    else:
        table = opspack.EmbeddingDict([opspack.Table("item", ROWS, DIM)], {"item": "item"}, device=device)
        optimizer, gather = opspack.optim.SGD(table.parameters(), lr=0.01), lambda ids: table.lookup("item", ids)

    @torch.compile(fullgraph=True)
    def loss(queries, ids):
        scores = table.dot("item", queries, ids) if contender == "opspack" else (gather(ids) * queries[:, None]).sum(2)
        return (scores.logsumexp(1) - scores[:, 0]).mean()

    queries = torch.randn(QUERIES[device], DIM, device=device, requires_grad=True)
    batches = itertools.cycle(torch.randint(ROWS, (2, len(queries), NEGATIVES), device=device))

    def step():
        loss(queries, next(batches)).backward()
        optimizer.step()
        queries.grad = table.weight.grad = None

    # The rows that are looked up are read in each direction, and then updated.
    floor = 4 * min(ROWS, len(queries) * NEGATIVES) * DIM * 4 + 3 * queries.nbytes
    measure("sampled softmax step", f"{len(queries)} x {NEGATIVES} x {DIM}", contender, step, floor)
