"""The step on a model's dense parameters, beside torch's fused optimizers."""

from itertools import pairwise

import pytest
import torch
from torch import nn

import opspack

MODELS = {
    "DLRM's MLPs": lambda: [
        nn.Linear(*sizes)
        for widths in ((13, 512, 256, 128), (479, 1024, 1024, 512, 256, 1))
        for sizes in pairwise(widths)
    ],
    "8 transformer layers": lambda: [nn.TransformerEncoderLayer(256, 4, 1024) for _ in range(8)],
}
# The options, and how many times a step reads or writes as many bytes as the parameters have.
OPTIMIZERS = {"SGD": ({"momentum": 0.9}, 5), "AdamW": ({}, 7)}


@pytest.mark.parametrize("contender", ["opspack", "torch-fused"])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("model", MODELS)
def test_dense_step(measure, benchmark, summary, device, model, name, contender):
    parameters = list(nn.ModuleList(MODELS[model]()).to(device).parameters())
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    options, passes = OPTIMIZERS[name]
    optimizers, options = (
        (opspack.optim, options) if contender == "opspack" else (torch.optim, options | {"fused": True})
    )
    optimizer = getattr(optimizers, name)(parameters, lr=1e-3, **options)
    case = f"{name}, {model} ({len(parameters)} tensors)"
    measure("dense step", case, contender, optimizer.step, passes * sum(parameter.nbytes for parameter in parameters))
    if launches := benchmark.extra_info.get("launches"):
        summary.append(f"{case}, {contender}: {launches:.0f} launches")
