"""The fault record: how a kernel reports bad data without a device assert or a host sync.

A kernel skips what is bad and writes a code, a position and a value to a 16-byte slot in host memory (`report` in
`csrc/common/fault.h`). An op registers what its codes mean. A CPU call looks at its thread's record as it returns.
The record of a GPU is pinned memory, and every later op looks at it as it starts.
"""

import bisect
import contextlib
import ctypes
import os
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opspack.runtime import driver, private
from opspack.runtime.plans.tape import C, current

Describe = Callable[[int, int, int], Exception]
"""Takes a code counted from the op's first, a position and a value. A `Warning` is issued; anything else is raised."""

_POSITION_BITS = 40
_CODE_LIMIT = 1 << (64 - _POSITION_BITS)
_SLOT_BYTES = 16
# An error slot and a warning slot, so that a warning never hides an error.
_Record = ctypes.c_uint64 * 4
_PATIENCE = 8  # The steps for which an error waits for a call that can raise it.

_lock = threading.Lock()
_first_codes = [1]
_describers: list[Describe] = []
_gpu_records: dict[torch.device, ctypes.Array[ctypes.c_uint64]] = {}
_followers: list[Callable[[list[int]], None]] = []


class _ThreadRecord(threading.local):
    def __init__(self) -> None:
        self.record = _Record()
        self.postponing: Any = threading.RLock()
        self.steps_waited = 0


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
    if (tape := current.tape) is not None and (tape.is_portable or device.type != "cuda"):
        own: Any = tape.emit(C.kFaultRecord, 0, 0, ctypes.addressof(_thread.record))  # Each run of the plan has one.
        return own + _SLOT_BYTES * warning
    record = _gpu_records.get(device)
    if record is None:
        record = _new_gpu_record(device) if device.type == "cuda" else _thread.record
    return ctypes.addressof(record) + _SLOT_BYTES * warning


def _new_gpu_record(device: torch.device) -> ctypes.Array[ctypes.c_uint64]:
    record = _Record.from_address(driver.pinned(device, ctypes.sizeof(_Record)))
    record[:] = [0] * len(record)
    record = _gpu_records.setdefault(device, record)
    _tell_followers()
    return record


def follow_records(follower: Callable[[list[int]], None]) -> None:
    """Tells `follower` the addresses of the GPUs' records, now and whenever they change."""
    _followers.append(follower)
    _tell_followers()


def _tell_followers() -> None:
    with _lock:
        for follower in _followers:
            follower([ctypes.addressof(record) for record in tuple(_gpu_records.values())])


def codes_beside(code: int) -> range:
    """Those that were registered with `code`, if it is one."""
    family = bisect.bisect_right(_first_codes, code)
    return range(*_first_codes[family - 1 : family + 1]) if 0 < family < len(_first_codes) else range(0)


def describe(code: int, position: int, value: int) -> Exception:
    family = bisect.bisect_right(_first_codes, code) - 1
    return _describers[family](code - _first_codes[family], position, value)


def report(code: int, position: int, value: int) -> None:
    """Raises or warns as for a kernel's report. Reference implementations call this."""
    problem = describe(code, position, value)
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


def deliver(words: Sequence[int]) -> None:
    """Takes what the CPU kernels of a plan reported, as if they had been run directly."""
    for at in 0, 2:
        if words[at]:
            _thread.record[at : at + 2] = [*words[at : at + 2]]
    poll_thread()


def poll_thread() -> None:
    """Raises what the CPU kernel that this thread has just run reported."""
    record = _thread.record
    if (tape := current.tape) is not None:
        tape.step(C.kPoll)
    elif record[0] or record[2]:
        _drain(record)


def poll_gpus() -> None:
    """Raises what finished GPU kernels reported. It does not wait unless there is an error to raise."""
    for device, record in tuple(_gpu_records.items()):
        if (record[0] or record[2]) and _may_raise() and not _in_fragile_caller():
            _drain_gpu(device, record)


def _drain_gpu(device: torch.device, record: ctypes.Array[ctypes.c_uint64]) -> None:
    if record[0]:
        torch.cuda.synchronize(device)  # Or the kernel, if it still runs, would report the same batch again.
    _thread.steps_waited = 0
    _drain(record, f" (Reported by an earlier call on {device}, which skipped the bad data.)")


def _may_raise() -> bool:
    """Not in backward, which would leave some gradients accumulated and others not."""
    in_backward = private.in_backward()
    postponing = _thread.postponing._is_owned() or current.tape is not None
    return not (postponing or in_backward or torch.cuda.is_current_stream_capturing())


def _in_fragile_caller() -> bool:
    return any(frame.f_globals.get("__name__") in private.FRAGILE_MODULES for frame, _ in traceback.walk_stack(None))


def postponed() -> contextlib.AbstractContextManager[Any]:
    """A block in which this thread does not poll the GPUs, so that an earlier call's fault cannot stop it half-way.

    It is a lock, because that is entered and left in C, where Ctrl-C cannot come between the two halves of either.
    """
    return _thread.postponing


def poll_before_step() -> None:
    """As `poll_gpus`. A loop of graph replays and `GradScaler.step` has no call that can raise, so it is warned."""
    for device, record in tuple(_gpu_records.items()):
        if not (record[0] or record[2]) or not _may_raise():
            continue
        _thread.steps_waited += 1
        if not _in_fragile_caller():
            _drain_gpu(device, record)
        elif _thread.steps_waited > _PATIENCE:
            try:
                _drain_gpu(device, record)
            except Exception as error:
                warnings.warn(f"{error} Call opspack.check() to get this as an error.", RuntimeWarning, stacklevel=2)


def check() -> None:
    """Waits for the GPUs, then raises or warns of any bad id or offset that an opspack kernel has met.

    GPU kernels skip bad data and leave a report, which the next opspack call raises. Call this to find out at once:
    after the last batch, before saving a checkpoint, or after replaying a CUDA graph.
    """
    for device, record in tuple(_gpu_records.items()):
        torch.cuda.synchronize(device)
        _drain_gpu(device, record)


def _forget_gpus() -> None:
    """Pinned memory is not mapped in a forked child."""
    global _lock
    _lock = threading.Lock()
    _gpu_records.clear()
    _tell_followers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_gpus)
