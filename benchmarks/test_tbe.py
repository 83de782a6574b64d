"""Embedding forward and training step (with row-wise Adagrad) on the standard workloads."""

import functools
import gc
import itertools

import pytest
import torch

from benchmarks.tbe_contenders import Fbgemm, Opspack, Torch
from benchmarks.workloads import WORKLOADS

CONTENDERS = ["opspack", "opspack-v1", "opspack-v2", "fbgemm-v1", "fbgemm-v2", "torch"]


@functools.lru_cache(1)
def batches(case, device):
    """Four batches to rotate through, each with a gradient for its output."""
    torch.manual_seed(0)
    workload = WORKLOADS[case].on(device)
    drawn = [workload.draw(device) for _ in range(4)]
    return [(b, torch.randn(workload.output_shape(b), dtype=workload.dtype, device=device)) for b in drawn]


@functools.lru_cache(1)
def build(case, name, device):
    library, *version = name.split("-")
    return {"opspack": Opspack, "fbgemm": Fbgemm, "torch": Torch}[library](WORKLOADS[case].on(device), device, *version)


@pytest.mark.parametrize("what", ["forward", "step"])
@pytest.mark.parametrize("name", CONTENDERS)
@pytest.mark.parametrize("case", WORKLOADS)
def test_tbe(request, measure, device, case, name, what):
    workload = WORKLOADS[case].on(device)
    if name in ("opspack-v1", "opspack-v2", "fbgemm-v2") and (device == "cpu" or workload.pooling == "none"):
        pytest.skip("only the pooled CUDA forward has two versions")
    if name.startswith("fbgemm"):
        request.getfixturevalue("fbgemm")
    contender, drawn = build(case, name, device), batches(case, device)
    gc.collect()  # The tables of the contender before.
    rotation = itertools.cycle(drawn)

    def forward():
        with torch.no_grad():
            contender.forward(next(rotation)[0])

    def step():
        contender.step(*next(rotation))

    floor = sum(workload.floor_bytes(batch, what == "step") for batch, _ in drawn) / len(drawn)
    group = f"{'unpooled' if workload.pooling == 'none' else 'pooled'} {what}"
    measure(group, case, name, step if what == "step" else forward, floor)
