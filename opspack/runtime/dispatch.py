"""Chooses which implementation of an op runs on a device, and surfaces the faults of kernels."""

import functools
import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, ParamSpec, TypeVar

import torch

from opspack.runtime import faults
from opspack.runtime.plans.tape import refuse
from opspack.runtime.sources import CompilerMissingError

P = ParamSpec("P")
R = TypeVar("R")

NATIVE = {"cuda": "cuda", "cpu": "cpu"}
"""The backend of each device type. Every other type gets the reference."""

_warned: set[tuple[str, str]] = set()

type_of = functools.cache(operator.attrgetter("type"))
"""`device.type`, which torch formats anew, through a C++ stream, each time it is read."""


@dataclass(frozen=True)
class Backends(Generic[P, R]):
    """The implementations of one op. A native one must get all of its kernels before it changes any argument."""

    cuda: Callable[P, R]
    cpu: Callable[P, R]
    reference: Callable[P, R]

    def __call__(self, device: torch.device, /, *args: P.args, **kwargs: P.kwargs) -> R:
        faults.poll_gpus()
        kind = type_of(device)
        if backend := NATIVE.get(kind):
            try:
                result: R = getattr(self, backend)(*args, **kwargs)
            except CompilerMissingError as error:
                _warn_of_reference(kind, error)
            else:
                faults.poll_thread()
                return result
        refuse("the reference")
        return self.reference(*args, **kwargs)


def _warn_of_reference(kind: str, error: CompilerMissingError) -> None:
    if (kind, error.ops) not in _warned and (kind, "") not in _warned:
        where = f"{kind} for {error.ops}" if error.ops else kind
        warnings.warn(f"opspack uses its slow PyTorch reference on {where}: {error}.", RuntimeWarning, stacklevel=3)
        _warned.add((kind, error.ops))  # Last, so that a warning that is made an error is one each time.
