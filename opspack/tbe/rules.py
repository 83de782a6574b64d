"""The optimizers' formulas in PyTorch, for the reference backend and for what the kernels cannot take.

`csrc/tbe/rules.h` has the same ones under the same names. A formula takes fp32 rows and changes them in place.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

SETTINGS = ("lr", "eps", "beta1", "beta2", "l2_decay", "decoupled_decay", "trust", "max_norm")
"""The elements of a settings tensor, as in `Settings` of `rules.h`."""


class Step(NamedTuple):
    """The settings and the step's number, each a tensor with no dimensions."""

    lr: Tensor
    eps: Tensor
    beta1: Tensor
    beta2: Tensor
    l2_decay: Tensor
    decoupled_decay: Tensor
    trust: Tensor
    max_norm: Tensor
    number: Tensor

    @classmethod
    def next(cls, settings: Tensor, counters: Tensor) -> "Step":
        """Counts a step. `counters` holds the step's number, then the seed."""
        return cls._make([*settings.unbind(), counters[0].add_(1)])


class Rule(NamedTuple):
    formula: Callable[..., None]  # Takes the step, w, g, then the states in the order below.
    element_states: tuple[str, ...] = ()
    row_states: tuple[str, ...] = ()
    elementwise: bool = False  # Whether the result is the same however elements are grouped into rows.


def _sgd(s: Step, w: Tensor, g: Tensor) -> None:
    w -= s.lr * (g + s.l2_decay * w)


def _momentum_sgd(s: Step, w: Tensor, g: Tensor, velocity: Tensor) -> None:
    w -= s.lr * velocity.mul_(s.beta1).add_(g + s.l2_decay * w)


def _adagrad(s: Step, w: Tensor, g: Tensor, total: Tensor) -> None:
    g = g + s.l2_decay * w
    total.addcmul_(g, g)
    w -= s.lr * g / (total.sqrt() + s.eps)


def _rowwise_adagrad(s: Step, w: Tensor, g: Tensor, total: Tensor) -> None:
    total += (g + s.l2_decay * w).square().mean(1)
    rate = (s.lr / (total.sqrt() + s.eps))[:, None]
    w.mul_(1 - rate * s.l2_decay - s.lr * s.decoupled_decay).sub_(rate * g)


def _rowwise_adagrad_max_norm(s: Step, w: Tensor, g: Tensor, total: Tensor) -> None:
    _rowwise_adagrad(s, w, g, total)
    w *= torch.where(_norms(w) > s.max_norm, s.max_norm / _norms(w), 1)


def _adam(s: Step, w: Tensor, g: Tensor, first: Tensor, second: Tensor) -> None:
    w -= s.lr * _adam_direction(s, w, g, first, second)


def _lamb(s: Step, w: Tensor, g: Tensor, first: Tensor, second: Tensor) -> None:
    direction = _adam_direction(s, w, g, first, second)
    w -= s.lr * _trust_ratio(_norms(w), _norms(direction)) * direction


def _lars(s: Step, w: Tensor, g: Tensor, velocity: Tensor) -> None:
    rate = s.lr * s.trust * _trust_ratio(_norms(w), _norms(g) + s.l2_decay * _norms(w))
    w -= velocity.mul_(s.beta1).add_(rate * (g + s.l2_decay * w))


def _adam_direction(s: Step, w: Tensor, g: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Advances the moments. `second` has an element for each element, or for each row."""
    squares, second = (g.square(), second) if second.ndim == 2 else (g.square().mean(1, keepdim=True), second[:, None])
    first.mul_(s.beta1).add_((1 - s.beta1) * g)
    second.mul_(s.beta2).add_((1 - s.beta2) * squares)
    spread = (second / (1 - s.beta2**s.number)).sqrt() + s.eps
    return first / (1 - s.beta1**s.number) / spread + s.decoupled_decay * w


def _norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True)


def _trust_ratio(weight_norms: Tensor, update_norms: Tensor) -> Tensor:
    return torch.where((weight_norms > 0) & (update_norms > 0), weight_norms / update_norms, 1)


RULES = {
    "SGD": Rule(_sgd, elementwise=True),
    "MomentumSGD": Rule(_momentum_sgd, ("momentum_buffer",), elementwise=True),
    "Adagrad": Rule(_adagrad, ("sum",), elementwise=True),
    "RowwiseAdagrad": Rule(_rowwise_adagrad, (), ("sum",)),
    "RowwiseAdagradMaxNorm": Rule(_rowwise_adagrad_max_norm, (), ("sum",)),
    "Adam": Rule(_adam, ("exp_avg", "exp_avg_sq"), elementwise=True),
    "PartialRowwiseAdam": Rule(_adam, ("exp_avg",), ("exp_avg_sq",)),
    "LAMB": Rule(_lamb, ("exp_avg", "exp_avg_sq")),
    "PartialRowwiseLAMB": Rule(_lamb, ("exp_avg",), ("exp_avg_sq",)),
    "LARS": Rule(_lars, ("momentum_buffer",)),
}

NORM_RULES = {1.0: "Norm1", 2.0: "Norm2", float("inf"): "NormMax"}
"""The rules of `rules.h` that measure a gradient, by the order of the norm."""
