"""Draws for the embedding lookup, its gradient and the optimizers."""

from dataclasses import replace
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
    "SGD": {"momentum": [0.0, 0.0, 0.5]},
    "Adagrad": {"eps": [0.1], "initial_accumulator_value": [0.0, 0.5]},
    "RowwiseAdagrad": {"eps": [0.1], "decoupled_weight_decay": [False, True]},
    **{name: {"eps": [0.1]} for name in ("Adam", "AdamW", "PartialRowwiseAdam", "LAMB", "PartialRowwiseLAMB")},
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


def _dot(draw):
    model = Model.of(draw)
    build, table = builder(draw, model)[0], draw.choice(model.tables)
    count = draw.size(model.most_samples(draw))
    ids = draw.ids(table.rows, count * (each := draw.size(min(300, 4 * draw.budget // (table.dim * count + 1)))))
    draw.spoil(ids, edges=[table.rows])
    arguments = quarters(count, table.dim, dtype=draw.option("query dtype", FLOATS)), ids.view(count, each)

    def run(side):
        module, (queries, own_ids) = build(side.device), side.put(arguments, grad=True)
        scores = module.dot(table.name, queries, own_ids)
        scores.backward(side.grad_for(scores))
        return scores, queries.grad, module.weight.grad.to_dense()

    return Call(run)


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


def _feature_input(draw, feature, rows, batch, most):
    form = draw.choice(["single", "padded", "jagged", "jagged"])
    if form != "jagged":
        shape = (batch,) if form == "single" else (batch, draw.size(most // max(batch, 1)))
        ids = draw.ids(rows, torch.Size(shape).numel())
        if draw.chance(0.2):
            draw.spoil(ids, edges=[rows])
        return (ids.view(shape),)
    lengths, before = draw.split(draw.size(most), batch), draw.choice([0, 0, 3])
    ids = draw.ids(rows, before + int(lengths.sum()) + draw.choice([0, draw.size(most)]))
    ids[torch.rand(len(ids)) < draw.choice([0, 0, 0.2])] = -1
    offsets = (offsets_of(lengths) + before).to(draw.offset_dtype)
    if draw.chance(0.3):
        draw.spoil(ids, offsets, edges=[rows, len(ids) + 1])
    return (ids, offsets, quarters(len(ids))) if feature.pooling != "none" and draw.chance(0.3) else (ids, offsets)


def _by_name(draw):
    model = Model.of(draw, ["sum"])
    tables = [replace(table, trainable=number == 0 or draw.chance(0.8)) for number, table in enumerate(model.tables)]
    values = {f"tables.{table.name}.weight": quarters(table.rows, table.dim) for table in tables}
    poolings = draw.option("poolings", [["sum"], ["sum", "mean", "none"], ["none"]])
    used = [tables[0], *draw.choices(tables, k=draw.choice([0, 3, 8, 40]))]
    features = {
        f"f{number}": opspack.Feature(table.name, draw.choice(poolings), draw.choice([None, 0]))
        for number, table in enumerate(used)
    }
    most = draw.budget // sum(table.dim + 2 for table in used)
    size = draw.size(most)
    inputs = [
        _feature_input(draw, f, table.rows, size, 4 * most) for f, table in zip(features.values(), used, strict=True)
    ]

    def run(side):
        module = opspack.EmbeddingDict(tables, features, bounds=model.bounds, device="meta")
        module.to_empty(device=side.device).load_state_dict(values)
        given = [side.put(own, grad=True) for own in inputs]
        batch = {name: opspack.Jagged(*own) if own[1:] else own[0] for name, own in zip(features, given, strict=True)}
        outputs = [*module(batch).values()]
        trained = [output for output in outputs if output.requires_grad]
        torch.autograd.backward(trained, [side.grad_for(output) for output in trained])
        return outputs, [own[2].grad for own in given if own[2:]], module.weight.grad.to_dense()

    return Call(run, torch.float32 if "mean" in poolings else None)


CASES = {
    "EmbeddingDict-Feature-Jagged": _by_name,
    "TableBatchedEmbedding": partial(_lookup, False),
    "TableBatchedEmbedding-variable_batch": partial(_lookup, True),
    "TableBatchedEmbedding-dot": _dot,
    "TableBatchedEmbedding-host": partial(_training, None),
    "RowGradient": _gradient,
    **{name: partial(_training, name) for name in OPTIMIZERS},
    "Combined": partial(_training, "Adam", wrap=opspack.optim.Combined),
}
