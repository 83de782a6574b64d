"""The optimizers' formulas in PyTorch, for the reference backend and for dense parameters.

`csrc/tbe/rules.h` has the same ones under the same names. A formula takes fp32 rows and changes them in place.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

SETTINGS = ("lr", "eps", "beta1", "beta2", "l2_decay", "decoupled_decay")
"""The elements of a settings tensor, as in `Settings` of `rules.h`."""


class Step(NamedTuple):
    """The settings and the step's number, each a tensor with no dimensions."""

    lr: Tensor
    eps: Tensor
    beta1: Tensor
    beta2: Tensor
    l2_decay: Tensor
    decoupled_decay: Tensor
    number: Tensor

    @classmethod
    def next(cls, settings: Tensor, counters: Tensor) -> "Step":
        """Counts a step. `counters` holds the step's number, then the seed."""
        return cls._make([*settings.unbind(), counters[0].add_(1)])


class Rule(NamedTuple):
    formula: Callable[..., None]  # Takes the step, w, g, then the states in the order below.
    element_states: tuple[str, ...] = ()
    row_states: tuple[str, ...] = ()


def _sgd(s: Step, w: Tensor, g: Tensor) -> None:
    w -= s.lr * (g + s.l2_decay * w)


def _adagrad(s: Step, w: Tensor, g: Tensor, total: Tensor) -> None:
    g = g + s.l2_decay * w
    total.addcmul_(g, g)
    w -= s.lr * g / (total.sqrt() + s.eps)


def _rowwise_adagrad(s: Step, w: Tensor, g: Tensor, total: Tensor) -> None:
    total += (g + s.l2_decay * w).square().mean(1)
    rate = (s.lr / (total.sqrt() + s.eps))[:, None]
    w.mul_(1 - rate * s.l2_decay - s.lr * s.decoupled_decay).sub_(rate * g)


def _adam(s: Step, w: Tensor, g: Tensor, first: Tensor, second: Tensor) -> None:
    _adam_with(s, w, g, g.square(), first, second)


def _partial_rowwise_adam(s: Step, w: Tensor, g: Tensor, first: Tensor, second: Tensor) -> None:
    _adam_with(s, w, g, g.square().mean(1, keepdim=True), first, second[:, None])


def _adam_with(s: Step, w: Tensor, g: Tensor, squares: Tensor, first: Tensor, second: Tensor) -> None:
    first.mul_(s.beta1).add_((1 - s.beta1) * g)
    second.mul_(s.beta2).add_((1 - s.beta2) * squares)
    spread = (second / (1 - s.beta2**s.number)).sqrt() + s.eps
    w -= s.lr * (first / (1 - s.beta1**s.number) / spread + s.decoupled_decay * w)


RULES = {
    "SGD": Rule(_sgd),
    "Adagrad": Rule(_adagrad, ("sum",)),
    "RowwiseAdagrad": Rule(_rowwise_adagrad, (), ("sum",)),
    "Adam": Rule(_adam, ("exp_avg", "exp_avg_sq")),
    "PartialRowwiseAdam": Rule(_partial_rowwise_adam, ("exp_avg",), ("exp_avg_sq",)),
}

NORM_RULES = {1.0: "Norm1", 2.0: "Norm2", float("inf"): "NormMax"}
"""The rules of `rules.h` that measure a gradient, by the order of the norm."""
