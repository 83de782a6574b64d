"""The bytes that a rank sends for its tables in a step, with `replicate` and with DDP alone.

They do not depend on the device. So one rank runs the step on the CPU, and the profiler counts what it hands to
collectives. A ring all-gather sends that once for each other rank, and a ring all-reduce 2 (ranks - 1) / ranks of it.
"""

import bisect
import math
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import opspack
from benchmarks.workloads import WORKLOADS

RANKS = (2, 8)
ELEMENT_BYTES = {"unsigned char": 1, "float": 4}
MOST_DENSE_ROWS = 1_000_000  # DDP holds the tables several times over. Above this, their size stands for its count.


def criteo(rows):
    """With uneven bags, and its large tables cut to one size that leaves `rows` in all."""
    work = WORKLOADS["criteo"]
    cap = bisect.bisect_left(range(rows), rows, key=lambda cap: sum(min(own.rows, cap) for own in work.shapes))
    return replace(work, shapes=[own._replace(rows=min(own.rows, cap)) for own in work.shapes], ragged=True)


class Model(nn.Module):
    def __init__(self, emb):
        super().__init__()
        self.emb, self.scale = emb, nn.Parameter(torch.ones(()))

    def forward(self, indices, offsets):
        return self.emb(indices, offsets).square().mean() * self.scale


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def handed_over(model, batch):
    """The bytes that one step gives to all-reduces, and to other collectives."""
    wrapped, optimizer = DistributedDataParallel(model), opspack.optim.RowwiseAdagrad(model.parameters())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        wrapped(batch.indices, batch.offsets).backward()
        optimizer.step()
    totals = {True: 0, False: 0}
    for event in profile.profiler.kineto_results.events():
        if event.name().startswith("gloo:"):
            totals["all_reduce" in event.name()] += math.prod(event.shapes()[0]) * ELEMENT_BYTES[event.dtypes()[0]]
    return totals[True], totals[False]


def sent(reduced, gathered):
    return "".join(f"{(ranks - 1) * (gathered + 2 * reduced / ranks) / 1e6:12,.0f}" for ranks in RANKS)


@pytest.mark.filterwarnings("ignore:.*into a dense tensor")
@pytest.mark.parametrize("rows", [1_000_000, 10_000_000])
def test_bytes_of_a_step(rows, process_group, summary):
    if not summary:
        summary.append(f"{'MB that a rank sends':60}" + "".join(f"{ranks:6} ranks" for ranks in RANKS))
    torch.manual_seed(0)
    work = criteo(rows)
    batch, emb = work.draw("cpu"), work.module("cpu")
    label, dense = f"{rows:,} rows, {len(batch.indices):,} lookups", emb.weight.nbytes
    if counted := rows <= MOST_DENSE_ROWS:
        assert handed_over(Model(emb), batch) == (dense + 4, 0)
        emb = work.module("cpu")
    summary.append(f"{label + (', DDP' if counted else ', DDP (size of tables)'):60}{sent(dense, 0)}")
    reduced, gathered = handed_over(opspack.replicate(Model(emb)), batch)
    summary.append(f"{label + ', replicate':60}{sent(reduced, gathered)}")
    assert reduced == 4  # The one dense parameter.
    assert gathered < 1.001 * (4 * math.prod(work.output_shape(batch)) + 8 * len(batch.indices))
