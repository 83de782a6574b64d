"""Draws for dynamic tables, which are small enough to fill and churn."""

import opspack
from tests.differential.draws import FLOATS
from tests.differential.embeddings import Model, train
from tests.differential.harness import Call


def _dynamic(draw, table, counting):
    options = {"eviction": draw.choice(["lru", "lfu"]), "ttl": draw.choice([None, 1, 2]), "seed": draw.size(99)}
    options["min_count"] = draw.choice([1, 2, 3]) if counting else 1
    return opspack.DynamicTable(table.name, draw.size(table.rows, 1), table.dim, init_scale=0, **options)


def _training(draw):
    """Rows start as zeros and only grow, so that no sum cancels."""
    model, counting = Model.of(draw), draw.option("counting", [False, True])
    tables = [
        _dynamic(draw, own, counting) if n == 0 or draw.chance(0.7) else own for n, own in enumerate(model.tables)
    ]
    dtype, name = draw.option("dtype", FLOATS), draw.option("optimizer", ["RowwiseAdagrad", "Adam"])
    cache = {"location": "host", "cache_rows": draw.size(99)} if draw.option("host", [False, True]) else {}
    batches = [model.batch(draw, positive=True, longest=100) for _ in range(4)]

    def run(side):
        module = opspack.TableBatchedEmbedding(tables, dtype=dtype, device="meta", **model.options, **cache)
        module.to_empty(device=side.device)  # Drawing rows would shift the gradients that only the CPU draws next.
        for table in tables:
            module.table(table.name).zero_()
        optimizer = getattr(opspack.optim, name)(module.parameters(), lr=0.125, eps=0.1, stochastic_rounding=False)
        results = [train(module, optimizer, side, batch) for batch in batches]
        return results, dict(module.state_dict())

    return Call(run, dtype)


CASES = {"DynamicTable": _training}
