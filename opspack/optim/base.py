"""What the optimizers share: stepping, and updating in backward."""

import contextlib
import functools
import gc
import math
import numbers
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from opspack.optim import checkpoint, dense, scaling
from opspack.optim.dynamic import state_for
from opspack.optim.group import Group, check_options, refuse_stock_options
from opspack.optim.kernels import Options
from opspack.optim.scaling import UNSCALED, Scale
from opspack.optim.state import State
from opspack.runtime import faults, interrupts, private
from opspack.runtime.eager import unobserved
from opspack.runtime.private import outside_dynamo
from opspack.tbe.base import IN_BACKWARD_HOOKS
from opspack.tbe.checkpoint import refuse_view_among, refuse_views
from opspack.tbe.gradient import fit_half_tables
from opspack.tbe.host.placement import HOST_ATTRIBUTE
from opspack.tbe.parts import CLAMPED
from opspack.tbe.table_options import keep_table_options

_OWN_HOOKS = {id(refuse_views), id(fit_half_tables), id(keep_table_options)}  # Only stock optimizers need these.


def is_hooked(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a program's hooks run around its step."""
    return not _OWN_HOOKS.issuperset(map(id, private.step_hooks(optimizer)))


class RowOptimizer(torch.optim.Optimizer):
    """Applies the rule `_rule` of `opspack.tbe.rules` to tables and to dense parameters, in fused kernels."""

    _rule: ClassVar[str]
    _optional: ClassVar[tuple[str, ...]] = ()
    """Options that are left out of the groups if they are 0, so that older checkpoints fit key for key."""
    _seed: int | None = None

    def __init__(self, params: ParamsT, in_backward: bool, seed: int | None = None, **defaults: Any) -> None:
        check_options(defaults)
        if seed is not None and (isinstance(seed, bool) or not isinstance(seed, numbers.Integral)):
            raise TypeError(f"seed must be an integer, or None for torch.initial_seed(), got {seed!r}")
        defaults = {name: value for name, value in defaults.items() if name not in self._optional or value}
        self._in_backward, self._seed = in_backward, None if seed is None else int(seed)
        self._states: dict[Tensor, State] = {}
        super().__init__(params, {**defaults, "format_version": checkpoint.FORMAT_VERSION})

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If true, GradScaler leaves unscaling to `step`. That is also how `in_backward` learns that it must refuse.

        A hook, or a subclass's own `step`, would see gradients that are still scaled, so then the scaler does the work.
        """
        alone = type(self).step is RowOptimizer.step and not is_hooked(self)
        return self._in_backward or (alone and scaling.is_asked_by_scaler())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """State is made at once, so that a step allocates nothing lasting and can be captured with no warm-up."""
        super().add_param_group(param_group)
        group = Group(self.param_groups.pop())
        self._check(group)
        self._add_states(group, group["params"])
        self.param_groups.append(group)
        self._connect(group, group["params"])

    def _check(self, group: Group) -> None:
        check_options(group)
        self._refuse_ignored(group)

    def _refuse_ignored(self, group: Group) -> None:
        """Raises for an option of the group that would have no effect."""
        refuse_stock_options(group, (*self.defaults, *self._optional), type(self).__name__)

    def _rule_for(self, group: Group) -> str:
        """The rule, and so the state, that a new parameter of the group gets."""
        return self._rule

    def _add_states(self, group: Group, parameters: list[Tensor]) -> None:
        refuse_view_among(parameters)
        # torch's seed is read without drawing from it, so that making an optimizer shifts no other random value.
        first_seed = (torch.initial_seed() if self._seed is None else self._seed) + (len(self._states) << 32)
        new = enumerate((parameter for parameter in parameters if parameter not in self._states), first_seed)
        rule, initial = self._rule_for(group), float(group.get("initial_accumulator_value", 0))
        with torch.inference_mode(False):
            self._states |= {parameter: state_for(parameter, rule, seed % 2**63, initial) for seed, parameter in new}

    def _connect(self, group: Group, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if parameter not in self.state:  # Or the next step takes over what a program has put there.
                self.state[parameter] = self._states[parameter].live()
            group.settings(parameter.device)
            if self._states[parameter].spec is None:
                continue
            if earlier := IN_BACKWARD_HOOKS.pop(parameter, None):  # The newest optimizer of some tables has them.
                earlier.remove()
            if self._in_backward and parameter.requires_grad:
                # The hook must not keep the optimizer alive: torch's hooks hide cycles from the GC.
                hook = functools.partial(_update_in_backward, weakref.ref(self))
                IN_BACKWARD_HOOKS[parameter] = parameter.register_post_accumulate_grad_hook(hook)
        self._note_limits(group)

    def _note_limits(self, group: Group) -> None:
        for state in map(self._states.__getitem__, group["params"]):
            if state.spec is not None and group["max_gradient"] is not None:
                CLAMPED[state] = state.spec

    def _follow(self) -> None:
        """Takes over what a program has done to `param_groups` and `state` by hand."""
        for number, group in enumerate(self.param_groups):
            if type(group) is not Group:
                group = self.param_groups[number] = Group(group)
            group.follow()
            if added := [parameter for parameter in group["params"] if parameter not in self._states]:
                self._add_states(group, added)
                self._connect(group, added)
            if not group.checked:
                self._refuse_ignored(group)
                self._note_limits(group)
                group.checked = True
            for parameter in group["params"]:
                state, entry = self._states[parameter], self.state.get(parameter)
                if not state.is_shown_by(entry):
                    state.take_over(entry or {})
                    self.state[parameter] = state.live(entry)

    def _prepare(self, due: list[tuple[Tensor, Any]], scale: Scale = UNSCALED) -> list[Callable[[], None]]:
        """Does all of a step that may raise, and returns the rest, which alone changes anything."""
        updates, groups, batches, grads = [], {}, defaultdict(list), []
        for parameter, group in due:
            state, grad = self._states[parameter], parameter.grad
            if state.follow(parameter):
                self.state[parameter] = state.live(self.state[parameter])
            assert grad is not None
            grads.append(grad)
            if state.spec is None:
                groups[id(group)] = group
                batches[id(group), parameter.device, state.rule_in(group)].append(state.prepare_dense(parameter, grad))
            else:
                updates.append(state.prepare(parameter, grad, group, scale.to(parameter.device)))
        for (key, device, rule), parameters in batches.items():
            limit = float(groups[key]["max_gradient"] or math.inf)
            options = Options(groups[key].settings(device), *scale.to(device), rule, limit)
            updates.append(functools.partial(dense.update, parameters, options))
        return updates if scale.factor is None else [*updates, functools.partial(scale.unscale_, grads)]

    def _update(self, due: list[tuple[Tensor, Any]], scale: Scale = UNSCALED, frees: bool = False) -> None:
        """If it raises, no parameter has changed, and it can be called again. Ctrl-C takes effect as it ends."""
        with faults.postponed():
            updates = self._prepare(due, scale)
            with interrupts.Deferred():
                for update in updates:
                    update()
                for parameter, _ in due if frees else ():
                    parameter.grad = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient, and returns the result of `closure` if there is one."""
        return self._step(closure) if unobserved() and not is_hooked(self) else self._wrapped_step(closure)

    # torch's wrapper for hooks and the profiler takes longer than a small update, so `step` adds it only when needed.
    step.hooked = True  # type: ignore[attr-defined]

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not (set_to_none and unobserved()):
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with scaling.ForgottenOnError(self):
            faults.poll_before_step()
            self._update(self._due(), Scale.of(self))
        return loss

    def _rehearse(self) -> None:
        """Raises what a step would, and changes nothing."""
        self._prepare(self._due())

    def _due(self) -> list[tuple[Tensor, Any]]:
        self._follow()
        due = [(p, group) for group in self.param_groups for p in group["params"] if p.grad is not None]
        if self._in_backward:
            self._refuse_misuse([parameter for parameter, _ in due])
        return due

    # A table's step is already two fused kernels, and tracing would specialise on the rate.
    _wrapped_step = private.disable_dynamo(torch.optim.Optimizer.profile_hook_step(_step))

    def _refuse_misuse(self, due: list[Tensor]) -> None:
        if hasattr(self, "found_inf"):
            raise RuntimeError(
                "in_backward=True updates the tables before GradScaler can unscale their gradients; "
                "use in_backward=False with a GradScaler"
            )
        if any(parameter in IN_BACKWARD_HOOKS for parameter in due):
            raise RuntimeError(
                "in_backward=True has updated the tables, but something, such as DistributedDataParallel, gave them "
                "another gradient after that; use in_backward=False, or keep the TableBatchedEmbedding out of DDP"
            )

    def _before_replay(self) -> tuple[str, ...]:
        """Does the Python side of a captured step. The graph serves only while the result stays the same."""
        self._follow()
        return tuple(group.before_replay(self.defaults) for group in self.param_groups)  # type: ignore[attr-defined]

    def state_dict(self) -> dict[str, Any]:
        self._follow()
        return checkpoint.save(self, self._states)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies into the existing state, by table name, or raises and changes nothing."""
        with self._loading(state_dict):
            pass

    @contextlib.contextmanager
    def _loading(self, state_dict: dict[str, Any]) -> Iterator[None]:
        """Checks as the block starts, and loads as it ends."""
        self._follow()
        with checkpoint.hooked(self, state_dict) as saved, checkpoint.loading(self, self._states, saved):
            yield

    def __getstate__(self) -> dict[str, Any]:
        self._follow()
        for state in self._states.values():
            state.flush()  # Before the parameters are copied.
        return {name: getattr(self, name) for name in ("defaults", "param_groups", "_states", "_in_backward", "_seed")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Programs also call it with a new `state` alone, to reset an optimizer."""
        super().__setstate__({"state": getattr(self, "state", defaultdict(dict)), **state})
        for parameter, own in state.get("_states", {}).items():
            if getattr(parameter, HOST_ATTRIBUTE, False):  # Now, since its first step may be in a CUDA graph.
                own.follow(parameter)
                own.join_cache()
        for group in self.param_groups if "_states" in state else ():
            self._connect(group, group["params"])  # type: ignore[arg-type]


def _groups_with(optimizer: torch.optim.Optimizer, weight: Tensor) -> list[dict[str, Any]]:
    return [group for group in getattr(optimizer, "param_groups", ()) if any(p is weight for p in group["params"])]


@outside_dynamo
def _update_in_backward(owner: "weakref.ref[RowOptimizer]", weight: Tensor) -> None:
    if (optimizer := owner()) is not None:
        optimizer._follow()
        optimizer._update([(weight, group) for group in _groups_with(optimizer, weight)], frees=True)
    # A stock optimizer tells no one that it has taken the tables over. This search runs once.
    elif any(issubclass(type(o), torch.optim.Optimizer) and _groups_with(o, weight) for o in gc.get_objects()):
        IN_BACKWARD_HOOKS.pop(weight).remove()
    else:
        raise RuntimeError("the in_backward=True optimizer of these tables was deleted; keep it alive, or make another")
