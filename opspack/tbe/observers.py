"""Records which rows of a weight have changed, for those who follow it."""

import contextlib
import weakref
from collections.abc import Collection, Iterator

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from opspack.runtime import private
from opspack.tbe import locks
from opspack.tbe.host import row_cache
from opspack.tbe.kernels.records import Sorted
from opspack.tbe.layout import SPEC_ATTRIBUTE, Layout
from opspack.tbe.marking import mark_rows_
from opspack.transfer import host_memory

UPDATE_OBSERVERS = WeakIdKeyDictionary()
"""For each weight that is followed, its `_Observers`."""
_OWN_VERSIONS = WeakIdKeyDictionary()


class _Observers(weakref.WeakSet["ChangedRows"]):
    def __init__(self) -> None:
        super().__init__()
        self.lock = locks.new()


class ChangedRows:
    """A flag for each row of a weight. Use it inside `exclusive(weight)`."""

    def __init__(self, weight: Tensor, layout: Layout) -> None:
        self.weight, self._spec = weakref.ref(weight), layout.spec
        with torch.inference_mode(False):
            self._flags = torch.zeros(layout.total_rows, dtype=torch.bool, device=weight.device)
        self._all_changed, self._seen = False, _signature(weight)
        UPDATE_OBSERVERS.setdefault(weight, _Observers())
        with exclusive(weight):
            UPDATE_OBSERVERS[weight].add(self)

    def flags(self, weight: Tensor) -> Tensor:
        """They count every write so far. The caller clears those that it has dealt with."""
        self._notice_writes(weight, 0)
        if self._all_changed:
            self._flags.fill_(True)
            self._all_changed = False
        return self._flags

    def note(self, weight: Tensor, touched: Sorted | None) -> None:
        self._notice_writes(weight, 1)  # An update counts as one version.
        if touched is None:
            self._all_changed = True
        else:
            mark_rows_(self._flags, touched, self._spec)

    def catch_up(self, weight: Tensor) -> None:
        """The writes since the last `note` were those of its update."""
        self._seen = _signature(weight)

    def _notice_writes(self, weight: Tensor, expected: int) -> None:
        """Versions beyond those expected are writes by something else, such as a torch.optim optimizer."""
        seen = _signature(weight)
        self._all_changed |= seen[0] > self._seen[0] + expected or seen[1:] != self._seen[1:]
        self._seen = seen
        if self._flags.device != weight.device:
            with torch.inference_mode(False):
                old = self._flags
                self._flags = torch.ones_like(old, device=weight.device) if old.is_meta else old.to(weight.device)


def _signature(weight: Tensor) -> tuple[int, int, torch.dtype]:
    """A GPU's host tables are written to through a CPU tensor too, which has a version of its own."""
    host = host_memory.host_view(weight)
    return _version(weight), 0 if host.device == weight.device else _version(host), weight.dtype


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else private.version(tensor)


def _observers(weight: Tensor) -> Collection[ChangedRows]:
    return UPDATE_OBSERVERS.get(weight, ()) if UPDATE_OBSERVERS.data else ()


def following(weight: Tensor) -> list[ChangedRows]:
    return sorted(_observers(weight), key=id)


def outside_version(tensor: Tensor) -> int:
    """Its version, less what updates that told its followers have added."""
    return _version(tensor) - _OWN_VERSIONS.get(tensor, 0)  # type: ignore[no-any-return]


def exclusive(weight: Tensor) -> contextlib.AbstractContextManager[object]:
    """Keeps other threads' updates of a followed weight out. A cache's lock serves for both, so no order is needed."""
    if rows := row_cache.find(weight):
        return rows.lock
    observers = _observers(weight)
    return observers.lock if isinstance(observers, _Observers) else contextlib.nullcontext()


def notify_observers(weight: Tensor, touched: Sorted | None) -> None:
    """`touched` holds the rows of an update, or is `None` for "any row"."""
    if observers := _observers(weight):
        with exclusive(weight):
            for observer in observers:
                observer.note(weight, touched)


def updating(weight: Tensor, touched: Sorted | None) -> contextlib.AbstractContextManager[None]:
    """Wraps an update. The rows are marked and the version is raised first, so that an interrupt hides nothing.

    No other thread can take the marks until the update is queued.
    """
    rows = row_cache.find(weight)
    return _followed(weight, touched, rows) if rows or _observers(weight) else _UNFOLLOWED


_UNFOLLOWED = contextlib.nullcontext()  # The update's own op raises the version.


@contextlib.contextmanager
def _followed(weight: Tensor, touched: Sorted | None, rows: row_cache.RowCache | None) -> Iterator[None]:
    with exclusive(weight):
        if rows:
            rows.follow_outside_writes()
        outside = outside_version(weight)
        private.increment_version((weight,))
        if rows:
            rows.note_update()
            if touched is None:  # Only the fused update looks for rows in the cache.
                rows.empty()
        notify_observers(weight, touched)
        try:
            yield
        finally:  # The update's own ops may have raised the version further.
            _OWN_VERSIONS[weight] = _version(weight) - outside
            if rows:
                rows.note_update()
            for observer in _observers(weight):
                observer.catch_up(weight)


def expect_writes(spec: str) -> None:
    """A gradient has been made dense, so any row may be about to change, perhaps past the version counter."""
    for reference in UPDATE_OBSERVERS.keyrefs():
        if (weight := reference()) is not None and getattr(weight, SPEC_ATTRIBUTE, None) == spec:
            notify_observers(weight, None)
