"""The CUDA kernels compile with NVRTC, with the macros that real calls give them. No GPU is needed."""

import pytest
import torch

import opspack
from opspack.runtime import cuda, nvrtc
from opspack.runtime.sources import Source
from tests import emulator
from tests.tbe import by_name, plain

pytestmark = pytest.mark.skipif(not emulator.has_nvrtc(), reason="needs NVRTC")


@pytest.mark.parametrize(
    ("architecture", "dtype", "dims", "optimizer"),
    [
        (75, torch.bfloat16, [4, 3], "Adam"),
        (80, torch.float32, [128, 512], "Adagrad"),
        (90, torch.float16, [8, 12, 264], "RowwiseAdagrad"),
        (120, torch.bfloat16, [64], "PartialRowwiseLAMB"),
    ],
)
def test_kernels_compile(monkeypatch, architecture, dtype, dims, optimizer):
    built = set()

    def compile_only(device, path, name, fields, **defines):
        assert name.encode() in nvrtc.binary(Source.of(path, defines, fields), architecture).read_bytes()
        built.add(name)
        return lambda *fields: None

    emulator.install(monkeypatch)
    monkeypatch.setattr(cuda, "load_kernel", compile_only)
    cached = {"location": "host", "cache_rows": 10} if architecture == 90 else {}
    for options, batch in ({"kernel": "v1", **cached}, 4), ({"kernel": "v2"}, 30_000), ({"pooling": "none"}, 4):
        pooled = "pooling" not in options
        module = plain.build([(5000, dim if pooled else dims[0]) for dim in dims], dtype=dtype, **options)
        indices, offsets = plain.draw([5000] * len(dims), batch, 2)
        for _ in range(2):
            weights = torch.ones(len(indices), requires_grad=True) if pooled else None
            module(indices, offsets, weights).sum().backward()
        if batch == 4 and pooled:
            getattr(opspack.optim, optimizer)(module.parameters()).step()
    tables = [opspack.Table("user", 30, dims[0], lr_scale=2), *by_name.TABLES[1:]]
    module = (
        by_name.build(tables=tables, dtype=dtype)
        if architecture == 90
        else by_name.build(tables=tables, features={"user": "user"})
    )
    sum(output.sum() for output in module(by_name.draw(module)).values()).backward()
    opspack.optim.SGD(module.parameters()).step()
    assert ("tbe_cache_replace" in built) == bool(cached)
    assert built >= {
        *("tbe_forward_v1", "tbe_forward_v2", "tbe_forward_unpooled", "tbe_weights_grad", "tbe_merge", "tbe_pack"),
        *(
            "tbe_sort_small",
            "tbe_sort_plan",
            "tbe_sort_keys",
            "tbe_sort_count",
            "tbe_sort_move",
            "tbe_update_plan",
            "tbe_update",
        ),
    }
