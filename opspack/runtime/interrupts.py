"""Holds back Ctrl-C and SIGTERM during work that must not stop half-way."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """The Python handlers of signals that arrive inside the block run as it ends. Only the main thread runs any."""
    handlers: dict[int, Any] = {}
    arrived: list[tuple[int, FrameType | None]] = []
    inside = True

    def stand_in(number: int, frame: FrameType | None) -> None:
        if inside:
            arrived.append((number, frame))
        else:  # One signal has come while the other's handler was being put back.
            handlers[number](number, frame)

    try:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, stand_in)
        yield
    finally:
        inside = False
        for replaced, handler in handlers.items():
            signal.signal(replaced, handler)
        for arrival in arrived:
            stand_in(*arrival)
