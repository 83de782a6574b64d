"""A whole compiled DLRM step on `criteo`, and what a cold kernel cache adds to a first step."""

import functools
import itertools
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

import opspack
from benchmarks.tbe_contenders import Fbgemm, Opspack
from benchmarks.timing import CALLS
from benchmarks.workloads import WORKLOADS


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


def captured_by_hand(step, batches):
    """A CUDA graph for each batch, which is the best case: nothing is padded or copied."""
    graphs = [torch.cuda.CUDAGraph() for _ in batches]
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for batch in batches:
            step(*batch)
    for graph, batch in zip(graphs, batches, strict=True):
        with torch.cuda.graph(graph, pool, stream):
            step(*batch)
    return [graph.replay for graph in graphs]


WAYS = {
    "opspack": "graphed",
    "opspack-pinned": "graphed, from pinned host batches",
    "opspack-captured": "by hand",
    "opspack-loop": "loop",
    "fbgemm-captured": "by hand",
    "fbgemm-loop": "loop",
}


@pytest.mark.parametrize("name", WAYS)
def test_dlrm_step(request, measure, device, name):
    """opspack's lookup is part of the compiled graph. FBGEMM's feeds the same compiled dense part."""
    way, ours = WAYS[name], name.startswith("opspack")
    if way != "loop" and device != "cuda":
        pytest.skip("needs a CUDA device")
    if not ours:
        request.getfixturevalue("fbgemm")
    torch.manual_seed(0)
    torch.compiler.reset()
    workload = replace(WORKLOADS["criteo"], ragged=True).on(device)
    tables = (Opspack if ours else Fbgemm)(workload, device)
    module, dense = tables.module, Dense(len(workload.shapes), workload.shapes[0].dim).to(device)
    optimizers = [torch.optim.SGD(dense.parameters(), lr=0.01), *([tables.optimizer] if ours else [])]
    whole = torch.compile(lambda bags, *rest: dense(module(*bags), *rest), fullgraph=True)
    after_lookup = torch.compile(dense, fullgraph=True)

    def step(bags, numbers, clicks):
        loss = whole(bags, numbers, clicks) if ours else after_lookup(module(*bags), numbers, clicks)
        loss.backward()
        for optimizer in reversed(optimizers):
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    def draw():
        bags = opspack.Jagged(*workload.draw(device)[:2])
        batch = bags, torch.randn(workload.batch, 13, device=device), torch.rand(workload.batch, device=device).round()
        return tree_map_only(torch.Tensor, lambda own: own.cpu().pin_memory(), batch) if "pinned" in way else batch

    batches = [draw() for _ in range(CALLS)]
    if way == "by hand":
        calls = captured_by_hand(step, batches)
    else:
        function = step if way == "loop" else opspack.graphed(step, optimizers)
        calls = [functools.partial(function, *batch) for batch in batches]
    rotation = itertools.cycle(calls)
    measure("DLRM step", "criteo with uneven bags", name, lambda: next(rotation)(), 0)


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
