"""FBGEMM's checks raise RuntimeError, so its users catch that. These errors are that and opspack's type at once."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import ParamSpec, TypeVar

import torch

from opspack.runtime import faults

P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C", bound=type)


class RuntimeValueError(ValueError, RuntimeError): ...


class RuntimeTypeError(TypeError, RuntimeError): ...


class RuntimeIndexError(IndexError, RuntimeError): ...


class RuntimeKeyError(KeyError, RuntimeError): ...


class RuntimeOverflowError(OverflowError, RuntimeError): ...


class RuntimeMemoryError(MemoryError, RuntimeError): ...


_TWINS: dict[type[Exception], type[Exception]] = {
    ValueError: RuntimeValueError,
    TypeError: RuntimeTypeError,
    IndexError: RuntimeIndexError,
    KeyError: RuntimeKeyError,
    OverflowError: RuntimeOverflowError,
    MemoryError: RuntimeMemoryError,
}


def as_either(function: Callable[P, R]) -> Callable[P, R]:
    """Makes the function raise the twin of each error that has one."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_dynamo_compiling():  # Dynamo cannot resume from a graph break in a `try`.
            return function(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if type(error) not in _TWINS:
                raise
            raise _TWINS[type(error)](*error.args).with_traceback(error.__traceback__) from error.__cause__

    # Dynamo counts recompilations by code object, so each wrapper gets its own.
    run.__code__ = run.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    return run


def raises_either(cls: C) -> C:
    """Applies `as_either` to each method that a program may call."""
    for name, member in list(vars(cls).items()):
        is_called = not name.startswith("_") or name in ("__init__", "__call__", "__setattr__", "_forward_impl")
        if is_called and isinstance(member, FunctionType):
            setattr(cls, name, as_either(member))
    return cls


def cover_faults() -> None:
    """What a kernel reports may surface outside any call of ours: in backward, a compiled graph or `opspack.check`."""
    faults.report = as_either(faults.report)
