"""`opcheck`, `torch.compile`, CUDA graphs and `torch.export`."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim

import opspack
from opspack import quantized
from tests.quantized import plain
from tests.tbe import plain as tbe

SHAPES = [(5000, 24, "int8"), (9, 7, "int4")]
ROWS = [5000, 9]


def test_opcheck(device):
    ops, module = torch.ops.opspack, plain.build(SHAPES, device)
    weight, spec, (indices, offsets) = module.weight, module._spec, tbe.draw(ROWS, 4, 3, device)
    values, rows = torch.randn(3, 24, device=device), torch.tensor([4, 1, 4], device=device)
    described, views = plain.describe([(5, 8, "int4"), (5, 8, "int8")], 16, device, [0 if device == "cuda" else 3, 1])
    plain_spec = module._layout.plain.spec
    entries, _, segments = ops.tbe_sort(indices, offsets, None, plain_spec)
    for op, *arguments in [
        (ops.quantize_rows, values, 4, "fp16", True),
        (ops.dequantize_rows, module.table("t1"), 4, "fp16", False, 7, "fp32"),
        (ops.quantized_lookup, weight, indices, offsets, None, spec, "fp32"),
        (ops.quantized_write_rows_, weight, rows, values, spec, 0, False),
        (ops.emb_inplace_update, *described, *plain.draw_updates(views, 6), 16, None, None, None),
        (ops.mark_rows_, weight.new_zeros(sum(ROWS), dtype=torch.bool), entries, segments, plain_spec),
    ]:
        assert set(torch.library.opcheck(op.default, tuple(arguments)).values()) == {"SUCCESS"}


def test_compiled_model_sees_updates_without_recompiling(device):
    module, counter = plain.build(SHAPES, device), CompileCounterWithBackend("inductor")
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=counter)
    for batch in 4, 7, 30:
        indices, offsets = tbe.draw(ROWS, batch, 5, device)
        before = compiled(indices, offsets)
        module.update_rows("t1", torch.arange(9), torch.randn(9, 7))
        plain.check_lookup(module, indices, offsets, run=compiled)
        assert not torch.equal(compiled(indices, offsets), before)
    assert counter.frame_count == 1


def largest_tensor_made(call, device):
    """In bytes, on the CPU by the profiler's account."""
    if device == "cuda":
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.max_memory_allocated() - held
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    return max(abs(event.cpu_memory_usage) for event in profile.events())


def test_update_inside_a_compiled_function_copies_no_table(device):
    module = plain.build(SHAPES, device)

    @torch.compile(fullgraph=True, dynamic=True)
    def refresh(rows, values, indices, offsets):
        before = module(indices, offsets)
        module.update_rows("t0", rows, values)
        return before, module(indices, offsets)

    batch = tbe.draw(ROWS, 4, 0, device, torch.full((2, 4), 2))
    rows, values, expected = batch[0][:5].clone(), torch.randn(5, 24, device=device), module(*batch)
    before, after = refresh(rows, values, *batch)
    assert torch.equal(module.table("t0")[rows].cpu(), plain.pack(values, "int8"))
    assert torch.equal(before, expected) and torch.equal(after, module(*batch))
    assert 0 < largest_tensor_made(lambda: refresh(rows, values, *batch), device) < module.weight.nbytes / 4


def test_compiled_emb_inplace_update_copies_no_table(device):
    described, views = plain.describe(SHAPES, 16, device)
    compiled = torch.compile(quantized.emb_inplace_update, fullgraph=True, dynamic=True)
    for count in 20, 33:
        updates = plain.draw_updates(views, count)
        expected = plain.updated(views, *updates)
        compiled(*described, *updates, 16)
        assert plain.same(views, expected)
    assert largest_tensor_made(lambda: compiled(*described, *updates, 16), device) < described[0].nbytes / 4


def test_compiled_codec(device):
    @torch.compile(fullgraph=True, dynamic=True)
    def round_trips(x):
        packed = quantized.FloatToFusedNBitRowwiseQuantizedSBHalf(x, 4)
        wide = quantized.Fused8BitRowwiseQuantizedToFloatOrHalf(quantized.FloatToFused8BitRowwiseQuantized(x))
        return packed, quantized.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(packed, 4), wide

    for shape in (5, 8), (9, 20):
        values = torch.randn(shape, device=device, requires_grad=True)
        packed, narrow, wide = round_trips(values)
        codes, pair = plain.encode(values.detach(), 4)
        assert plain.same(
            [packed, narrow], [torch.cat([codes, pair], 1), plain.decode(codes, pair, 4, shape[1]).float()]
        )
        torch.testing.assert_close(wide, values, atol=0.02, rtol=0)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_batch_and_lookups(device, strict):
    module = plain.build(SHAPES, device)
    shapes = {"indices": {0: Dim("lookups")}, "offsets": {0: 2 * Dim("batch") + 1}}
    with torch.fx.experimental._config.patch(backed_size_oblivious=not strict):  # Or it rules out a batch of 1.
        program = torch.export.export(module, tbe.draw(ROWS, 4, 3, device), dynamic_shapes=shapes, strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for batch, longest in (1, 1), (17, 9), (3, 0):
        plain.check_lookup(module, *tbe.draw(ROWS, batch, longest, device), run=loaded)
    with pytest.raises(IndexError, match=r"indices\[1\] = 9"):
        loaded(torch.tensor([0, 9], device=device), torch.arange(3, device=device))
        opspack.check()


def fixed_size_batch():
    return tbe.draw(ROWS, 16, 0, "cuda", torch.full((2, 16), 3))


@pytest.mark.gpu
def test_reduce_overhead_sees_updates():
    module = plain.build(SHAPES, "cuda")
    compiled = torch.compile(module, fullgraph=True, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(5):
        module.update_rows("t1", torch.arange(9), torch.randn(9, 7))
        plain.check_lookup(module, *fixed_size_batch(), run=compiled)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
    batch = fixed_size_batch()
    assert largest_tensor_made(lambda: compiled(*batch), "cuda") < module.weight.nbytes / 4


@pytest.mark.gpu
def test_lookup_and_update_in_a_cuda_graph():
    """With no warm-up. The capture would fail on a host sync."""
    module, (indices, offsets) = plain.build(SHAPES, "cuda"), fixed_size_batch()
    rows, values = torch.arange(9, device="cuda"), torch.empty(9, 7, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        module.update_rows("t1", rows, values)
        output = module(indices, offsets)
    for _ in range(3):
        indices.copy_(fixed_size_batch()[0])
        values.normal_()
        module.update_rows("t0", indices[:20], torch.randn(20, 24))
        graph.replay()
        assert torch.equal(module.table("t1").cpu(), plain.pack(values, "int4"))
        plain.check_lookup(module, indices, offsets, run=lambda *_: output)
