"""The kernels compile for every target, with the macros that real calls give them. No GPU is needed."""

import functools

import pytest
import torch

from opspack import quantized
from opspack.runtime import cpu, cuda, nvrtc
from opspack.runtime.sources import Source
from tests import emulator
from tests.quantized import plain
from tests.tbe import plain as tbe


@pytest.mark.skipif(not emulator.has_nvrtc(), reason="needs NVRTC")
@pytest.mark.parametrize(
    ("architecture", "dtype", "dim", "formats"),
    [
        (75, torch.bfloat16, 7, ["int2", "bf16"]),
        (90, torch.float16, 128, ["int8", "int4", "fp16"]),
        (120, torch.float32, 12, ["int8", "fp32"]),
    ],
)
def test_cuda_kernels_compile(monkeypatch, architecture, dtype, dim, formats):
    built, module = set(), plain.build([(5, dim, format) for format in formats], output_dtype=dtype)
    indices, offsets = tbe.draw([5] * len(formats), 3, 2)
    spec = module._layout.plain.spec
    entries, _, segments = torch.ops.opspack.tbe_sort(indices, offsets, None, spec)

    def compile_only(device, path, name, fields, **defines):
        assert name.encode() in nvrtc.binary(Source.of(path, defines, fields), architecture).read_bytes()
        built.add(name)
        return lambda *fields: None

    emulator.install(monkeypatch)
    monkeypatch.setattr(cuda, "load_kernel", compile_only)
    module(indices, offsets, torch.ones(len(indices)) if architecture == 90 else None)
    plain.build([(5, dim, format) for format in formats], pooling="none", output_dtype=dtype)(indices, offsets)
    module.update_rows("t0", torch.arange(2), torch.ones(2, dim, dtype=dtype))
    module.dequantize("t0", dtype)
    quantized.FloatToFused8BitRowwiseQuantized(torch.ones(2, dim))
    torch.ops.opspack.mark_rows_(torch.zeros(5 * len(formats), dtype=torch.bool), entries, segments, spec)
    assert built == {
        *("quantized_forward", "quantized_forward_unpooled", "quantize_rows", "dequantize_rows"),
        *("update_prepare", "update_claim", "update_copy", "mark_rows"),
    }


@pytest.mark.parametrize("capability", ["DEFAULT", "AVX2"])
def test_narrower_instruction_sets(monkeypatch, capability):
    if capability not in {"AVX512": ["AVX2", "DEFAULT"], "AVX2": ["DEFAULT"]}.get(
        torch.backends.cpu.get_cpu_capability(), []
    ):
        pytest.skip("this CPU has no wider instruction set")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(cpu, "load_kernel", functools.cache(cpu.load_kernel.__wrapped__))
    module = plain.build([(56, dim, format) for format in plain.BITS for dim in (7, 150)])
    plain.check_lookup(module, *tbe.draw([56] * 6, 3, 4))
    for table in module.tables:
        values, format = plain.hard_values(table.dim), module.formats[table.name]
        module.update_rows(table.name, torch.arange(56), values)
        expected = plain.pack(values, format)
        assert torch.equal(module.table(table.name)[:, : expected.shape[1]], expected)
        assert torch.equal(module.dequantize(table.name), plain.unpack(expected, format, table.dim).float())
