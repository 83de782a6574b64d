"""What the optimizers share: stepping, and updating in backward."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from opspack.optim import checkpoint
from opspack.optim.group import Group, check_options
from opspack.optim.state import LiveState, State
from opspack.runtime import faults
from opspack.runtime.eager import unobserved
from opspack.tbe.module import IN_BACKWARD_HOOKS

_GLOBAL_HOOKS = _global_optimizer_pre_hooks, _global_optimizer_post_hooks


class RowOptimizer(torch.optim.Optimizer):
    """Applies the rule `_rule` of `opspack.tbe.rules` to tables, in fused kernels, and to dense parameters."""

    _rule: ClassVar[str]

    def __init__(self, params: ParamsT, in_backward: bool, **defaults: Any) -> None:
        check_options(defaults)
        self._in_backward = in_backward
        self._states: dict[Tensor, State] = {}
        super().__init__(params, {**defaults, "format_version": checkpoint.FORMAT_VERSION})

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If true, GradScaler leaves unscaling to `step`, and that is how `step` learns that it must refuse."""
        return self._in_backward

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """State is made at once, so that a step allocates nothing lasting and can be captured with no warm-up."""
        super().add_param_group(param_group)
        group = Group(self.param_groups.pop())
        check_options(group)
        # The seed comes from torch's without drawing from it, so that making an optimizer shifts no other random value.
        seeds = enumerate(group["params"], torch.initial_seed() + (len(self._states) << 32))
        self._states |= {parameter: State(parameter, self._rule, seed % 2**63) for seed, parameter in seeds}
        self.param_groups.append(group)
        self._connect(group)

    def _connect(self, group: Group) -> None:
        for parameter in group["params"]:
            self.state[parameter] = LiveState(self._states[parameter].views())
            group.settings(parameter.device)
            if self._states[parameter].spec is None:
                continue
            if earlier := IN_BACKWARD_HOOKS.pop(parameter, None):  # The newest optimizer of some tables has them.
                earlier.remove()
            if self._in_backward and parameter.requires_grad:
                IN_BACKWARD_HOOKS[parameter] = self._hook(parameter, group)

    def _hook(self, parameter: Tensor, group: Group) -> Any:
        """The hook ends with the optimizer, which it must not keep alive: torch's hooks hide cycles from the GC."""
        owner, own_group = weakref.ref(self), weakref.ref(group)

        def update(weight: Tensor) -> None:
            optimizer, group = owner(), own_group()
            if optimizer is None or group is None:
                raise RuntimeError(
                    "the in_backward=True optimizer of these tables was deleted; keep it alive, or make another"
                )
            optimizer._update(weight, group)
            weight.grad = None

        return parameter.register_post_accumulate_grad_hook(update)

    def _update(self, parameter: Tensor, group: Group) -> None:
        state = self._states[parameter]
        if state.follow(parameter):
            self.state[parameter] = LiveState(state.views())
        assert parameter.grad is not None
        state.update(parameter, parameter.grad, group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient, and returns the result of `closure` if there is one."""
        hooked = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks or any(_GLOBAL_HOOKS)
        return self._step(closure) if unobserved() and not hooked else self._wrapped_step(closure)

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
        with faults.Uninterrupted():  # If it raises, nothing has changed, and the step can be called again.
            for number, group in enumerate(self.param_groups):
                if type(group) is not Group:  # It was assigned by hand.
                    self.param_groups[number] = Group(group)
            due = [(p, group) for group in self.param_groups for p in group["params"] if p.grad is not None]
            if self._in_backward:
                self._refuse_misuse([parameter for parameter, _ in due])
            for parameter, group in due:
                self._update(parameter, group)  # type: ignore[arg-type]
        return loss

    # A table's step is already two fused kernels, and tracing would specialise on the rate.
    _wrapped_step = torch._disable_dynamo(torch.optim.Optimizer.profile_hook_step(_step))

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

    def state_dict(self) -> dict[str, Any]:
        return checkpoint.save(self, self._states)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies into the existing state, by table name, or raises and changes nothing."""
        checkpoint.load(self, self._states, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        for state in self._states.values():
            state.flush()  # Before the parameters are copied.
        return {name: getattr(self, name) for name in ("defaults", "param_groups", "_states", "_in_backward")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "state": defaultdict(dict)})
        for group in self.param_groups:
            self._connect(group)  # type: ignore[arg-type]
