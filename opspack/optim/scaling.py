"""`GradScaler`'s protocol for fused optimizers.

For the length of a step it sets two attributes: `grad_scale`, which is `None` after `unscale_`, and `found_inf`. The
optimizer divides the gradients by the one, and skips the step if the other is not 0, without waiting for the GPU.
"""

import contextlib
import sys
from collections.abc import Iterator

from torch.optim import Optimizer

_ATTRIBUTES = ("grad_scale", "found_inf")
_LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")


def is_fused(optimizer: Optimizer) -> bool:
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def takes_scale() -> bool:
    """The answer to whoever reads `_step_supports_amp_scaling`.

    Lightning would refuse to clip for a fused optimizer. Told no, it calls `unscale_` first, which is right for us too.
    """
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] not in _LIGHTNING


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
