"""What code needs that keeps state across the replays of a CUDA graph."""

from array import array
from collections.abc import Sequence
from types import SimpleNamespace

import torch
from torch import Tensor

from opspack.runtime import cuda, driver, faults, private
from opspack.runtime.dispatch import type_of


def capture_id(device: torch.device) -> int:
    """A number for the capture that the current stream is in, which no other capture has. 0 if it is in none."""
    if type_of(device) != "cuda" or not torch.cuda.is_current_stream_capturing():
        return 0
    with driver.setup(device.index) as api:
        result = api.cuStreamGetCaptureInfo(private.raw_stream(device.index))
    driver.checked(result)
    return int(result[2])


def lasting(values: Sequence[float], device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """A vector that is never freed. It is filled now, even during a capture, and no replay fills it again."""
    code, typestr = {torch.float32: ("f", "<f4"), torch.int64: ("q", "<i8")}[dtype]
    address = driver.upload(device, array(code, values).tobytes())
    interface = {"shape": (len(values),), "typestr": typestr, "data": (address, False), "version": 2}
    with torch.inference_mode(False):
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def report_if(flag: Tensor, code: int) -> None:
    """Queues a report of the fault `code`, which is made if the one bool in `flag` is set."""
    fields = {"flag": flag, "fault": faults.slot(flag.device), "code": code}
    cuda.kernel(flag.device, "common/report.cu", "report_if", fields)(1, 32)
