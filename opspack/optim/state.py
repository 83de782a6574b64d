"""The optimizer state of one parameter, and the update that advances it."""

import torch
from torch import Tensor

from opspack.meta import tbe as meta
from opspack.runtime.eager import unobserved
from opspack.tbe import checkpoint, ops
from opspack.tbe.gradient import RowGradient
from opspack.tbe.layout import Layout
from opspack.tbe.module import SPEC_ATTRIBUTE, notify_observers
from opspack.tbe.records import Sorted
from opspack.tbe.reference import update_rows
from opspack.tbe.rules import RULES, Step


def _as_rows(tensor: Tensor) -> Tensor:
    """A dense parameter's rows lie along its first dimension, so each element of a vector is a row."""
    return tensor.flatten(1) if tensor.ndim > 1 else tensor.reshape(-1, 1)


class State:
    """Flat buffers for the kernels: the step count and seed, the rule's states per element, then its state per row."""

    def __init__(self, parameter: Tensor, rule: str, seed: int) -> None:
        self.rule = rule
        self.spec: str | None = getattr(parameter, SPEC_ATTRIBUTE, None)
        if not parameter.is_floating_point():
            raise TypeError(
                f"params must be real floating-point tensors, got {parameter.dtype}; use torch.optim for it"
            )
        rows = Layout.of(self.spec).total_rows if self.spec else len(_as_rows(parameter))
        shapes = [parameter.shape] * len(RULES[rule].element_states) + [(rows,)] * len(RULES[rule].row_states)
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        self.buffers = [
            torch.tensor([0, seed], device=parameter.device),
            *(torch.zeros(shape, dtype=dtype, device=parameter.device) for shape in shapes),
        ]

    def views(self) -> dict[str, Tensor]:
        """Live views of the buffers, as `Optimizer.state` and the state dict show them: by table name, for tables."""
        rule, (counters, *buffers) = RULES[self.rule], self.buffers
        views = {"step": counters[0]}
        named = zip(rule.element_states + rule.row_states, buffers, strict=True)
        if self.spec is None:
            return views | dict(named)
        views["seed"] = counters[1]
        layout = Layout.of(self.spec)
        for name, flat in named:
            pieces = layout.split_rows(flat) if name in rule.row_states else layout.split(flat)
            views |= {checkpoint.key(table.name, name): view for table, view in zip(layout.tables, pieces, strict=True)}
        return views

    def follow(self, parameter: Tensor) -> bool:
        """Moves to the parameter's device, and tells whether it had to."""
        if self.buffers[0].device == parameter.device:
            return False
        self.buffers = [buffer.to(parameter.device) for buffer in self.buffers]
        return True

    def update(self, parameter: Tensor, grad: Tensor, settings: Tensor, stochastic: bool) -> None:
        if isinstance(grad, RowGradient) and grad._contents.dense is None and grad._contents.spec == self.spec:
            if gradient := grad._contents.merged():
                self._update_rows(self.spec, parameter, gradient, settings, stochastic)
                notify_observers(parameter, Sorted(*gradient[1:4]))
            return
        grad, step = grad.to_dense(), Step.next(settings, self.buffers[0])
        if self.spec is None:
            self._update_dense(step, parameter, grad)
        else:
            self._update_tables(step, Layout.of(self.spec), parameter, grad, stochastic)
            notify_observers(parameter, None)

    def _update_rows(
        self, spec: str, weight: Tensor, gradient: list[Tensor], settings: Tensor, stochastic: bool
    ) -> None:
        if not unobserved(weight, gradient[0]) or gradient[0].device != weight.device:
            ops.update_(weight, self.buffers, gradient, settings, spec, self.rule, stochastic)
            return
        meta.check_weight(weight, Layout.of(spec))  # The rest is our own making.
        ops.run_update(weight, self.buffers, gradient, settings, spec, self.rule, stochastic)
        torch.autograd.graph.increment_version(weight)

    def _update_dense(self, step: Step, parameter: Tensor, grad: Tensor) -> None:
        rule, dtype = RULES[self.rule], torch.promote_types(parameter.dtype, torch.float32)
        states = self.buffers[1:]
        per_element = len(rule.element_states)
        w = _as_rows(parameter).to(dtype)
        rule.formula(step, w, _as_rows(grad).to(dtype), *map(_as_rows, states[:per_element]), *states[per_element:])
        if w.data_ptr() != parameter.data_ptr():
            parameter.copy_(w.view(parameter.shape))

    def _update_tables(self, step: Step, layout: Layout, weight: Tensor, grad: Tensor, stochastic: bool) -> None:
        """A dense gradient does not say which rows were looked up, so those with any gradient count as such."""
        rule, views = RULES[self.rule], self.views()
        for number, table in enumerate(layout.tables):
            stored, g = layout.view(weight, number), layout.view(grad, number)
            rows = (g != 0).any(1).nonzero()[:, 0]
            states = [views[checkpoint.key(table.name, name)] for name in rule.element_states + rule.row_states]
            counters = self.buffers[0] if stochastic else None
            update_rows(rule, step, stored, states, rows, g[rows].float(), counters, layout.first_rows[number])
