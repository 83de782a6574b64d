"""Each library's way to look up a workload and train it. `forward(batch)` and `step(batch, grad)` do equal work.

Bounds checks are on, and fp16 tables are rounded stochastically wherever the library can.
"""

import torch
import torch.nn.functional as F

import opspack


class Contender:
    def step(self, batch, grad):
        self.forward(batch).backward(grad)
        self.update()

    def update(self):
        """Whatever is left to do after backward."""


class Opspack(Contender):
    def __init__(self, workload, device, version="auto", **options):
        self.module = workload.module(device, kernel=version, **options)
        self.optimizer = getattr(opspack.optim, workload.optimizer)(self.module.parameters(), lr=0.01)

    def forward(self, batch):
        return self.module(batch.indices, batch.offsets, batch.weights)

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()


class Fbgemm(Contender):
    def __init__(self, workload, device, version="v1", location=None, **options):
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

        location = tbe.EmbeddingLocation[location or ("DEVICE" if device == "cuda" else "HOST")]
        precision = tbe.SparseType.from_dtype(workload.dtype)
        rule = {"SGD": "EXACT_SGD", "RowwiseAdagrad": "EXACT_ROWWISE_ADAGRAD", "Adam": "ADAM"}[workload.optimizer]
        self.module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(shape.rows, shape.dim, location, tbe.ComputeDevice[device.upper()]) for shape in workload.shapes],
            weights_precision=precision,
            output_dtype=tbe.SparseType.FP32 if version == "fp32" else precision,
            optimizer=tbe.OptimType[rule],
            pooling_mode=tbe.PoolingMode[workload.pooling.upper()],
            use_experimental_tbe=version == "v2",
            **options,
        )

    def forward(self, batch):
        return self.module(batch.indices, batch.offsets, batch.weights)


class Torch(Contender):
    """A table at a time, with sparse gradients. Batches are split by table beforehand, and rounding is to nearest."""

    def __init__(self, workload, device):
        self.workload, self.split = workload, {}
        self.tables = [
            torch.empty(shape.rows, shape.dim, dtype=workload.dtype, device=device).uniform_(-0.01, 0.01)
            for shape in workload.shapes
        ]
        self.sums = [torch.zeros(len(table), device=device) for table in self.tables]
        for table in self.tables:
            table.requires_grad_()

    def _by_table(self, batch):
        if batch.indices not in self.split:
            size = self.workload.batch
            edges, starts = batch.offsets[::size].tolist(), batch.offsets[:-1].view(-1, size)
            self.split[batch.indices] = [
                (batch.indices[edges[t] : edges[t + 1]], starts[t] - edges[t]) for t in range(len(self.tables))
            ]
        return zip(self.tables, self.split[batch.indices], strict=True)

    def forward(self, batch):
        if self.workload.pooling == "none":
            rows = [F.embedding(ids, table, sparse=True) for table, (ids, _) in self._by_table(batch)]
            return rows[0] if len(rows) == 1 else torch.cat(rows)
        bags = self._by_table(batch)
        return torch.cat([F.embedding_bag(i, table, o, mode="sum", sparse=True) for table, (i, o) in bags], 1)

    def update(self):
        for table, sums in zip(self.tables, self.sums, strict=True):
            sparse, table.grad = table.grad.float().coalesce(), None
            rows, g = sparse.indices()[0], sparse.values()
            sums.index_add_(0, rows, g.square().mean(1))
            table.detach().index_add_(0, rows, (g * (-0.01 / (sums[rows].sqrt() + 1e-8))[:, None]).to(table.dtype))
