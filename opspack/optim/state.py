"""The optimizer state of one parameter, and the update that advances it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opspack.meta import tbe as meta
from opspack.optim.group import Group
from opspack.optim.kernels import Entry, Parameter, entry_for, row_count
from opspack.optim.scaling import Scale
from opspack.runtime import graphs, pages
from opspack.tbe import checkpoint, observers, ops
from opspack.tbe.gradient import RowGradient
from opspack.tbe.host import placement, row_cache
from opspack.tbe.kernels.records import Sorted
from opspack.tbe.kernels.reference import update_rows
from opspack.tbe.layout import SPEC_ATTRIBUTE, Layout
from opspack.tbe.parts import Sum
from opspack.tbe.rules import RULES, Rule, Step
from opspack.transfer.host_memory import wait_for


def _fits(value: Any, view: Tensor) -> bool:
    """Whether it broadcasts. If not, it may be meant for another parameter, which is to get the entry."""
    sizes = zip(reversed(getattr(value, "shape", ())), reversed(view.shape), strict=False)
    return all(size in (1, own) for size, own in sizes)


class LiveState(dict[str, Any]):
    """A parameter's entry in `Optimizer.state`. Kernels keep their buffers, so an assignment copies into one.

    The entries of tables in host memory are settled as they are read, since the reader may write to them.
    """

    owner: "State | None" = None
    buffered: frozenset[str] = frozenset()  # The other keys are a program's own.

    def _settle(self) -> None:
        if self.owner is not None and self.owner.on_host:
            self.owner.release()

    def __getitem__(self, key: str) -> Any:
        if key != "step":
            self._settle()
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> Any:
        self._settle()
        return super().items()

    def values(self) -> Any:
        self._settle()
        return super().values()

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self.buffered and isinstance(view := self.get(key), Tensor) and _fits(value, view):
            view.copy_(torch.as_tensor(value).detach())
        else:
            super().__setitem__(key, value)
            self.buffered -= {key}
            self.owner = None  # So the next step looks at it.

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)


class State:
    """Flat buffers for the kernels: the step count and seed, the rule's states per element, then its state per row."""

    _entries = 0  # How many its `LiveState` has, unless a program has removed some.
    _entry: Entry | None = None  # Of a dense parameter.
    _entry_key: tuple[Any, ...] = ()  # What it was made from.
    _initial = 0.0  # What its states start from.

    def __init__(self, parameter: Tensor, rule: str, seed: int, initial: float) -> None:
        self.rule, self._initial = rule, initial
        self.spec: str | None = getattr(parameter, SPEC_ATTRIBUTE, None)
        if not parameter.is_floating_point():
            raise TypeError(
                f"params must be real floating-point tensors, got {parameter.dtype}; use torch.optim for it"
            )
        rows = Layout.of(self.spec).trained_rows if self.spec else row_count(parameter)
        elements = (Layout.of(self.spec).trained_numel,) if self.spec else parameter.shape
        shapes = [elements] * len(RULES[rule].element_states) + [(rows,)] * len(RULES[rule].row_states)
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        self.on_host: bool = getattr(parameter, placement.HOST_ATTRIBUTE, False)
        self._cache = row_cache.find(parameter)  # Held, so that cached state outlives the module.
        self.buffers = [torch.tensor([0, seed], device=parameter.device)]
        for shape, on_host in zip(shapes, self._host_states(self.on_host), strict=True):
            self.buffers.append((placement.zeros if on_host else pages.zeros)(shape, dtype, parameter.device))
            if initial:
                self.buffers[-1].fill_(initial)
        self.join_cache()

    def join_cache(self) -> None:
        """Has the tables' row cache, if they have one, keep these states beside its rows."""
        if self._cache:
            per_element = 1 + len(RULES[self.rule].element_states)
            self._cache.hold_states(self.buffers[1:per_element], self.buffers[per_element:])

    def _host_states(self, on_host: bool) -> list[bool]:
        """Which states are in host memory. One number a row is not worth a trip over the link for each cached row."""
        rule, beside_rows = RULES[self.rule], self._cache is None or self._cache.holds_states
        return [on_host] * len(rule.element_states) + [on_host and beside_rows] * len(rule.row_states)

    def flush(self) -> None:
        if self._cache:
            self._cache.flush()

    def __getstate__(self) -> dict[str, Any]:
        # `follow` takes the copy back to the host.
        return {**vars(self), "_cache": None, "on_host": False, "_entry": None, "_entry_key": ()}

    def views(self, for_kernels: bool = False) -> dict[str, Tensor]:
        """Live views of the buffers, as `Optimizer.state` and the state dict show them: by table name, for tables."""
        rule, (counters, *buffers) = RULES[self.rule], self.buffers
        buffers = buffers if for_kernels else [placement.on_host(buffer) for buffer in buffers]
        views = {"step": counters[0]}
        named = zip(rule.element_states + rule.row_states, buffers, strict=True)
        if self.spec is None:
            return views | dict(named)
        views["seed"] = counters[1]
        layout = Layout.of(self.spec)
        for name, flat in named:
            pieces = layout.split_rows(flat) if name in rule.row_states else None
            for number in layout.trained:
                view = layout.view(flat, number) if pieces is None else pieces[number]
                views[checkpoint.key(layout.tables[number].name, name)] = view
        return views

    def live(self, entry: dict[str, Any] | None = None) -> LiveState:
        """A new entry for `Optimizer.state`, with what else a program has put in `entry`."""
        live = LiveState({**(entry or {}), **(views := self.views())})
        live.owner, live.buffered, self._entries = self, frozenset(views), len(live)
        return live

    def is_shown_by(self, entry: dict[str, Any] | None) -> bool:
        return type(entry) is LiveState and entry.owner is self and len(entry) == self._entries

    def take_over(self, entry: dict[str, Any]) -> None:
        """Becomes what a program has put in `Optimizer.state`. As in torch, what it has removed starts afresh."""
        self.release()
        views = self.views()
        given = {name: torch.as_tensor(entry[name]).detach() for name in views if name in entry}
        for name, value in given.items():
            if problem := checkpoint.shape_problem(f"optimizer.state[...][{name!r}]", value, views[name].shape):
                raise ValueError(problem)
        if entry and not given.keys() - {"step"} and len(views) > 1 + (self.spec is not None):
            raise ValueError(
                f"optimizer.state has an entry with the keys {list(entry)}; use {list(views)}, or none to reset it"
            )
        for name, view in views.items():
            if name in given:
                view.copy_(given[name])
            elif name != "seed":
                view.fill_(0 if name == "step" else self._initial)

    def release(self) -> None:
        """Lets the host read and write the state of tables in host memory."""
        if self._cache:
            self._cache.empty()
        if self.on_host:
            wait_for(self.buffers[0].device)

    def follow(self, parameter: Tensor) -> bool:
        """Moves to where the parameter is, and tells whether it had to."""
        device, on_host = parameter.device, getattr(parameter, placement.HOST_ATTRIBUTE, False)
        if (rows := row_cache.find(parameter)) is not self._cache:
            self.flush()  # The old cache may hold the newest state.
            self._cache = rows
        if self.buffers[0].device == device and self.on_host == on_host:
            return False
        if graphs.capture_id(device):
            raise RuntimeError(
                "a parameter has moved since its optimizer was made or copied, and a CUDA graph cannot move its state; "
                "call optimizer.step() once before the capture"
            )
        counters, *states = self.buffers
        placed = zip(states, self._host_states(on_host), strict=True)
        states = [placement.moved(state, state.dtype, device) if host else state.to(device) for state, host in placed]
        self.buffers, self.on_host = [counters.to(device), *states], on_host
        return True

    def rule_in(self, group: Group) -> str:
        return "RowwiseAdagradMaxNorm" if self.rule == "RowwiseAdagrad" and group["max_norm"] else self.rule

    def prepare_dense(self, parameter: Tensor, grad: Tensor) -> Parameter:
        """Checks a parameter that holds no tables, and returns what its step needs."""
        if type(grad) is not Tensor or grad.layout is not torch.strided or grad.is_neg():
            if isinstance(grad, RowGradient) and not RULES[self.rule].elementwise:
                raise NotImplementedError(
                    f"{self.rule} took this parameter for a plain vector, but it holds tables, whose rows it would "
                    "miss; assign it to the module's weight, and make the optimizer afterwards"
                )
            grad = grad.to_dense().resolve_neg()
        shape, device = parameter.shape, parameter.device
        if (key := (shape, device, *map(Tensor.data_ptr, self.buffers))) != self._entry_key:
            self._check_shape(parameter)
            self._entry, self._entry_key = entry_for(parameter, self.buffers, self.rule), key
        if grad.shape != shape or grad.device != device:
            raise ValueError(
                f"a parameter of shape {list(shape)} on {device} has a gradient of shape {list(grad.shape)} on "
                f"{grad.device}; call zero_grad() after changing a parameter's data"
            )
        return Parameter(parameter, grad.contiguous(), self.buffers, self._entry)

    def prepare(self, parameter: Tensor, grad: Tensor, group: Group, scale: Scale) -> Callable[[], None]:
        """Does all of a step on tables that may raise, and returns the rest, which alone changes anything."""
        assert self.spec is not None
        settings, limit = group.settings(parameter.device), group["max_gradient"]
        rule, stochastic = self.rule_in(group), group["stochastic_rounding"]
        layout, touched = Layout.of(self.spec), None
        meta.check_weight(parameter, layout)
        self.join_cache()
        if isinstance(grad, RowGradient) and grad._contents.spec == self.spec:
            total = grad._contents.read()
            if total.dense is None:
                if scale.factor is not None:
                    total = Sum(self.spec, total.device, total.parts).scale_(scale.factor)
                if limit is not None:
                    total = Sum(self.spec, total.device, [part.clamped(limit) for part in total.parts])
                return partial(
                    self._update_rows, layout, rule, parameter, total.merged(), settings, stochastic, scale.skip
                )
            grad, touched = total.dense, total.touched
        if touched is not None and limit is not None:
            raise NotImplementedError(
                f"max_gradient={limit} was set after the gradient's lookups had been summed; call zero_grad() first"
            )
        if graphs.capture_id(parameter.device):
            raise NotImplementedError(
                "a CUDA graph cannot capture opspack.optim's step on tables whose gradient is dense, as DDP or a "
                "regulariser makes it, since finding its rows waits for the GPU; call step() outside the graph"
            )
        if scale.skip is not None and scale.skip:
            return lambda: None
        adjust = partial(_adjusted, scale.factor, limit)
        return partial(
            self._update_tables, RULES[rule], settings, layout, parameter, grad.to_dense(), adjust, touched, stochastic
        )

    def _check_shape(self, parameter: Tensor) -> None:
        if len(self.buffers) == 1:
            return
        made_for = self.buffers[1].shape
        if made_for != (parameter.shape if RULES[self.rule].element_states else (row_count(parameter),)):
            raise ValueError(
                f"a parameter now has the shape {list(parameter.shape)}, but its optimizer state has {list(made_for)}; "
                "put a new Parameter in its place in param_groups, or make the optimizer again"
            )

    def _update_rows(
        self,
        layout: Layout,
        rule: str,
        weight: Tensor,
        gradient: list[Tensor] | None,
        settings: Tensor,
        stochastic: bool,
        skip: Tensor | None,
    ) -> None:
        if gradient is None:  # A gradient of zeros is a step too.
            self.buffers[0][0].add_(1)
        else:
            if skip is not None:  # Every table then has no entries.
                gradient = [*gradient[:3], gradient[3].masked_fill(skip, 0), *gradient[4:]]
            with observers.updating(weight, Sorted(*gradient[1:4])):
                ops.update_(weight.detach(), self.buffers, gradient, settings, layout.spec, rule, stochastic)
        if skip is not None:
            self.buffers[0][0].add_(skip, alpha=-1)

    @torch.no_grad()
    def _update_tables(
        self,
        rule: Rule,
        settings: Tensor,
        layout: Layout,
        weight: Tensor,
        grad: Tensor,
        adjust: Callable[[Tensor], Tensor],
        touched: Tensor | None,
        stochastic: bool,
    ) -> None:
        """Without `touched`, the rows with any gradient count as looked up."""
        with observers.updating(weight, None):
            self.release()
            step, views = Step.next(settings, self.buffers[0]), self.views(for_kernels=True)
            # Replicas share a dense gradient but perhaps not a seed, and must round alike.
            counters = torch.stack([step.number, step.number * 0]) if touched is None else self.buffers[0]
            flags = None if touched is None else layout.split_rows(touched)
            for number in layout.trained:
                table = layout.tables[number]
                stored, g = layout.view(weight, number), layout.view(grad, number)
                rows = ((g != 0).any(1) if flags is None else flags[number]).nonzero()[:, 0]
                states = [views[checkpoint.key(table.name, name)] for name in rule.element_states + rule.row_states]
                noise = counters if stochastic else None
                own = step._replace(lr=step.lr * table.lr_scale)
                update_rows(rule, own, stored, states, rows, adjust(g[rows]), noise, layout.first_rows[number])


def _adjusted(factor: Tensor | None, limit: float | None, rows: Tensor) -> Tensor:
    rows = rows.float() if factor is None else rows.float() * factor
    return rows if limit is None else rows.clamp(-limit, limit)
