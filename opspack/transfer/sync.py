"""The op that copies one side of a buffer pair to the other, in order with the pair's earlier copies."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from opspack.meta import transfer as meta
from opspack.runtime import faults
from opspack.runtime.operators import operator
from opspack.transfer.rows import SYNC, copy_rows

# The event of a pair's last non-blocking sync, by its host storage. Compiled code reaches the op but not the module.
_pending = WeakIdKeyDictionary()


def _copy(dst: Tensor, src: Tensor, rows: Tensor | None, device: torch.device) -> None:
    if rows is None:
        faults.poll_gpus()
        dst.copy_(src, non_blocking=device.type == "cuda")
    else:
        copy_rows(SYNC, dst, rows.to(device, non_blocking=device.type == "cuda"), src)


@operator("sync_buffer_", meta.sync_buffer_, mutates=("dst",), waits=True)
def sync_buffer_(dst: Tensor, src: Tensor, rows: Tensor | None, non_blocking: bool) -> None:
    meta.sync_buffer_(dst, src, rows, non_blocking)
    device = meta.kernel_device(dst, src)
    if device.type != "cuda":
        return _copy(dst, src, rows, device)
    host, dev = (dst, src) if dst.is_cpu else (src, dst)
    stream = torch.cuda.current_stream(device)
    if torch.cuda.is_current_stream_capturing():  # A graph cannot wait for an event from outside it.
        if not non_blocking:
            raise RuntimeError("a CUDA graph cannot hold a sync with non_blocking=False; pass non_blocking=True")
        return _copy(dst, src, rows, device)

    storage = host.untyped_storage()
    if (earlier := _pending.get(storage)) is not None:
        stream.wait_event(earlier)
    _copy(dst, src, rows, device)
    if non_blocking:
        dev.record_stream(stream)
        _pending[storage] = stream.record_event()
    else:
        stream.synchronize()
        _pending.pop(storage, None)
        faults.poll_gpus()


def wait(host: Tensor) -> None:
    """Blocks until the syncs queued for the pair whose host side is `host` are done."""
    if (event := _pending.get(host.untyped_storage())) is not None:
        event.synchronize()
    faults.poll_gpus()
