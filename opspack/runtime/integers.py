"""Integer helpers for launchers and fake kernels, whose integers are `Symbol`s while a plan is recorded.

The builtin `min` and `max` are right too, but each outcome of their comparisons needs a plan of its own.
"""

import functools
import struct
from typing import Any

import torch

from opspack.runtime.plans.tape import C, Symbol, apply, current


def minimum(*numbers: int) -> int:
    return functools.reduce(functools.partial(apply, C.kMinimum), numbers)


def maximum(*numbers: int) -> int:
    return functools.reduce(functools.partial(apply, C.kMaximum), numbers)


def gcd(*numbers: int) -> int:
    return functools.reduce(functools.partial(apply, C.kGcd), numbers, 0)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def scaled(count: int, factor: float) -> int:
    """`int(count * factor)`."""
    return apply(C.kScale, count, struct.unpack("q", struct.pack("d", factor))[0])


def pin(value: Any) -> Any:
    """An integer as a plain int, for a loop, a table or a cache. Each of its values needs a plan of its own."""
    return value.tape.guard(value) if type(value) is Symbol else value


def is_size(value: object) -> bool:
    """Whether it is an int, or stands for one."""
    return isinstance(value, int | torch.SymInt | Symbol)


def threads() -> int:
    """The number of torch's CPU threads, which may change after a plan is recorded."""
    count, tape = torch.get_num_threads(), current.tape
    return count if tape is None else tape.emit(C.kThreads, 0, 0, count)  # type: ignore[return-value]
