"""Embedding forward and training step: on the standard workloads, on random ones, and from host memory."""

import functools
import itertools
from dataclasses import replace

import pytest
import torch

from benchmarks.tbe_contenders import Fbgemm, Opspack, Torch
from benchmarks.timing import CALLS, ROUNDS
from benchmarks.workloads import WORKLOADS, random_workload

CONTENDERS = ["opspack", "opspack-v1", "opspack-v2", "fbgemm-v1", "fbgemm-v2", "fbgemm-fp32", "torch"]
RANDOM = {f"seed {seed}": random_workload(seed) for seed in range(30)}


def workload_of(case, name, device):
    workload = (WORKLOADS | RANDOM)[case].on(device)
    if name.startswith("fbgemm"):  # Its users have to round widths up to a multiple of 4.
        return replace(workload, shapes=[shape._replace(dim=shape.dim + -shape.dim % 4) for shape in workload.shapes])
    return workload


@functools.lru_cache(1)
def batches(case, device):
    torch.manual_seed(0)
    return [workload_of(case, "", device).draw(device) for _ in range(4)]


@functools.lru_cache(1)
def build(case, name, device):
    library, *version = name.split("-")
    contender = {"opspack": Opspack, "fbgemm": Fbgemm, "torch": Torch}[library]
    return contender(workload_of(case, name, device), device, *version)


def gradient(workload, batch):
    return torch.randn(workload.output_shape(batch), dtype=workload.dtype, device=batch.indices.device)


def run_case(request, measure, device, group, case, name, what):
    workload = workload_of(case, name, device)
    if name in ("opspack-v1", "opspack-v2", "fbgemm-v2") and (device == "cpu" or workload.pooling == "none"):
        pytest.skip("only the pooled CUDA forward has two versions")
    if name == "fbgemm-fp32":
        if device != "cpu" or workload.dtype == torch.float32:
            pytest.skip("only FBGEMM's fp16 tables on the CPU are faster with an fp32 output")
        workload = replace(workload, dtype=torch.float32)
    if name.startswith("fbgemm"):
        request.getfixturevalue("fbgemm")
    contender, drawn = build(case, name, device), batches(case, device)
    rotation = itertools.cycle([(batch, gradient(workload, batch)) for batch in drawn])

    def forward():
        with torch.no_grad():
            contender.forward(next(rotation)[0])

    def step():
        contender.step(*next(rotation))

    floor = sum(workload_of(case, name, device).floor_bytes(batch, what == "step") for batch in drawn) / len(drawn)
    measure(f"{group} {what}", case, name, step if what == "step" else forward, floor)


def runs(names):
    """opspack's two versions differ in the forward alone."""
    return [
        (name, what) for name in names for what in ("forward", "step") if what == "forward" or "opspack-" not in name
    ]


@pytest.mark.parametrize(("name", "what"), runs(CONTENDERS))
@pytest.mark.parametrize("case", WORKLOADS)
def test_standard(request, measure, device, case, name, what):
    run_case(request, measure, device, "unpooled" if WORKLOADS[case].pooling == "none" else "pooled", case, name, what)


@pytest.mark.parametrize(("name", "what"), runs(CONTENDERS[:-2]))
@pytest.mark.parametrize("case", RANDOM)
def test_random(request, measure, device, case, name, what):
    if device == "cpu":
        pytest.skip("FBGEMM has no Adam on the CPU")
    if name.startswith("fbgemm") and (what, RANDOM[case].optimizer, RANDOM[case].dtype) == ("step", "Adam", torch.half):
        pytest.skip("FBGEMM 1.6 raises in Adam on fp16 tables")
    run_case(request, measure, device, "random", case, name, what)


@functools.cache
def fresh_batches():
    torch.manual_seed(0)
    return [WORKLOADS["zipf"].draw("cuda") for _ in range((ROUNDS + 3) * CALLS)]


@pytest.mark.parametrize("name", ["opspack", "opspack-uncached", "fbgemm-uncached", "fbgemm-cached"])
def test_host_resident(request, measure, device, name):
    """No batch repeats. The cache holds a tenth of the rows, and fills during the warm-up."""
    if device != "cuda":
        pytest.skip("needs a CUDA device")
    workload, cached = WORKLOADS["zipf"], "uncached" not in name
    if name.startswith("opspack"):
        cache_rows = sum(shape.rows for shape in workload.shapes) // 10 if cached else None
        contender = Opspack(workload, device, location="host", cache_rows=cache_rows)
    else:
        request.getfixturevalue("fbgemm")
        from fbgemm_gpu.split_embedding_configs import SparseType

        options = {"cache_precision": SparseType.FP16, "cache_load_factor": 0.1, "uvm_host_mapped": True}
        contender = Fbgemm(workload, device, location="MANAGED_CACHING" if cached else "MANAGED", **options)
    remaining, grad = iter(fresh_batches()), gradient(workload, fresh_batches()[0])
    measure("host-resident step", "zipf", name, lambda: contender.step(next(remaining), grad), 0)
