"""Host memory beside a GPU, streams and CUDA graphs."""

import copy

import pytest
import torch

from opspack.runtime import driver
from opspack.transfer import HostDeviceBufferPair, host_memory, masked_index_put_
from tests.transfer.helpers import FUNCTIONAL, IN_PLACE, arguments, by_loop, run_without_copies, same_bits, stall_stream

pytestmark = pytest.mark.gpu
both_ops = pytest.mark.parametrize("op", ["put", "select"])
NAMES = ["dst", "indices", "values", "count"]


def registered(tensor):
    return host_memory.allocate(tensor.shape, tensor.dtype, torch.device("cuda")).copy_(tensor)


def placed(op, on_host, lock):
    tensors = [*arguments(op, "cpu", row=(130,)), torch.tensor([20])]
    return [lock(tensor) if name in on_host else tensor.cuda() for name, tensor in zip(NAMES, tensors, strict=True)]


@both_ops
@pytest.mark.parametrize("lock", [torch.Tensor.pin_memory, registered], ids=["pinned", "registered"])
@pytest.mark.parametrize("on_host", ["values", "dst", "dst values", "indices count"])
def test_page_locked_arguments(op, lock, on_host):
    args = placed(op, on_host, lock)
    expected = by_loop(op, *args)
    out = FUNCTIONAL[op](*args)
    assert out.device == args[0].device and same_bits(out, expected)
    IN_PLACE[op](*args, use_pipeline=True)
    torch.cuda.synchronize()
    assert same_bits(args[0], expected)


@both_ops
@pytest.mark.parametrize("name", NAMES)
def test_pageable_memory_is_refused(op, name):
    for function in (FUNCTIONAL[op], IN_PLACE[op]):
        with pytest.raises(ValueError, match=rf"{name} is in pageable host memory.*{name}\.pin_memory\(\)"):
            function(*placed(op, name, lambda tensor: tensor))


@both_ops
@pytest.mark.parametrize("on_host", ["values", "dst"])
def test_gradients_go_to_each_tensors_device(op, on_host):
    dst, indices, values, count = placed(op, on_host, torch.Tensor.pin_memory)
    inputs = (dst.normal_().requires_grad_(), values.normal_().requires_grad_())
    grad = torch.randn(dst.shape)
    found = torch.autograd.grad(FUNCTIONAL[op](dst, indices, values, count), inputs, grad.to(dst.device))
    torch.testing.assert_close(found, torch.autograd.grad(by_loop(op, dst, indices, values, count), inputs, grad))


@both_ops
@pytest.mark.parametrize("on_host", ["values", "dst"])
def test_compiled_with_host_memory(op, on_host):
    def step(*args):
        IN_PLACE[op](*args)

    args = placed(op, on_host, registered)
    expected = by_loop(op, *args)
    run_without_copies(step, *args)
    torch.cuda.synchronize()
    assert same_bits(args[0], expected)


@both_ops
def test_call_does_not_wait_for_the_gpu(op):
    dst, indices, values, count = placed(op, "values", registered)
    expected = by_loop(op, dst, indices, values, count)
    late_count = torch.zeros_like(count)
    IN_PLACE[op](dst, indices, values, late_count)  # Loads the kernel, which may wait.
    stall_stream()
    late_count.copy_(count)
    IN_PLACE[op](dst, indices, values, late_count)
    assert not torch.cuda.current_stream().query()
    assert same_bits(dst, expected)


@pytest.mark.parametrize("lock", [torch.Tensor.pin_memory, registered], ids=["pinned", "registered"])
def test_temporary_host_values_outlive_the_kernel(lock):
    dst, indices = torch.zeros(64, 64, device="cuda"), torch.arange(64, device="cuda")
    masked_index_put_(dst, indices, lock(torch.zeros(64, 64)))
    stall_stream()
    masked_index_put_(dst, indices, lock(torch.ones(64, 64)))
    reused = [lock(torch.full((64, 64), 9.0)) for _ in range(4)]
    assert dst.eq(1).all() and all(tensor.eq(9).all() for tensor in reused)


def test_many_temporary_host_values_outlive_their_kernels():
    dst, indices = torch.zeros(50, 64, device="cuda"), torch.arange(50, device="cuda")
    for _ in range(3):
        masked_index_put_(dst, indices[:1], torch.zeros(1, 64).pin_memory())
    stall_stream()
    for n in range(50):
        masked_index_put_(dst, indices[n : n + 1], torch.full((1, 64), float(n)).pin_memory())
    assert dst.eq(indices[:, None]).all()


@both_ops
@pytest.mark.parametrize("lock", [torch.Tensor.pin_memory, registered], ids=["pinned", "registered"])
def test_a_plan_serves_only_page_locked_memory(monkeypatch, op, lock):
    for _ in range(3):
        IN_PLACE[op](*placed(op, "values", lock))
    monkeypatch.delattr("opspack.transfer.rows.kernels")
    args = placed(op, "values", lock)
    expected = by_loop(op, *args)
    assert same_bits(IN_PLACE[op](*args), expected)
    with pytest.raises(ValueError, match="values is in pageable host memory"):
        IN_PLACE[op](*placed(op, "values", lambda tensor: tensor))


def test_cuda_graph_reads_new_rows_and_count():
    pair = HostDeviceBufferPair((4, 8), device="cuda")
    dst, indices = torch.zeros(9, 8, device="cuda"), torch.tensor([7, 2, -1, 5], device="cuda")
    count = torch.zeros(1, dtype=torch.int32, device="cuda")
    masked_index_put_(dst, indices, pair.host, count)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        masked_index_put_(dst, indices, pair.host, count)
        pair.sync_to_device(non_blocking=True)
    for size in (1, 4):
        pair.host.normal_()
        expected = by_loop("put", dst, indices, pair.host, count.fill_(size))
        graph.replay()
        assert same_bits(dst, expected) and same_bits(pair.dev, pair.host)


def test_host_side_is_locked_and_released():
    def is_locked(address):
        with driver.setup(torch.cuda.current_device()) as api:
            return not api.cuMemHostGetDevicePointer(address, 0)[0]

    pair = HostDeviceBufferPair(1_000_003, torch.uint8, device="cuda")
    address = pair.host.data_ptr()
    assert is_locked(address) and pair.host.is_pinned() and pair.host[5:].is_pinned()
    del pair
    assert not is_locked(address)


def test_every_route_to_the_gpu_locks_the_host_side():
    pairs = [
        HostDeviceBufferPair(5).cuda(),
        HostDeviceBufferPair(5, device="meta").to_empty(device="cuda"),
        HostDeviceBufferPair(5, device="cuda").half(),
        copy.deepcopy(HostDeviceBufferPair(5, device="cuda")),
    ]
    assert [pair.host.is_pinned() for pair in pairs] == [True] * 4


@pytest.mark.parametrize("by_rows", [False, True])
def test_syncs_keep_their_order_across_streams(by_rows):
    pair = HostDeviceBufferPair((64, 64), device="cuda")
    rows = torch.arange(64, device="cuda") if by_rows else None
    pair.sync_to_device(rows)
    pair.host.fill_(3)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        stall_stream()
        pair.sync_to_device(rows, non_blocking=True)
    assert not side.query()
    pair.sync_to_host(rows)  # Had it not waited, it would bring back zeros.
    assert pair.host.eq(3).all() and pair.dev.eq(3).all()


def test_wait_and_state_dict_cover_other_streams():
    pair = HostDeviceBufferPair(64, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        stall_stream()
        pair.dev.fill_(1)
        pair.sync_to_host(non_blocking=True)
    pair.wait()
    assert pair.host.eq(1).all()
    with torch.cuda.stream(side):
        stall_stream()
        pair.dev.fill_(2)
    assert pair.state_dict()["contents"].eq(2).all()
