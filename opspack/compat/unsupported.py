"""Errors for the parts of FBGEMM that opspack lacks."""

from collections.abc import Callable
from typing import Any, NoReturn


def refuse(what: str, cure: str = "do without it") -> NoReturn:
    raise NotImplementedError(f"opspack.compat does not support {what}; {cure}, or run this program on FBGEMM")


def refuse_options(**options: Any) -> None:
    """Raises for the first option that is set: whose value is true, or a tuple with a true member."""
    for name, value in options.items():
        if any(value) if isinstance(value, tuple) else value:
            refuse(f"{name}={value!r}", "leave it at its default")


def function(name: str) -> Callable[..., NoReturn]:
    return lambda *args, **kwargs: refuse(name)


def placeholder(name: str) -> type:
    """A class that can be imported, subclassed and given to `isinstance`, but not constructed."""
    return type(name, (), {"__init__": function(name), "__module__": "fbgemm_gpu"})
