"""The optimizers.

In the formulas, g is a row's gradient, summed over all of its lookups. A row that was not looked up keeps its weights
and its state. All take four more arguments:

- `max_gradient`: if given, each element of the lookup's output gradient, and of a dense parameter's gradient, is
  clamped to within this of zero.
- `stochastic_rounding`: whether fp16 and bf16 tables are rounded at random, without bias, so that updates smaller than
  their precision still add up.
- `seed`: of that rounding. By default it is `torch.initial_seed()`.
- `in_backward`: whether the tables are updated during `backward()`, which frees their gradient at once. It rules out
  accumulation, clipping, `GradScaler` and DDP. Dense parameters still wait for `step()`.
"""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from opspack.optim.base import RowOptimizer
from opspack.optim.group import Group


class SGD(RowOptimizer):
    """`m = momentum * m + g + weight_decay * w`; `w -= lr * m`.

    A row that was not looked up does not coast, and its `m` does not decay. Without momentum there is no state.
    """

    _rule = "SGD"
    _optional = ("momentum",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        max_gradient: float | None = None,
        stochastic_rounding: bool = True,
        in_backward: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__(
            params,
            in_backward,
            seed,
            lr=lr,
            momentum=momentum,
            weight_decay=weight_decay,
            max_gradient=max_gradient,
            stochastic_rounding=stochastic_rounding,
        )

    def _rule_for(self, group: Group) -> str:
        return "MomentumSGD" if self.defaults.get("momentum") or group.get("momentum") else "SGD"

    def _refuse_ignored(self, group: Group) -> None:
        super()._refuse_ignored(group)
        if group.get("momentum") and any(self._states[p].rule == "SGD" for p in group["params"] if p in self._states):
            raise NotImplementedError(
                f"a parameter group now has momentum={group['momentum']!r}, but it was made without, and so has no "
                "state for it; make the optimizer with a momentum above 0, which may then be changed"
            )


class Adagrad(RowOptimizer):
    """`h = g + weight_decay * w`; `sum += h * h`; `w -= lr * h / (sqrt(sum) + eps)`.

    `sum` starts at `initial_accumulator_value`.
    """

    _rule = "Adagrad"
    _optional = ("initial_accumulator_value",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        eps: float = 1e-10,
        initial_accumulator_value: float = 0.0,
        weight_decay: float = 0.0,
        max_gradient: float | None = None,
        stochastic_rounding: bool = True,
        in_backward: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__(
            params,
            in_backward,
            seed,
            lr=lr,
            eps=eps,
            initial_accumulator_value=initial_accumulator_value,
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
    _optional = ("initial_accumulator_value",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        eps: float = 1e-8,
        initial_accumulator_value: float = 0.0,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        max_norm: float | None = None,
        max_gradient: float | None = None,
        stochastic_rounding: bool = True,
        in_backward: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__(
            params,
            in_backward,
            seed,
            lr=lr,
            eps=eps,
            initial_accumulator_value=initial_accumulator_value,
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
        seed: int | None = None,
    ) -> None:
        super().__init__(
            params,
            in_backward,
            seed,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=True,
            max_gradient=max_gradient,
            stochastic_rounding=stochastic_rounding,
        )


class AdamW(Adam):
    """`Adam` under torch's name for it, and with torch's default for `weight_decay`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_gradient: float | None = None,
        stochastic_rounding: bool = True,
        in_backward: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            max_gradient=max_gradient,
            stochastic_rounding=stochastic_rounding,
            in_backward=in_backward,
            seed=seed,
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
        seed: int | None = None,
    ) -> None:
        super().__init__(
            params,
            in_backward,
            seed,
            lr=lr,
            momentum=momentum,
            eta=eta,
            weight_decay=weight_decay,
            max_gradient=max_gradient,
            stochastic_rounding=stochastic_rounding,
        )
