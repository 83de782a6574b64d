"""Holds back Ctrl-C and SIGTERM during work that must not stop half-way."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps these in enums, which takes longer than a small step.
from types import FrameType
from typing import Any


class Deferred:
    """The Python handlers of signals that arrive inside the block run as it ends. Only the main thread runs any."""

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._arrived: list[tuple[int, FrameType | None]] = []
        self._inside = False
        try:
            for number in _signal.SIGINT, _signal.SIGTERM:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _signal.signal(number, self._stand_in)
        except ValueError:  # This is another thread.
            self._handlers.clear()
        self._inside = True

    def _stand_in(self, number: int, frame: FrameType | None) -> None:
        if self._inside:
            self._arrived.append((number, frame))
        else:  # It has come while the handlers were being exchanged.
            self._handlers[number](number, frame)

    def __exit__(self, *_: object) -> None:
        self._inside = False
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        for arrival in self._arrived:
            self._stand_in(*arrival)
