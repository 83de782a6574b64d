"""The optimizers.

In the formulas, g is a row's gradient, summed over all of its lookups. A row that was not looked up keeps its weights
and its state. All take three more arguments:

- `max_gradient`: if given, each element of the lookup's output gradient, and of a dense parameter's gradient, is
  clamped to within this of zero.
- `stochastic_rounding`: whether fp16 and bf16 tables are rounded at random, without bias, so that updates smaller than
  their precision still add up.
- `in_backward`: whether the tables are updated during `backward()`, which frees their gradient at once. It rules out
  accumulation, clipping, `GradScaler` and DDP. Dense parameters still wait for `step()`.
"""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from opspack.optim.base import RowOptimizer


class SGD(RowOptimizer):
    """`w -= lr * (g + weight_decay * w)`."""

    _rule = "SGD"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        weight_decay: float = 0.0,
        max_gradient: float | None = None,
        stochastic_rounding: bool = True,
        in_backward: bool = False,
    ) -> None:
        super().__init__(
            params,
            in_backward,
            lr=lr,
            weight_decay=weight_decay,
            max_gradient=max_gradient,
            stochastic_rounding=stochastic_rounding,
        )


class Adagrad(RowOptimizer):
    """`h = g + weight_decay * w`; `sum += h * h`; `w -= lr * h / (sqrt(sum) + eps)`."""

    _rule = "Adagrad"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        max_gradient: float | None = None,
        stochastic_rounding: bool = True,
        in_backward: bool = False,
    ) -> None:
        super().__init__(
            params,
            in_backward,
            lr=lr,
            eps=eps,
            weight_decay=weight_decay,
            max_gradient=max_gradient,
            stochastic_rounding=stochastic_rounding,
        )


class RowwiseAdagrad(RowOptimizer):
    """Adagrad with one `sum` for each row, fed the row's mean of `h * h`.

    `weight_decay` is part of `h`, as in `Adagrad`. With `decoupled_weight_decay`, `h` is `g` and the row also shrinks
    by `lr * weight_decay * w`. With `max_norm`, an updated row that is longer is scaled down to that norm.
    """

    _rule = "RowwiseAdagrad"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        max_norm: float | None = None,
        max_gradient: float | None = None,
        stochastic_rounding: bool = True,
        in_backward: bool = False,
    ) -> None:
        super().__init__(
            params,
            in_backward,
            lr=lr,
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            max_norm=max_norm,
            max_gradient=max_gradient,
            stochastic_rounding=stochastic_rounding,
        )


class Adam(RowOptimizer):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`. Bias correction counts the whole module's steps."""

    _rule = "Adam"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        max_gradient: float | None = None,
        stochastic_rounding: bool = True,
        in_backward: bool = False,
    ) -> None:
        super().__init__(
            params,
            in_backward,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=True,
            max_gradient=max_gradient,
            stochastic_rounding=stochastic_rounding,
        )


class PartialRowwiseAdam(Adam):
    """`Adam` with one second moment for each row, fed the row's mean of `g * g`."""

    _rule = "PartialRowwiseAdam"


class LAMB(Adam):
    """`Adam` whose direction `u`, weight decay included, is scaled by `|w| / |u|` in each row, or 1 if either is 0."""

    _rule = "LAMB"


class PartialRowwiseLAMB(Adam):
    """`LAMB` with the moments of `PartialRowwiseAdam`."""

    _rule = "PartialRowwiseLAMB"


class LARS(RowOptimizer):
    """`m = momentum * m + lr * eta * r * (g + weight_decay * w)`; `w -= m`.

    In each row, `r = |w| / (|g| + weight_decay * |w|)`, or 1 if either side is 0.
    """

    _rule = "LARS"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        momentum: float = 0.9,
        eta: float = 1e-3,
        weight_decay: float = 0.0,
        max_gradient: float | None = None,
        stochastic_rounding: bool = True,
        in_backward: bool = False,
    ) -> None:
        super().__init__(
            params,
            in_backward,
            lr=lr,
            momentum=momentum,
            eta=eta,
            weight_decay=weight_decay,
            max_gradient=max_gradient,
            stochastic_rounding=stochastic_rounding,
        )
