"""A whole compiled DLRM step on `criteo`, and what a cold kernel cache adds to a first step."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.tbe_contenders import Fbgemm, Opspack, Torch
from benchmarks.workloads import WORKLOADS

BATCHES = 4


def mlp(*widths):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Dense(nn.Module):
    """All of a DLRM but its tables, in bf16."""

    def __init__(self, features, dim):
        super().__init__()
        self.bottom, self.top = mlp(13, 512, 256, dim), mlp(dim + (features + 1) ** 2, 512, 256, 1)

    def forward(self, pooled, numbers, clicks):
        with torch.autocast(pooled.device.type, torch.bfloat16, enabled=pooled.is_cuda):
            own = self.bottom(numbers)
            vectors = torch.cat([own[:, None], pooled.view(len(own), -1, own.shape[1])], 1)
            logits = self.top(torch.cat([own, (vectors @ vectors.mT).flatten(1)], 1))
        return F.binary_cross_entropy_with_logits(logits[:, 0].float(), clicks)


def graphed(step):
    """The same steps, with a CUDA graph for each of the rotating batches."""
    graphs = [torch.cuda.CUDAGraph() for _ in range(BATCHES)]
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in graphs:
            step()
    for graph in graphs:
        with torch.cuda.graph(graph, pool, stream):
            step()
    rotation = itertools.cycle(graphs)
    return lambda: next(rotation).replay()


@pytest.mark.parametrize("name", ["opspack", "fbgemm", "torch"])
@pytest.mark.parametrize("launch", ["eagerly", "from a CUDA graph"])
def test_dlrm_step(request, measure, device, launch, name):
    """opspack's lookup is part of the compiled graph. The others feed the same compiled dense part."""
    if launch != "eagerly" and (device != "cuda" or name == "torch"):
        pytest.skip("needs a CUDA device, and a step that does not wait for it")
    if name == "fbgemm":
        request.getfixturevalue("fbgemm")
    torch.manual_seed(0)
    torch.compiler.reset()
    workload = WORKLOADS["criteo"].on(device)
    tables = {"opspack": Opspack, "fbgemm": Fbgemm, "torch": Torch}[name](workload, device)
    dense = Dense(len(workload.shapes), workload.shapes[0].dim).to(device)
    optimizer = torch.optim.SGD(dense.parameters(), lr=0.01)
    inputs = torch.randn(workload.batch, 13, device=device), torch.rand(workload.batch, device=device).round()
    rotation = itertools.cycle([workload.draw(device) for _ in range(BATCHES)])
    whole = torch.compile(lambda indices, offsets: dense(tables.module(indices, offsets), *inputs), fullgraph=True)
    after_lookup = torch.compile(dense, fullgraph=True)

    def step():
        batch = next(rotation)
        loss = whole(*batch[:2]) if name == "opspack" else after_lookup(tables.forward(batch), *inputs)
        loss.backward()
        tables.update()
        optimizer.step()
        optimizer.zero_grad()

    measure(f"DLRM step, launched {launch}", "criteo", name, step if launch == "eagerly" else graphed(step), 0)


FIRST_STEP = """
import sys, time, torch
from benchmarks.tbe_contenders import Opspack
from benchmarks.workloads import Shape, Workload
workload, device = Workload([Shape(10_000, 1 + 3 * i, 5) for i in range(200)], 512, torch.float16), sys.argv[1]
contender, batch = Opspack(workload, device), workload.draw(device)
grad = torch.zeros(workload.output_shape(batch), dtype=workload.dtype, device=device)
start = time.perf_counter()
contender.step(batch, grad)
contender.module.weight[0].item()
print(time.perf_counter() - start)
"""


def test_first_step_on_a_cold_cache(device, tmp_path, capsys):
    """200 tables of as many widths, in a new process."""
    options = {"cwd": Path(__file__).parents[1], "env": {**os.environ, "OPSPACK_CACHE_DIR": str(tmp_path)}}
    cold, warm = (
        float(subprocess.check_output([sys.executable, "-c", FIRST_STEP, device], **options)) for _ in range(2)
    )
    assert list(tmp_path.glob("*.bin"))
    with capsys.disabled():
        print(f"\nfirst step on {device}: {cold:.1f} s with a cold cache, {warm:.1f} s with a warm one")
