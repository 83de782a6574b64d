"""The fault record: how a kernel reports bad data without a device assert or a host sync.

A kernel skips what is bad and writes a code, a position and a value to a 16-byte slot in host memory (`report` in
`csrc/common/fault.h`). An op registers what its codes mean. A CPU call looks at its thread's record as it returns.
The record of a GPU is pinned memory, and every later op looks at it as it starts.
"""

import bisect
import ctypes
import os
import threading
import warnings
from collections.abc import Callable

import torch

from opspack.runtime import driver

Describe = Callable[[int, int, int], Exception]
"""Takes a code counted from the op's first, a position and a value. A `Warning` is issued; anything else is raised."""

_POSITION_BITS = 40
_CODE_LIMIT = 1 << (64 - _POSITION_BITS)
_SLOT_BYTES = 16
# An error slot and a warning slot, so that a warning never hides an error.
_Record = ctypes.c_uint64 * 4

_lock = threading.Lock()
_first_codes = [1]
_describers: list[Describe] = []
_gpu_records: dict[torch.device, ctypes.Array[ctypes.c_uint64]] = {}


class _ThreadRecord(threading.local):
    def __init__(self) -> None:
        self.record = _Record()
        self.deferring = 0


_thread = _ThreadRecord()


def register(count: int, describe: Describe) -> int:
    """Reserves `count` codes and returns the first."""
    with _lock:
        first = _first_codes[-1]
        if first + count > _CODE_LIMIT:
            raise RuntimeError(f"this process has used over {_CODE_LIMIT:,} fault codes; reuse modules, or restart it")
        _describers.append(describe)
        _first_codes.append(first + count)
    return first


def slot(device: torch.device, warning: bool = False) -> int:
    """The address that a kernel on `device` reports an error to, or a warning."""
    record = _gpu_records.get(device)
    if record is None:
        record = _new_gpu_record(device) if device.type == "cuda" else _thread.record
    return ctypes.addressof(record) + _SLOT_BYTES * warning


def _new_gpu_record(device: torch.device) -> ctypes.Array[ctypes.c_uint64]:
    record = _Record.from_address(driver.pinned(device, ctypes.sizeof(_Record)))
    record[:] = [0] * len(record)
    return _gpu_records.setdefault(device, record)


def report(code: int, position: int, value: int) -> None:
    """Raises or warns as for a kernel's report. Reference implementations call this."""
    family = bisect.bisect_right(_first_codes, code) - 1
    problem = _describers[family](code - _first_codes[family], position, value)
    if not isinstance(problem, Warning):
        raise problem
    warnings.warn(problem, stacklevel=2)


def _drain(record: ctypes.Array[ctypes.c_uint64], note: str = "") -> None:
    for at in (2, 0):
        head, value = record[at : at + 2]
        while head != record[at]:  # A running kernel wrote between the two reads.
            head, value = record[at : at + 2]
        if head:
            record[at] = 0
            try:
                report(head >> _POSITION_BITS, head % (1 << _POSITION_BITS), ctypes.c_int64(value).value)
            except Exception as error:
                error.args = (f"{error}{note}",)
                raise


def poll_thread() -> None:
    """Raises what the CPU kernel that this thread has just run reported."""
    record = _thread.record
    if record[0] or record[2]:
        _drain(record)


def poll_gpus() -> None:
    """Raises what finished GPU kernels reported. It does not wait unless there is an error to raise."""
    for device, record in tuple(_gpu_records.items()):
        if (record[0] or record[2]) and not _thread.deferring and not torch.cuda.is_current_stream_capturing():
            if record[0]:
                torch.cuda.synchronize(device)  # Or the kernel, if it still runs, would report the same batch again.
            _drain(record, f" (Reported by an earlier call on {device}, which skipped the bad data.)")


class Uninterrupted:
    """Polls the GPUs on entry and not again inside, so that an earlier call's fault cannot stop this one half-way."""

    def __enter__(self) -> None:
        poll_gpus()
        _thread.deferring += 1

    def __exit__(self, *exception: object) -> None:
        _thread.deferring -= 1


def check() -> None:
    """Waits for the GPUs, then raises or warns of any bad id or offset that an opspack kernel has met.

    GPU kernels skip bad data and leave a report, which the next opspack call raises. Call this to find out at once:
    after the last batch, before saving a checkpoint, or after replaying a CUDA graph.
    """
    for device in tuple(_gpu_records):
        torch.cuda.synchronize(device)
    poll_gpus()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_gpu_records.clear)  # Pinned memory is not mapped in a forked child.
