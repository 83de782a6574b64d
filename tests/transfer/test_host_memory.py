"""The life of page-locked memory, against a stand-in for the driver."""

import contextlib
import ctypes
import gc
import mmap
import sys
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from opspack.runtime import driver, private
from opspack.runtime.plans.recorder import NoRealTensors
from opspack.transfer import host_memory

GPU = torch.device("cuda", 0)


@pytest.fixture
def gpu(monkeypatch):
    gc.collect()  # Real mappings that earlier tests left behind go through the real driver.
    state = SimpleNamespace(calls=[], capturing=False, status=0, on_register=lambda address, size: None)

    def register(address, size, flags):
        state.calls.append(("register", address, size))
        state.on_register(address, size)
        return (state.status,)

    def unregister(address):
        state.calls.append(("unregister", address, ctypes.string_at(address, 1)))  # It must still be mapped.
        return (0,)

    api = SimpleNamespace(
        cuMemHostRegister=register,
        cuMemHostUnregister=unregister,
        CU_MEMHOSTREGISTER_PORTABLE=1,
        CU_MEMHOSTREGISTER_DEVICEMAP=2,
    )
    setup = SimpleNamespace(setup=lambda index: contextlib.nullcontext(api), checked=driver.checked, api=lambda: api)
    monkeypatch.setattr(host_memory, "driver", setup)
    monkeypatch.setattr(host_memory, "_wait_for_gpus", lambda: state.calls.append("wait"))
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.capturing)
    return state


def test_exact_size_is_locked_until_the_last_view_goes(gpu):
    tensor = host_memory.allocate((1001, 3), torch.int16, GPU)
    address, view = tensor.data_ptr(), tensor[5:]
    assert not tensor.any()
    tensor.fill_(0x0707)
    del tensor
    assert gpu.calls == [("register", address, 6006)]
    del view
    assert gpu.calls[1:] == ["wait", ("unregister", address, b"\7")]
    assert address not in host_memory._mappings


def test_memory_is_locked_in_place_and_once(gpu):
    tensor = host_memory.allocate((8,), torch.uint8, torch.device("cpu"))
    assert gpu.calls == []
    assert host_memory.page_lock(tensor, GPU) is host_memory.page_lock(tensor, GPU) is tensor
    assert gpu.calls == [("register", tensor.data_ptr(), 8)]


@pytest.mark.skipif(sys.platform != "linux", reason="needs mincore")
def test_pages_are_faulted_in_before_the_driver_sees_them(gpu):
    resident = ctypes.create_string_buffer(2001)
    gpu.on_register = lambda address, size: ctypes.CDLL(None).mincore(ctypes.c_void_p(address), size, resident)
    tensor = host_memory.allocate((2000 * mmap.PAGESIZE + 1,), torch.uint8, torch.device("cpu"))
    tensor[0] = 5
    host_memory.page_lock(tensor, GPU)
    assert all(flags & 1 for flags in resident.raw) and tensor[0] == tensor.sum() == 5


def test_other_memory_is_copied(gpu):
    tensor = torch.arange(8)
    locked = host_memory.page_lock(tensor, GPU)
    assert torch.equal(locked, tensor)
    assert gpu.calls == [("register", locked.data_ptr(), 64)]


def test_release_is_put_off_during_graph_capture(gpu):
    tensor = host_memory.allocate((8,), torch.uint8, GPU).fill_(7)
    address, gpu.capturing = tensor.data_ptr(), True
    del tensor
    assert len(gpu.calls) == 1
    gpu.capturing = False
    host_memory.allocate((8,), torch.uint8, GPU)
    assert gpu.calls[1:3] == ["wait", ("unregister", address, b"\7")]


def test_refusals_name_the_size(gpu):
    gpu.status = SimpleNamespace(name="CUDA_ERROR_OUT_OF_MEMORY")
    with pytest.raises(RuntimeError, match=r"4,000 bytes .* page-locked \(CUDA_ERROR_OUT_OF_MEMORY\)"):
        host_memory.allocate((1000,), torch.float32, GPU)
    with pytest.raises(MemoryError, match=f"{2**60:,} bytes"):
        host_memory.allocate((2**60,), torch.uint8, GPU)
    assert len(gpu.calls) == 1


def test_storages_are_kept_until_an_event_after_their_last_use(monkeypatch):
    events = []

    def record_event():
        events.append(event := SimpleNamespace(done=False, query=lambda: event.done))
        return event

    def use(tensor):
        host_memory.keep_alive(torch.device("cuda", 0), tensor)
        return StorageWeakRef(tensor.untyped_storage())

    monkeypatch.setattr(host_memory, "_gathering", {})
    monkeypatch.setattr(host_memory, "_in_use", deque())
    monkeypatch.setattr(private, "raw_stream", lambda index: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(record_event=record_event))
    small = [use(torch.zeros(4)) for _ in range(20)]
    pool = torch.empty(16 << 20, dtype=torch.uint8)
    for start in range(40):
        use(pool[start:])
    assert len(events) == 1 and not any(storage.expired() for storage in small)
    events[0].done = True
    use(pool)
    assert [storage.expired() for storage in small] == [True] * 16 + [False] * 4
    use(torch.zeros(4))
    assert len(events) == 2


def test_an_export_may_be_freed_while_a_plan_is_recorded(monkeypatch):
    """The garbage collector can run there, and memory from torch's pinned allocator must still wait for the GPU."""
    waits = []
    monkeypatch.setattr(host_memory, "_wait_for_gpus", lambda: waits.append(True))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    export = host_memory._Export(torch.zeros(4), torch.device("cpu"))
    with NoRealTensors():
        del export
    assert waits
