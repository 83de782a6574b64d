"""Draws for the embedding lookup, its gradient and the optimizers."""

from functools import partial
from typing import NamedTuple

import torch

import opspack
from tests.differential.draws import FLOATS, quarters
from tests.differential.harness import Call
from tests.sparse.cases import offsets_of

_DECAYS = {"weight_decay": [0.0, 0.03], "max_gradient": [None, None, 1.25]}
# A large eps keeps the updates well conditioned, so that rounding is not amplified.
OPTIMIZERS = {
    "SGD": {},
    "Adagrad": {"eps": [0.1]},
    "RowwiseAdagrad": {"eps": [0.1], "decoupled_weight_decay": [False, True]},
    **{name: {"eps": [0.1]} for name in ("Adam", "PartialRowwiseAdam", "LAMB", "PartialRowwiseLAMB")},
    "LARS": {"eta": [0.3]},
}


class Model(NamedTuple):
    tables: list[opspack.Table]
    features: list[int]
    pooling: str
    weighted: bool
    bounds: str

    @classmethod
    def of(cls, draw, poolings=("sum", "mean", "none", "sum"), least_tables=1):
        pooling, count = draw.option("pooling", poolings), draw.size(12, least_tables)
        widest = draw.option("widest", [248, 248, 1100]) if draw.widths_select_kernels else draw.choice([40, 1100])
        units = draw.option("units", [[None], [None], [8, 4, 1]])
        dims = [draw.width(widest, units[number % len(units)]) for number in range(max(count, len(units)))]
        dims = dims[:1] * len(dims) if pooling == "none" else dims
        heights = [draw.size(2 * draw.budget // (dim * len(dims)), 1) for dim in dims]
        tables = [opspack.Table(f"t{n}", *shape) for n, shape in enumerate(zip(heights, dims, strict=True))]
        features = [*range(len(tables)), *draw.choices(range(len(tables)), k=draw.choice([0, 0, 1, 4]))]
        if draw.chance(0.3):
            draw.shuffle(features)
        weighted = pooling != "none" and draw.option("weighted", [False, True])
        return cls(tables, features, pooling, weighted, draw.choice(["raise", "raise", "warn", "ignore"]))

    @property
    def options(self):
        return {"feature_table_map": self.features, "pooling": self.pooling, "bounds": self.bounds}

    def most_samples(self, draw):
        return draw.budget // sum(self.tables[table].dim + 2 for table in self.features)

    def batch(self, draw, bags=None, positive=False, longest=2**16):
        """Indices, offsets and weights. `bags` has the number for each feature."""
        bags = bags or [draw.size(self.most_samples(draw))] * len(self.features)
        tables = [self.tables[table] for table in self.features]
        counts = draw.split(draw.size(4 * self.most_samples(draw) * len(tables)), len(tables)).tolist()
        lengths = [
            draw.split(min(n, 4 * draw.budget // t.dim), b) for n, t, b in zip(counts, tables, bags, strict=True)
        ]
        lengths = [own.clamp(max=longest) for own in lengths]
        before, after = (draw.ids(9, draw.size(300) if draw.chance(0.15) else 0) for _ in range(2))
        ids = [draw.ids(table.rows, int(own.sum())) for table, own in zip(tables, lengths, strict=True)]
        indices = torch.cat([before, *ids, after])
        indices[torch.rand(len(indices)) < draw.choice([0, 0, 0, 0.2, 1 if draw.chance(0.2) else 0])] = -1
        offsets = (offsets_of(torch.cat(lengths)) + len(before)).to(draw.offset_dtype)
        if draw.chance(0.7):
            draw.spoil(indices, indices, offsets, edges=[len(indices) + 1, *(table.rows for table in tables[:3])])
        return indices, offsets, quarters(len(indices), positive=positive) if self.weighted else None


def builder(draw, model, host=False, positive=False):
    """A function that makes the module on a device, and the coarsest dtype in it."""
    dtype = draw.option("dtype", FLOATS)
    output_dtype = draw.option("output dtype", [dtype, dtype, *FLOATS])
    values = {f"tables.{t.name}.weight": quarters(t.rows, t.dim, positive=positive) for t in model.tables}
    options = {"kernel": draw.choice(["auto", "v1", "v2"]), "dtype": dtype, "output_dtype": output_dtype}
    if host:
        options |= {"location": "host", "cache_rows": draw.size(sum(table.rows for table in model.tables))}

    def build(device):
        module = opspack.TableBatchedEmbedding(model.tables, device="meta", **model.options, **options)
        module.to_empty(device=device).load_state_dict(values)
        return module

    return build, max(dtype, output_dtype, key=lambda each: torch.finfo(each).eps)


def _backward(module, side, batch, *sizes, positive=False):
    indices, offsets, weights = side.put(batch, grad=True)
    output = module(indices, offsets, weights, *sizes)
    output.backward(side.grad_for(output, positive))
    return output, None if weights is None else weights.grad


def _lookup(variable_batch, draw):
    model = Model.of(draw, ["sum", "mean"]) if variable_batch else Model.of(draw)
    (build, coarsest), sizes = builder(draw, model), None
    if variable_batch:
        ranks = draw.size(4, 1)
        sizes = [[draw.size(model.most_samples(draw) // ranks) for _ in range(ranks)] for _ in model.features]
    batch = model.batch(draw, sizes and [*map(sum, sizes)])

    def run(side):
        module = build(side.device)
        return _backward(module, side, batch, sizes), module.weight.grad.to_dense()

    return Call(run, coarsest if model.pooling == "mean" else None)


def _gradient(draw):
    """Accumulates, scales and measures."""
    model = Model.of(draw)
    build, coarsest = builder(draw, model)
    batches = [model.batch(draw, positive=True) for _ in range(draw.randint(1, 3))]
    order = draw.option("norm", [2, 1, torch.inf])

    def run(side):
        module = build(side.device)
        for batch in batches:
            _backward(module, side, batch, positive=True)
        grad = module.weight.grad.mul_(0.5)
        return torch.linalg.vector_norm(grad, order), grad.to_dense()

    return Call(run, coarsest)


def train(module, optimizer, side, batch):
    """The gradients are positive: one that cancelled to nearly nothing would leave its direction to rounding."""
    optimizer.zero_grad()
    results = _backward(module, side, batch, positive=True)
    optimizer.step()
    return results


def _training(name, draw, wrap=lambda optimizer: optimizer):
    host = name is None
    name = draw.option("host optimizer", ["RowwiseAdagrad", *OPTIMIZERS]) if host else name
    model = Model.of(draw)
    build, coarsest = builder(draw, model, host, positive=True)
    options = {option: draw.choice(choices) for option, choices in (_DECAYS | OPTIMIZERS[name]).items()}
    options |= {"stochastic_rounding": draw.option("stochastic", [True, False]), "in_backward": draw.chance(0.2)}
    if name == "RowwiseAdagrad":
        options["max_norm"] = draw.option("max_norm", [None, 2.5])
    # Trained rows do not add up exactly, so bags stay short enough for fp32 to hold its tolerance in any order.
    batches = [model.batch(draw, positive=True, longest=100) for _ in range(2)]
    ahead = [draw.choice([None, *batches, model.batch(draw)]) if host else None for _ in batches]
    # SGD's step grows with a row's lookups. If it took rows below zero, the next sums would cancel.
    lr = 0.25 / max(len(batch[0]) + 1 for batch in batches) if name == "SGD" else 0.125

    def run(side):
        module = build(side.device)
        optimizer = wrap(getattr(opspack.optim, name)(module.parameters(), lr=lr, **options))
        results = []
        for batch, wanted in zip(batches, ahead, strict=True):
            if wanted:
                module.prefetch(*side.put(wanted[:2]))
            results.append(train(module, optimizer, side, batch))
        state = {key: value for key, value in optimizer.state_dict()["state"][0].items() if key != "seed"}
        return results, state, dict(module.state_dict())

    return Call(run, coarsest)


CASES = {
    "TableBatchedEmbedding": partial(_lookup, False),
    "TableBatchedEmbedding-variable_batch": partial(_lookup, True),
    "TableBatchedEmbedding-host": partial(_training, None),
    "RowGradient": _gradient,
    **{name: partial(_training, name) for name in OPTIMIZERS},
    "Combined": partial(_training, "Adam", wrap=opspack.optim.Combined),
}
