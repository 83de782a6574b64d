"""Builds the opspack optimizer that does what one of FBGEMM's fused optimizers does."""

import warnings
from typing import Any, NamedTuple

from torch import Tensor

from opspack import optim
from opspack.compat.enums import EmbOptimType, WeightDecayMode
from opspack.compat.unsupported import refuse
from opspack.optim.base import RowOptimizer


class OptimizerArgs(NamedTuple):
    stochastic_rounding: bool
    gradient_clipping: bool
    max_gradient: float
    max_norm: float
    eps: float
    beta1: float
    beta2: float
    weight_decay: float
    weight_decay_mode: int
    eta: float
    momentum: float


_CLASSES: dict[EmbOptimType, Any] = {
    EmbOptimType.EXACT_SGD: optim.SGD,
    EmbOptimType.EXACT_ADAGRAD: optim.Adagrad,
    EmbOptimType.EXACT_ROWWISE_ADAGRAD: optim.RowwiseAdagrad,
    EmbOptimType.ADAM: optim.Adam,
    EmbOptimType.PARTIAL_ROWWISE_ADAM: optim.PartialRowwiseAdam,
    EmbOptimType.LAMB: optim.LAMB,
    EmbOptimType.PARTIAL_ROWWISE_LAMB: optim.PartialRowwiseLAMB,
    EmbOptimType.LARS_SGD: optim.LARS,
}


def check(kind: EmbOptimType, args: OptimizerArgs) -> None:
    """Raises for what opspack lacks, and warns of what FBGEMM takes but does not act on."""
    if kind not in _CLASSES:
        refuse(f"optimizer={kind!r}", f"use one of {', '.join(known.name for known in _CLASSES)}")
    mode, used = check_mode(args), options(kind, args)
    for name in "weight_decay", "max_norm":
        if getattr(args, name) and not used.get(name):
            message = f"{name}={getattr(args, name)} has no effect with {kind.name} and weight_decay_mode={mode.name}"
            warnings.warn(f"{message}, here as in FBGEMM", stacklevel=4)


def check_mode(args: OptimizerArgs) -> WeightDecayMode:
    mode = WeightDecayMode(args.weight_decay_mode)
    if mode > WeightDecayMode.DECOUPLE:
        refuse(f"weight_decay_mode={mode!r}", "use NONE, L2 or DECOUPLE")
    return mode


def counts_steps(kind: EmbOptimType) -> bool:
    return issubclass(_CLASSES[kind], optim.Adam)


def options(kind: EmbOptimType, args: OptimizerArgs) -> dict[str, Any]:
    """The options of the parameter group, but for the learning rate."""
    chosen: dict[str, Any] = {
        "max_gradient": args.max_gradient if args.gradient_clipping else None,
        "stochastic_rounding": args.stochastic_rounding,
    }
    if counts_steps(kind):
        chosen.update(betas=(args.beta1, args.beta2), eps=args.eps, weight_decay=args.weight_decay)
    elif kind == EmbOptimType.LARS_SGD:
        chosen.update(momentum=args.momentum, eta=args.eta, weight_decay=args.weight_decay)
    elif kind == EmbOptimType.EXACT_ADAGRAD:
        chosen.update(eps=args.eps)
    elif kind == EmbOptimType.EXACT_ROWWISE_ADAGRAD:
        chosen.update(
            eps=args.eps,
            weight_decay=0.0 if args.weight_decay_mode == WeightDecayMode.NONE else args.weight_decay,
            decoupled_weight_decay=args.weight_decay_mode == WeightDecayMode.DECOUPLE,
            max_norm=args.max_norm or None,
        )
    return chosen


def build(kind: EmbOptimType, args: OptimizerArgs, weight: Tensor, lr: float) -> RowOptimizer:
    return _CLASSES[kind]([weight], lr=lr, in_backward=True, **options(kind, args))
