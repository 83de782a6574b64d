"""Dynamic tables beside FBGEMM's zero-collision hash on a GPU, and beside TorchRec's MCH on the CPU.

One table is 85% full, and is trained by row-wise Adagrad. Ids are skewed, and a twentieth of each batch is new.
"""

import itertools
from typing import NamedTuple

import pytest
import torch

import opspack
from benchmarks import timing

BAG, DIM = 20, 128


class Workload(NamedTuple):
    device: str
    rows: int
    batch: int
    dtype: torch.dtype

    @property
    def count(self):
        return self.batch * BAG

    @property
    def resident(self):
        return int(0.85 * self.rows)

    def arange(self, *ends):
        return torch.arange(*ends, device=self.device)

    def filling(self, first, end):
        for start in range(first, end, self.count):
            yield raw_ids(self.arange(start, start + self.count).clamp(max=end - 1))

    def skewed(self):
        u = torch.rand(self.count, device=self.device, dtype=torch.float64)
        return ((1 + u * ((self.resident + 1) ** -0.05 - 1)) ** -20).long().clamp(1, self.resident) - 1

    def batches(self, serials):
        for serial in serials:
            ranks, new = self.skewed(), self.count // 20
            ranks[torch.randperm(self.count, device=self.device)[:new]] = self.arange(new) + 2**40 + serial * new
            yield raw_ids(ranks)


def raw_ids(ranks):
    return (ranks + 1) * 0x2545F4914F6CDD1D & (2**62 - 1)


@pytest.fixture
def workload(device):
    torch.manual_seed(0)
    if device == "cuda":
        return Workload(device, 2**25, 131_072, torch.float16)
    return Workload(device, 2**20, 4096, torch.float32)


class Contender:
    def __init__(self, workload):
        self.workload, self.serials = workload, itertools.count()
        self.offsets = workload.arange(workload.batch + 1) * BAG
        self.grad = torch.randn(workload.batch, DIM, device=workload.device, dtype=workload.dtype)

    def fill(self, first, end):
        for ids in self.workload.filling(first, end):
            self.step(ids)

    def steps(self):
        """Each batch is new, so they are too few for `measure`: the table must not fill up meanwhile."""
        batches = list(self.workload.batches(itertools.islice(self.serials, 3 * timing.CALLS)))
        return lambda: self.step(batches.pop())

    def reads(self):
        batches = itertools.cycle([raw_ids(self.workload.skewed()) for _ in range(timing.CALLS)])
        return torch.no_grad()(lambda: self.read(next(batches)))


class Ours(Contender):
    def __init__(self, workload, kind=opspack.DynamicTable):
        super().__init__(workload)
        table = kind("t", workload.rows, DIM)
        self.module = opspack.TableBatchedEmbedding([table], dtype=workload.dtype, device=workload.device)
        self.optimizer = opspack.optim.RowwiseAdagrad(self.module.parameters(), lr=0.01)

    def step(self, ids):
        self.module.train()(ids, self.offsets).backward(self.grad)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def read(self, ids):
        return self.module.eval()(ids, self.offsets)


class Folded(Ours):
    """An ordinary table, on ids that were taken modulo its rows beforehand."""

    def __init__(self, workload):
        super().__init__(workload, opspack.Table)

    def steps(self):
        batches = itertools.cycle([ids % self.workload.rows for ids in self.workload.batches(range(timing.CALLS))])
        return lambda: self.step(next(batches))


class Fbgemm(Contender):
    def __init__(self, workload):
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

        super().__init__(workload)
        on_gpu = workload.device == "cuda"
        where = tbe.EmbeddingLocation.DEVICE if on_gpu else tbe.EmbeddingLocation.HOST
        precision = tbe.SparseType.from_dtype(workload.dtype)
        self.module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(workload.rows, DIM, where, tbe.ComputeDevice.CUDA if on_gpu else tbe.ComputeDevice.CPU)],
            weights_precision=precision,
            output_dtype=precision,
            optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
        )

    def step(self, ids):
        self.module(self.admit(ids), self.offsets).backward(self.grad)

    def read(self, ids):
        return self.module(self.find(ids), self.offsets)


class ZeroCollisionHash(Fbgemm):
    """As TorchRec calls it, less the reset of evicted rows."""

    def __init__(self, workload):
        super().__init__(workload)
        self.hour = 100
        self.identities, self.scores = torch.ops.fbgemm.create_zch_buffer(
            workload.rows, True, torch.device("cuda"), True
        )

    def fill(self, first, end):
        super().fill(first, end)
        self.hour += 100

    def admit(self, ids):
        own = torch.full_like(ids, self.hour + 1, dtype=torch.int32)
        options = {
            "metadata": self.scores,
            "input_metadata": own,
            "eviction_threshold": self.hour,
            "eviction_policy": 1,
        }
        return torch.ops.fbgemm.zero_collision_hash(ids, self.identities, 128, circular_probe=True, **options)[0]

    def find(self, ids):
        return torch.ops.fbgemm.zero_collision_hash(ids, self.identities, 128, circular_probe=True, readonly=True)[0]


class Mch(Fbgemm):
    """It admits at every step, as a dynamic table does."""

    def __init__(self, workload):
        modules = pytest.importorskip("torchrec.modules.mc_modules", exc_type=(ImportError, OSError))
        super().__init__(workload)
        self.remap = modules.MCHManagedCollisionModule(
            workload.rows, torch.device("cpu"), modules.LRU_EvictionPolicy(), 1, input_hash_size=2**62
        )

    def _features(self, ids):
        from torchrec import JaggedTensor

        return {"t": JaggedTensor(ids, offsets=self.offsets)}

    def admit(self, ids):
        return self.remap.remap(self.remap.profile(self._features(ids)))["t"].values()

    def find(self, ids):
        return self.remap.remap(self._features(ids))["t"].values()


STEP, READ = "dynamic step", "dynamic read-only lookup"


def test_ours(time_briefly, workload):
    ours = Ours(workload)
    ours.fill(0, workload.resident)
    time_briefly(READ, "hits", "opspack", ours.reads())
    time_briefly(STEP, "85% full", "opspack", ours.steps())
    for turnovers, first, end in (1, 1, 2), (10, 2, 11):
        ours.fill(first * workload.rows, end * workload.rows)
        ours.fill(0, workload.resident)
        time_briefly(STEP, f"full, turned over {turnovers}x", "opspack", ours.steps())
    time_briefly(READ, "hits, turned over 10x", "opspack", ours.reads())
    assert ours.module.id_stats("t")["evictions"] > 10 * workload.rows


def test_an_ordinary_table(time_briefly, workload):
    time_briefly(STEP, "85% full", "opspack-static", Folded(workload).steps())


def test_peer(time_briefly, fbgemm, workload):
    name, peer = ("fbgemm", ZeroCollisionHash(workload)) if workload.device == "cuda" else ("mch", Mch(workload))
    peer.fill(0, workload.resident)
    time_briefly(READ, "hits", name, peer.reads())
    time_briefly(STEP, "85% full", name, peer.steps())
