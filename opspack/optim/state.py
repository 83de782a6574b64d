"""The optimizer state of one parameter, and the update that advances it."""

from typing import Any

import torch
from torch import Tensor

from opspack.optim.group import Group
from opspack.runtime import pages
from opspack.runtime.eager import unobserved
from opspack.tbe import cache, checkpoint, ops, prepared, residence
from opspack.tbe.gradient import RowGradient
from opspack.tbe.layout import SPEC_ATTRIBUTE, Layout
from opspack.tbe.observers import notify_observers
from opspack.tbe.parts import Contents
from opspack.tbe.records import Sorted
from opspack.tbe.reference import update_rows
from opspack.tbe.rules import RULES, Rule, Step
from opspack.transfer.host_memory import wait_for


def _as_rows(tensor: Tensor) -> Tensor:
    """A dense parameter's rows lie along its first dimension, so each element of a vector is a row."""
    return tensor.flatten(1) if tensor.ndim > 1 else tensor.reshape(-1, 1)


class LiveState(dict[str, Any]):
    """A parameter's entry in `Optimizer.state`. Kernels keep their buffers, so an assignment copies into one."""

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(self.get(key), Tensor):
            self[key].copy_(torch.as_tensor(value).detach())
        else:
            super().__setitem__(key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class State:
    """Flat buffers for the kernels: the step count and seed, the rule's states per element, then its state per row."""

    _updater: prepared.Updater | None = None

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
        self.on_host: bool = getattr(parameter, residence.HOST_ATTRIBUTE, False)
        self._cache = cache.find(parameter)  # Held, so that cached state outlives the module.
        self.buffers = [torch.tensor([0, seed], device=parameter.device)]
        for shape, on_host in zip(shapes, self._host_states(self.on_host), strict=True):
            self.buffers.append((residence.zeros if on_host else pages.zeros)(shape, dtype, parameter.device))
        if self._cache:
            per_element = 1 + len(RULES[rule].element_states)
            self._cache.hold_states(self.buffers[1:per_element], self.buffers[per_element:])

    def _host_states(self, on_host: bool) -> list[bool]:
        """Which states are in host memory. One number a row is not worth a trip over the link for each cached row."""
        rule, beside_rows = RULES[self.rule], self._cache is None or self._cache.holds_states
        return [on_host] * len(rule.element_states) + [on_host and beside_rows] * len(rule.row_states)

    def flush(self) -> None:
        if self._cache:
            self._cache.flush()

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name != "_updater"}
        return {**kept, "_cache": None, "on_host": False}  # `follow` takes the copy back to the host.

    def views(self, for_kernels: bool = False) -> dict[str, Tensor]:
        """Live views of the buffers, as `Optimizer.state` and the state dict show them: by table name, for tables."""
        rule, (counters, *buffers) = RULES[self.rule], self.buffers
        buffers = buffers if for_kernels else [residence.on_host(buffer) for buffer in buffers]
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

    def release(self) -> None:
        """Lets the host read and write the state of tables in host memory."""
        if self._cache:
            self._cache.empty()
        if self.on_host:
            wait_for(self.buffers[0].device)

    def follow(self, parameter: Tensor) -> bool:
        """Moves to where the parameter is, and tells whether it had to."""
        device, on_host = parameter.device, getattr(parameter, residence.HOST_ATTRIBUTE, False)
        self._cache = cache.find(parameter)
        if self.buffers[0].device == device and self.on_host == on_host:
            return False
        counters, *states = self.buffers
        placed = zip(states, self._host_states(on_host), strict=True)
        states = [residence.moved(state, state.dtype, device) if host else state.to(device) for state, host in placed]
        self.buffers, self.on_host = [counters.to(device), *states], on_host
        return True

    def update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        settings, limit = group.settings(parameter.device), group["max_gradient"]
        rule = "RowwiseAdagradMaxNorm" if self.rule == "RowwiseAdagrad" and group["max_norm"] else self.rule
        stochastic = group["stochastic_rounding"]
        if isinstance(grad, RowGradient) and grad._contents.dense is None and grad._contents.spec == self.spec:
            contents = grad._contents
            if limit is not None:
                contents = Contents(self.spec, [part.clamped(limit) for part in contents.parts])
            if gradient := contents.merged():
                self._update_rows(self.spec, rule, parameter, gradient, settings, stochastic)
                notify_observers(parameter, Sorted(*gradient[1:4]))
            return
        with torch.no_grad():
            grad, step = grad.to_dense(), Step.next(settings, self.buffers[0])
            grad = grad if limit is None else grad.clamp(-limit, limit)
            if self.spec is None:
                self._update_dense(RULES[rule], step, parameter, grad)
            else:
                self.release()
                self._update_tables(RULES[rule], step, Layout.of(self.spec), parameter, grad, stochastic)
                notify_observers(parameter, None)

    def _update_rows(
        self, spec: str, rule: str, weight: Tensor, gradient: list[Tensor], settings: Tensor, stochastic: bool
    ) -> None:
        if self._cache:
            self._cache.follow_outside_writes()
        if unobserved(weight, gradient[0]) and gradient[0].device == weight.device:
            self._updater = self._updater or prepared.Updater(spec)
            self._updater(weight, self.buffers, gradient, settings, rule, stochastic)
            torch._C._increment_version((weight,))
        else:
            with torch.no_grad():
                ops.update_(weight, self.buffers, gradient, settings, spec, rule, stochastic)
        if self._cache:
            self._cache.note_update()

    def _update_dense(self, rule: Rule, step: Step, parameter: Tensor, grad: Tensor) -> None:
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        states = self.buffers[1:]
        per_element = len(rule.element_states)
        w = _as_rows(parameter).to(dtype)
        rule.formula(step, w, _as_rows(grad).to(dtype), *map(_as_rows, states[:per_element]), *states[per_element:])
        if w.data_ptr() != parameter.data_ptr():
            parameter.copy_(w.view(parameter.shape))

    def _update_tables(
        self, rule: Rule, step: Step, layout: Layout, weight: Tensor, grad: Tensor, stochastic: bool
    ) -> None:
        """A dense gradient does not say which rows were looked up, so those with any gradient count as such."""
        views = self.views(for_kernels=True)
        for number, table in enumerate(layout.tables):
            stored, g = layout.view(weight, number), layout.view(grad, number)
            rows = (g != 0).any(1).nonzero()[:, 0]
            states = [views[checkpoint.key(table.name, name)] for name in rule.element_states + rule.row_states]
            counters = self.buffers[0] if stochastic else None
            update_rows(rule, step, stored, states, rows, g[rows].float(), counters, layout.first_rows[number])
