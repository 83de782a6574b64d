"""What all state dicts share: live entries with a storage each, and loads that change everything or nothing."""

import bisect
import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import reduce_storage

_strictly_loaded: ContextVar[nn.Module | None] = ContextVar("strictly_loaded", default=None)


class LoadsWhole(nn.Module):
    """torch loads the keys that match, and only then raises for the others. A subclass can refuse first."""

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        token = _strictly_loaded.set(self if strict else None)  # `_load_from_state_dict` is always told `strict=True`.
        try:
            return super().load_state_dict(state_dict, strict, assign)
        finally:
            _strictly_loaded.reset(token)

    def _is_loaded_strictly(self) -> bool:
        return _strictly_loaded.get() is self


def separate(view: Tensor) -> Tensor:
    """The memory and the version counter of a contiguous `view`, under a storage that spans nothing else.

    Accelerate and safetensors take tensors of one storage for tied weights, and keep only one.
    """
    entry = view.detach()
    if not _has_memory(entry) or not entry.is_contiguous():
        return entry
    whole, start = entry.untyped_storage(), int(entry.storage_offset()) * entry.element_size()
    if entry.nbytes not in (0, whole.nbytes()):
        _seat(entry, whole, start)
    return entry


def _seat(entry: Tensor, whole: torch.UntypedStorage, start: int) -> None:
    part = _part(whole, start, entry.nbytes)
    vars(part)["_opspack_entry"] = weakref.ref(entry)
    with torch.inference_mode(entry.is_inference()):
        entry.data = entry.new_empty(0).set_(part, 0, entry.shape, entry.stride())


def _part(whole: torch.UntypedStorage, start: int, size: int) -> torch.UntypedStorage:
    """A storage inside `whole`, which is shared with other processes as a piece of that."""
    part = whole[start : start + size]
    if whole.is_cuda:
        vars(part)["_share_cuda_"] = _sharing_as_part(whole, start, size)
        return part
    vars(part).update(_opspack_span=(whole, start, size), is_shared=whole.is_shared, share_memory_=whole.share_memory_)
    ForkingPickler.register(torch.UntypedStorage, _reduce)
    if not whole.is_shared():
        _parts_of(whole).add(part)
    return part


def _reduce(storage: torch.UntypedStorage) -> Any:
    span = vars(storage).get("_opspack_span")
    return reduce_storage(storage) if span is None else (_part, span)


def _sharing_as_part(whole: torch.UntypedStorage, start: int, size: int) -> Callable[[], tuple[Any, ...]]:
    """`torch.multiprocessing` can get a CUDA handle only for an address that the allocator gave out."""

    def share() -> tuple[Any, ...]:
        device, handle, _, offset, *rest = whole._share_cuda_()
        return device, handle, size, offset + start, *rest

    return share


def _parts_of(whole: torch.UntypedStorage) -> weakref.WeakSet[torch.UntypedStorage]:
    """Moving a storage to shared memory frees the old memory, so its parts are made to leave that first."""
    if "_opspack_parts" not in (own := vars(whole)):
        own["_opspack_parts"] = weakref.WeakSet()
        for method in "_share_fd_cpu_", "_share_filename_cpu_":
            own[method] = functools.partial(_share, weakref.ref(whole), method)
    return own["_opspack_parts"]


def _share(reference: weakref.ref[torch.UntypedStorage], method: str) -> Any:
    """The entries then move to the new memory. Views that were taken of them keep a copy."""
    share, whole = getattr(torch.UntypedStorage, method), reference()
    parts = list(vars(whole)["_opspack_parts"])
    for part in parts:
        share(part)
    handle = share(whole)
    vars(whole)["_opspack_parts"].clear()
    for part in parts:
        entry = vars(part)["_opspack_entry"]()
        if entry is not None and entry.untyped_storage() is part and entry.is_contiguous():
            _seat(entry, *vars(part)["_opspack_span"][:2])
    return handle


def is_distributed(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # It is slow to import.
    return module is not None and isinstance(value, module.DTensor)


def memory_problem(name: str, value: Tensor, target: Tensor | None) -> str | None:
    """Why `value` cannot be copied to `target`, whatever their shapes and dtypes. `None` is memory yet to be made."""
    if value.layout != torch.strided or value.is_nested:
        return f"{name} is a sparse or nested tensor; pass a dense one"
    if is_distributed(value) and not is_distributed(target):
        return f"{name} is a DTensor; pass its full_tensor()"
    if target is None or value.is_meta == target.is_meta:
        return None
    if value.is_meta:
        return f"{name} is on the meta device, so it has no values; load a checkpoint that has them"
    return f"{name} cannot be loaded onto the meta device; call to_empty(device=...) first"


def dtype_problem(name: str, value: Tensor, dtype: torch.dtype) -> str | None:
    """Floats may be rounded, as in any module. No other cast may change what a number is."""
    if value.dtype == dtype or _casts_well(value, dtype):
        return None
    return f"{name} is {value.dtype}, but it is loaded into {dtype}; convert it, if its numbers are meant as they are"


def _casts_well(value: Tensor, dtype: torch.dtype) -> bool:
    if value.is_floating_point() or value.is_complex():
        return dtype.is_complex or (dtype.is_floating_point and not value.is_complex())
    if value.dtype in (torch.uint8, torch.int8) and dtype.is_floating_point:  # These may be quantized rows.
        return False
    if value.is_meta:
        return True
    cast = value.to(dtype)
    return torch.equal(cast.to(value.dtype), value) and bool((cast == value).all())  # The last sees a lost sign.


def apart(copies: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """The `(target, value)` pairs, with a copy of each value that lies in the targets, which may be written first."""
    storages = [target.untyped_storage() for target, _ in copies if _has_memory(target)]
    spans = sorted({(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages})

    def at_risk(target: Tensor, value: Tensor) -> bool:
        if not (_has_memory(value) and _has_memory(target)):
            return False
        if (value.data_ptr(), value.stride(), value.dtype) == (target.data_ptr(), target.stride(), target.dtype):
            return False
        before = bisect.bisect_right(spans, value.data_ptr(), key=lambda span: span[0])
        return before > 0 and value.data_ptr() < spans[before - 1][1]

    plain = [(target, Tensor.detach(value)) for target, value in copies]
    return [(target, value.clone() if at_risk(target, value) else value) for target, value in plain]


def _has_memory(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and (tensor.is_cpu or tensor.is_cuda)
