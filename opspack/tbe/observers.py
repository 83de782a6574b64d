"""Tells those who follow a module's weight which of its rows have changed."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from opspack.tbe.layout import SPEC_ATTRIBUTE
from opspack.tbe.records import Sorted

UPDATE_OBSERVERS = WeakIdKeyDictionary()
"""For each weight, a list of callables. After an update each gets its `Sorted` lookups, or `None` for "any row"."""


def notify_observers(weight: Tensor, touched: Sorted | None) -> None:
    for observer in UPDATE_OBSERVERS.get(weight, ()) if UPDATE_OBSERVERS.data else ():
        observer(touched)


@contextlib.contextmanager
def updating(weight: Tensor, touched: Sorted | None) -> Iterator[None]:
    """Wraps an update. The rows are marked and the version is raised first, so that an interrupt hides nothing."""
    torch._C._increment_version((weight,))
    notify_observers(weight, touched)
    yield


def expect_writes(spec: str) -> None:
    """A gradient has been made dense, so any row may be about to change, perhaps past the version counter."""
    for weight in list(UPDATE_OBSERVERS):
        if getattr(weight, SPEC_ATTRIBUTE) == spec:
            notify_observers(weight, None)
