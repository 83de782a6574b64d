"""The standard embedding workloads, and seeded batches for them."""

import math
import random
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

import opspack

# The 26 tables of MLPerf's DLRM-DCNv2 on Criteo 1TB: rows, and ids in a bag.
_CRITEO = [
    (40_000_000, 3), (39060, 2), (17295, 1), (7424, 2), (20265, 6), (3, 1), (7122, 1), (1543, 1), (63, 1),
    (40_000_000, 7), (3_067_956, 3), (405_282, 8), (10, 1), (2209, 6), (11938, 9), (155, 5), (4, 1), (976, 1), (14, 1),
    (40_000_000, 12), (40_000_000, 100), (40_000_000, 27), (590_152, 10), (12973, 3), (108, 1), (36, 1),
]  # fmt: skip


class Shape(NamedTuple):
    rows: int
    dim: int
    bag: float  # Mean ids in a bag.


class Batch(NamedTuple):
    indices: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None
    distinct: list[int]  # Rows that each table has looked up.


@dataclass(frozen=True)
class Workload:
    shapes: list[Shape]
    batch: int
    dtype: torch.dtype = torch.float32
    skew: float = 0.0  # The k-th most popular row is drawn in proportion to k ** -skew. inf: one row only.
    ragged: bool = False  # Whether lengths are exponentially distributed, or all equal.
    pooling: str = "sum"
    weighted: bool = False
    optimizer: str = "RowwiseAdagrad"

    def on(self, device):
        """A CPU gets a tenth of the rows and an eighth of the batch."""
        if device != "cpu":
            return self
        shapes = [shape._replace(rows=max(shape.rows // 10, 1)) for shape in self.shapes]
        return replace(self, shapes=shapes, batch=max(self.batch // 8, 1))

    def module(self, device, **options):
        tables = [opspack.Table(f"t{i}", shape.rows, shape.dim) for i, shape in enumerate(self.shapes)]
        return opspack.TableBatchedEmbedding(tables, pooling=self.pooling, dtype=self.dtype, device=device, **options)

    def draw(self, device):
        means = torch.tensor([float(shape.bag) for shape in self.shapes], device=device)[:, None].repeat(1, self.batch)
        lengths = (means * torch.empty_like(means).exponential_() if self.ragged else means).round().long()
        counts = lengths.sum(1).tolist()
        ids = [self._ids(shape.rows, count, device) for shape, count in zip(self.shapes, counts, strict=True)]
        offsets = torch.cat([lengths.new_zeros(1), lengths.flatten().cumsum(0)])
        weights = torch.rand(sum(counts), device=device) if self.weighted else None
        return Batch(torch.cat(ids), offsets, weights, [len(own.unique()) for own in ids])

    def _ids(self, rows, count, device):
        if not self.skew:
            return torch.randint(rows, (count,), device=device)
        if self.skew == math.inf:
            return torch.full((count,), rows // 2, device=device)
        power = 1 - self.skew
        quantiles = torch.empty(count, dtype=torch.float64, device=device).uniform_()
        ranks = quantiles.mul_((rows + 1) ** power - 1).add_(1).pow_(1 / power).long().clamp_(1, rows)
        return ranks * 2_654_435_761 % rows  # Popular rows are not neighbours.

    def output_shape(self, batch):
        if self.pooling == "none":
            return len(batch.indices), self.shapes[0].dim
        return self.batch, sum(shape.dim for shape in self.shapes)

    def floor_bytes(self, batch, training):
        """Ids and output once a pass, and each distinct row and its optimizer state once a read or write."""
        height, width = self.output_shape(batch)
        passing = (
            sum(tensor.nbytes for tensor in batch[:3] if tensor is not None) + height * width * self.dtype.itemsize
        )
        elements = sum(n * shape.dim for n, shape in zip(batch.distinct, self.shapes, strict=True))
        rows = elements * self.dtype.itemsize
        state = {"SGD": 0, "RowwiseAdagrad": 4 * sum(batch.distinct), "Adam": 8 * elements}[self.optimizer]
        return 2 * passing + 3 * rows + 2 * state if training else passing + rows


_MIXED = [Shape(200_000, 4 << i % 7, (1, 2, 5, 10, 40)[i % 5]) for i in range(210)]

WORKLOADS = {
    "uniform": Workload([Shape(1_000_000, 128, 20)] * 32, 4096),
    "zipf": Workload([Shape(1_000_000, 128, 20)] * 32, 4096, torch.float16, 1.15),
    "criteo": Workload([Shape(min(rows, 5_000_000), 128, bag) for rows, bag in _CRITEO], 8192, skew=1.05),
    "mixed": Workload(_MIXED, 2048, torch.float16, 1.05, ragged=True),
    "small": Workload([Shape(min(rows, 5_000_000), 64, 1) for rows, _ in _CRITEO], 512, skew=1.05),
    "sequence": Workload([Shape(5_000_000, 256, 2048)], 256, skew=1.05, ragged=True, pooling="none"),
}

# For the CPU, at these sizes. Each has little work for a row or a table, or rows that the caches hold.
CPU_WORKLOADS = {
    "one-hot, 200 tables": Workload([Shape(50_000, 64, 1)] * 200, 512, skew=1.05),
    "one-hot, narrow": Workload([Shape(100_000, 16, 1)] * 100, 4096),
    "one-hot, 500 small tables": Workload([Shape(1000, 16, 1)] * 500, 32),
    "cached": Workload([Shape(5000, 32, 30)] * 8, 1024, ragged=True),
    "one table": Workload([Shape(1_000_000, 64, 50)], 2048, skew=1.05, ragged=True),
}


def random_workload(seed):
    """Sizes are log-uniform over their whole range, and are drawn again until the work fits a few milliseconds."""
    rng = random.Random(seed)

    def sizes(count, low, high):
        """One size for all tables, or each its own below a shared bound."""
        top = math.exp(rng.uniform(math.log(low), math.log(high)))
        varied = rng.random() < 0.5
        return [math.exp(rng.uniform(math.log(low), math.log(top))) if varied else top for _ in range(count)]

    while True:
        tables, batch = round(sizes(1, 1, 500)[0]), round(2 ** rng.uniform(0, 16))
        rows, dims, bags = sizes(tables, 3, 20e6), sizes(tables, 1, 2048), sizes(tables, 0.25, 2000)
        step = rng.choice([1, 4, 4, 8])
        shapes = [Shape(round(r), step * max(round(d / step), 1), b) for r, d, b in zip(rows, dims, bags, strict=True)]
        work = batch * sum((shape.bag + 1) * (shape.dim + 32) for shape in shapes)
        # Most draws are tiny, and all of those time the launches alone.
        if work < 2**29 and sum(s.rows * s.dim for s in shapes) < 2**30 and (work > 2**22 or rng.random() < 0.15):
            return Workload(
                shapes,
                batch,
                dtype=rng.choice([torch.float32, torch.float16]),
                skew=rng.choice([0, 0, 1.05, 1.05, 1.3, math.inf]),
                ragged=min(bags) < 1 or rng.random() < 0.5,
                pooling=rng.choice(["sum", "sum", "mean"]),
                weighted=rng.random() < 0.3,
                optimizer=rng.choice(["SGD", "RowwiseAdagrad", "Adam"]),
            )
