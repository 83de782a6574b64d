"""Gradients, `torch.compile` and the ops' registrations."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from opspack.transfer import masked_index_put, masked_index_put_, masked_index_select, masked_index_select_
from tests.transfer.helpers import FUNCTIONAL, IN_PLACE, by_loop, run_without_copies

both_ops = pytest.mark.parametrize("op", ["put", "select"])


def differentiable(device, rows=9, row=(3,), dtype=torch.float32):
    """Arguments for either op, with duplicates, skipped entries, spare rows and a count."""
    dst, values = (torch.randn(n, *row, dtype=dtype, device=device, requires_grad=True) for n in (rows, rows + 1))
    indices = torch.tensor([4, -1, 0, 4, 7, -6, 0, 4], device=device)
    return dst, indices, values, torch.tensor([7], dtype=torch.int32, device=device)


def assert_same_gradients(out, expected, inputs):
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=0)
    grad = torch.randn_like(expected)
    found = torch.autograd.grad(out, inputs, grad.to(out.device))
    torch.testing.assert_close(found, torch.autograd.grad(expected, inputs, grad))


@both_ops
@pytest.mark.parametrize("row", [(), (3,), (2, 4)], ids=str)
@pytest.mark.parametrize("counted", [True, False])
def test_gradients(backend, op, row, counted):
    dst, indices, values, count = differentiable(backend, row=row)
    args = (dst, indices, values, count if counted else None)
    assert_same_gradients(FUNCTIONAL[op](*args), by_loop(op, *args), (dst, values))


@both_ops
def test_second_gradients(device, op):
    dst, indices, values, count = differentiable(device, row=(2,), dtype=torch.float64)
    assert torch.autograd.gradgradcheck(
        lambda d, v: FUNCTIONAL[op](d, indices, v, count), (dst, values), nondet_tol=1e-12
    )


@both_ops
def test_nan_gradient_stays_in_its_row(device, op):
    dst, indices, values, count = differentiable(device)
    grad = torch.ones_like(dst)
    grad[1] = torch.nan  # Neither op copies into row 1.
    FUNCTIONAL[op](dst, indices, values, count).backward(grad)
    assert values.grad.isfinite().all()
    assert dst.grad.isnan().any(1).nonzero().tolist() == [[1]]


@both_ops
@pytest.mark.parametrize(("dst_rows", "values_rows"), [(0, 0), (3, 0), (0, 3)])
def test_backward_without_indices(device, op, dst_rows, values_rows):
    dst, values = (torch.randn(n, 2, device=device, requires_grad=True) for n in (dst_rows, values_rows))
    FUNCTIONAL[op](dst, torch.empty(0, dtype=torch.int64, device=device), values).sum().backward()
    assert torch.equal(dst.grad, torch.ones_like(dst))
    assert torch.equal(values.grad, torch.zeros_like(values))


@both_ops
def test_opcheck(device, op):
    dst, indices, values, count = differentiable(device)
    torch.library.opcheck(getattr(torch.ops.opspack, f"masked_index_{op}").default, (dst, indices, values, count))
    in_place = getattr(torch.ops.opspack, f"masked_index_{op}_").default
    torch.library.opcheck(in_place, (dst.detach(), indices[:3], values.detach(), None, -1))


def test_opcheck_of_the_pair_sync(device):
    dst, src = torch.zeros(5, 2, device=device), torch.randn(5, 2, device=device)
    for rows in (None, torch.tensor([3, -1], device=device)):
        torch.library.opcheck(torch.ops.opspack.sync_buffer_.default, (dst, src, rows, False))


def test_compiled_gradients_with_dynamic_shapes(device):
    def model(dst, indices, values, count):
        return masked_index_select(dst, indices, masked_index_put(dst, indices, values, count), count)

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for rows, stance in [(11, "default"), (14, "fail_on_recompile")]:
        dst, indices, values, count = differentiable(device, rows)
        with torch.compiler.set_stance(stance):
            out = compiled(dst, indices, values, count)
        expected = by_loop("select", dst, indices, by_loop("put", dst, indices, values, count), count)
        assert_same_gradients(out, expected, (dst, values))


@both_ops
@pytest.mark.parametrize("part", [slice(None), slice(2, 11)], ids=["whole", "view"])
def test_compiled_in_place_never_copies_dst(device, op, part):
    def step(dst, indices, values, count):
        IN_PLACE[op](dst[part] if part.start else dst, indices, values, count, use_pipeline=True)

    dst, indices, values, count = (tensor.detach() for tensor in differentiable(device, rows=12))
    indices[0], indices[2] = 2, 1  # No duplicates, whose order is free on a GPU.
    expected = dst.cpu().clone()
    expected[part] = by_loop(op, dst[part], indices, values, count)
    run_without_copies(step, dst, indices, values, count)
    assert torch.equal(dst.cpu(), expected)


def test_compiled_reads_see_writes_in_order(device):
    def step(table, staged, indices, values):
        masked_index_put_(table, indices, values)
        return masked_index_select_(staged, indices.flip(0), table) + 1

    table, staged, values = (torch.randn(n, 4, device=device) for n in (9, 3, 3))
    out = torch.compile(step, fullgraph=True)(table, staged, torch.tensor([5, 1, 8], device=device), values)
    assert torch.equal(out, values.flip(0) + 1)
    assert torch.equal(table[[5, 1, 8]], values)


def test_number_of_indices_may_depend_on_data():
    def step(dst, mask, values):
        return masked_index_put(dst, mask.nonzero().flatten(), values)

    dst, mask, values = torch.zeros(4, 1), torch.tensor([False, True, False, True]), torch.arange(1.0, 5).view(4, 1)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        out = torch.compile(step, fullgraph=True, backend="aot_eager")(dst, mask, values)
    assert out.flatten().tolist() == [0, 1, 0, 2]


@both_ops
def test_fake_kernels_take_host_memory_beside_one_gpu(op):
    with FakeTensorMode():
        dst, values = torch.empty(4, 3, device="cuda:0"), torch.empty(4, 3)
        indices = torch.empty(2, dtype=torch.int64, device="cuda:0")
        assert FUNCTIONAL[op](dst, indices, values).device == dst.device
        assert FUNCTIONAL[op](values, indices, dst).device == values.device
        assert IN_PLACE[op](values, indices, dst) is values
        with pytest.raises(ValueError, match="on cuda:0 and meta"):
            IN_PLACE[op](dst, indices, torch.empty(4, 3, device="meta"))
