"""`GradScaler`'s protocol for fused optimizers.

For the length of a step it sets two attributes: `grad_scale`, which is `None` after `unscale_`, and `found_inf`. The
optimizer divides the gradients by the one, and skips the step if the other is not 0, without waiting for the GPU.
"""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from opspack.runtime import private

_ATTRIBUTES = ("grad_scale", "found_inf")


class Scale(NamedTuple):
    """What a scaler asks of a step, in tensors with no dimensions."""

    factor: Tensor | None = None  # fp32. It multiplies the gradients.
    skip: Tensor | None = None  # bool.

    @classmethod
    def of(cls, optimizer: Optimizer) -> "Scale":
        scale, found = (getattr(optimizer, name, None) for name in _ATTRIBUTES)
        if scale is None and found is None:
            return UNSCALED
        factor = None if scale is None else scale.reshape(()).float().reciprocal()
        return cls(factor, found.reshape(()) != 0 if isinstance(found, Tensor) else None)

    def to(self, device: torch.device) -> "Scale":
        return self if self is UNSCALED else Scale(*(None if own is None else own.to(device) for own in self))

    @torch.no_grad()
    def unscale_(self, grads: list[Tensor]) -> None:
        """A program finds its gradients unscaled after the step, as with any other optimizer."""
        alike = defaultdict(list)
        for grad in grads:
            alike[grad.device, grad.dtype, type(grad), grad.layout].append(grad)
        for (device, *_), own in alike.items():
            if (factor := self.to(device).factor) is not None:
                private.multiply_each_(own, factor)


UNSCALED = Scale()


def is_fused(optimizer: Optimizer) -> bool:
    """Whether a scaler leaves unscaling and skipping to its step, and so does not wait for the GPU."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def is_asked_by_scaler() -> bool:
    """For `_step_supports_amp_scaling`: whether its reader is the scaler itself. No is always a safe answer.

    A wrapper that forwards the question would get the scaler's attributes in the optimizer's place, and Lightning
    refuses to clip for an optimizer that says yes.
    """
    return sys._getframe(2).f_globals.get("__name__") in (private.SCALER_MODULE, __name__)


def _forget(optimizer: Optimizer) -> None:
    for name in _ATTRIBUTES:
        vars(optimizer).pop(name, None)


class ForgottenOnError:
    """The scaler leaves its attributes behind if a step raises, and would multiply the old scale into the next."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is not None:
            _forget(self._optimizer)


@contextlib.contextmanager
def lent(owner: Optimizer, members: list[Optimizer]) -> Iterator[None]:
    """Inside, `members` have the attributes that a scaler has given to `owner`."""
    given = {name: getattr(owner, name) for name in _ATTRIBUTES if hasattr(owner, name)}
    try:
        for member in members:
            vars(member).update(given)
        yield
    finally:
        for member in members if given else ():
            _forget(member)
