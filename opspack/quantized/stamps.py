"""Which deltas the rows of a served module include.

A tracked module has a random origin, and a sequence number that rises with each delta. A served copy keeps both in the
last bytes of its buffer, so they follow the rows into copies, pickles, shared memory and exported programs.
"""

import secrets
import struct
import threading
import weakref
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn

from opspack.runtime import private

_FORM = struct.Struct("<2q")


class Stamp(NamedTuple):
    origin: int = 0  # 0 if the rows follow no tracker.
    sequence: int = 0


_tracked: weakref.WeakKeyDictionary[nn.Module, Stamp] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def of(trained: nn.Module) -> Stamp:
    return _tracked.get(trained, Stamp())


def start(modules: Collection[nn.Module]) -> int:
    """The number from which a new tracker sees changes. It is above that of any copy which may have missed some."""
    with _lock:
        return advance(modules, int(any(module in _tracked for module in modules)))


def advance(modules: Collection[nn.Module], step: int = 1) -> int:
    """Gives all of `modules` their next number."""
    with _lock:
        sequence = max(of(module).sequence for module in modules) + step
        for module in modules:
            _tracked[module] = Stamp(of(module).origin or secrets.randbits(62) + 1, sequence)
    return sequence


def _has_values(weight: Tensor) -> bool:
    return type(weight) is Tensor and not weight.is_meta


def read(weight: Tensor) -> Stamp:
    """It waits for the GPU."""
    with private.hidden_from_modes():
        return Stamp(*_FORM.unpack(bytes(weight[-_FORM.size :].tolist()))) if _has_values(weight) else Stamp()


def write(weight: Tensor, stamp: Stamp) -> None:
    if _has_values(weight):
        with torch.inference_mode(weight.is_inference()):
            weight[-_FORM.size :] = torch.tensor(list(_FORM.pack(*stamp)), dtype=torch.uint8, device="cpu")
