"""`batch_index_select_dim0` at sizes that take several tasks and bands, and under graphs."""

import pytest
import torch

import opspack
from opspack.sparse.kernels import flat
from tests import graphs
from tests.sparse import plain
from tests.sparse.cases import compare

NAME = "batch_index_select_dim0"
select = opspack.batch_index_select_dim0


def drawn(counts, rows, columns, dtype=torch.float32):
    inputs = torch.randint(-100, 100, (sum(r * c for r, c in zip(rows, columns, strict=True)),)).to(dtype)
    indices = torch.cat([torch.randint(max(r, 1), (n,)) for n, r in zip(counts, rows, strict=True)])
    return inputs, indices, counts, rows, columns


@pytest.mark.parametrize("by_sample", [False, True])
@pytest.mark.parametrize(
    ("count", "columns", "dtype"),
    [
        (2500, [4, 0, 8, 16, 12], torch.float32),
        (5000, [1, 2, 0], torch.float32),
        (300, [128] * 3, torch.float16),
        (150, [3, 67, 1], torch.bfloat16),
        (700, [5, 33], torch.int8),
        (90, [1, 50], torch.float64),
        (3, [70_001, 2, 4096, 4097], torch.float32),
        (2, [4, 8, 0, 20] * 80, torch.float32),
        (1, [7], torch.float32),
        (0, [4, 6], torch.float32),
    ],
    ids=lambda value: str(value)[:20],
)
def test_widths(backend, count, columns, dtype, by_sample):
    counts = [count if by_sample else count * (n % 3 + 1) // 3 for n in range(len(columns))]
    compare(NAME, backend, *drawn(counts, [n % 9 + 3 for n in range(len(columns))], columns, dtype), by_sample)


@pytest.mark.parametrize("count", [64, 65, 1000])
def test_bands(backend, monkeypatch, count):
    monkeypatch.setattr(flat, "_CUDA_BAND", 64)
    monkeypatch.setattr(flat, "_CPU_BAND", 64)
    compare(NAME, backend, *drawn([count] * 4, [9, 1, 4, 30], [4, 400, 0, 12]), True)


def test_views_and_int32_indices(backend):
    inputs, indices, *sizes = drawn([40, 0, 0, 9], [7, 0, 3, 5], [8, 4, 4, 12])
    expected = plain.batch_index_select_dim0(inputs, indices, *sizes).to(backend)
    inputs, indices = inputs.to(backend), indices.to(backend).int().repeat_interleave(2)[::2]
    for view in torch.cat([inputs[:1], inputs])[1:], inputs.repeat_interleave(2)[::2]:
        assert torch.equal(select(view, indices, *sizes), expected)


@pytest.mark.parametrize("by_sample", [False, True])
@pytest.mark.parametrize(("at", "value"), [(0, -1), (2999, 5), (3000, 2**63 - 1), (5700, 2), (8999, -(2**63))])
def test_a_bad_index_is_named(backend, by_sample, at, value):
    """The second matrix has no columns."""
    inputs, indices, *sizes = drawn([3000] * 3, [5, 2, 9], [12, 0, 4])
    indices[at] = value
    with pytest.raises(IndexError, match=rf"indices\[{at}\] = {value} is out of range; .* entry of input_rows"):
        select(inputs.to(backend), indices.to(backend), *sizes, by_sample)
        opspack.check()


def test_sizes_that_were_first_seen_in_inference_mode_can_train(device):
    inputs, indices, *sizes = drawn([11, 3], [2, 13], [2, 4])
    with torch.inference_mode():
        select(inputs.to(device), indices.to(device), *sizes)
    compare(NAME, device, inputs, indices, *sizes)


def test_a_graph_replays_forward_and_backward(device, monkeypatch):
    graphs.install(monkeypatch, device)
    shapes = [6, 6], [5, 4], [4, 6]
    inputs, indices = (own.to(device) for own in drawn(*shapes)[:2])

    def step(function, inputs, indices):
        out = function(leaf := inputs.detach().requires_grad_(), indices, *shapes, True)
        return out.detach(), *torch.autograd.grad(out, leaf, out.detach())

    step(select, inputs, indices)
    with graphs.capture(device) as graph:
        results = step(select, inputs, indices)
    fresh = drawn(*shapes)[:2]
    inputs.copy_(fresh[0])
    indices.copy_(fresh[1])
    graph.replay()
    torch.testing.assert_close(results, step(plain.batch_index_select_dim0, *fresh), check_device=False, rtol=0, atol=0)


def test_programs_that_hold_the_gather_still_run(backend):
    values, starts = torch.randn(6, 2, device=backend), torch.tensor([4, 0, 1], device=backend)
    gather, offsets = torch.ops.opspack.sparse_gather, torch.tensor([0, 2, 2, 5], device=backend)
    assert torch.equal(gather(values, starts, None, 3, False), values[[4, 0, 1]])
    assert torch.equal(gather(values, starts, offsets, 5, False), values[[4, 5, 1, 2, 3]])
    limits = torch.tensor([5, 1, 2], device=backend)
    assert torch.ops.opspack.sparse_checked_indices(starts, limits, 0, 0, "indices", "limits").tolist() == [4, 0, 1]
