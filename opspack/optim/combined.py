"""Several optimizers as one."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from opspack.optim import checkpoint, scaling
from opspack.optim.base import RowOptimizer, is_hooked
from opspack.runtime import faults, interrupts, private

_STANDARD_KEYS = ("state", "param_groups")


def _refuse_new_groups(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "a Combined cannot tell which member a change to its list of groups is meant for; "
        "use add_param_group or param_groups of one of its .optimizers"
    )


class _Groups(list[dict[str, Any]]):
    """The members' own groups, in a list that is made anew each time, and so must not be changed."""

    append = extend = insert = pop = remove = clear = sort = reverse = _refuse_new_groups
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_new_groups  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class _States(MutableMapping[Any, Any]):
    """A live view of the members' `state`."""

    def __init__(self, members: tuple[Optimizer, ...]) -> None:
        self._members = members

    def _holding(self, key: Any) -> MutableMapping[Any, Any]:
        for member in self._members:
            if key in member.state:
                return member.state
        for member in self._members:
            if any(key is parameter for parameter in _parameters(member)):
                return member.state
        raise KeyError(key)

    def __getitem__(self, key: Any) -> Any:
        return self._holding(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._holding(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._holding(key)[key]

    def __contains__(self, key: Any) -> bool:
        return any(key in member.state for member in self._members)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (indexing would make an entry)

    def __iter__(self) -> Iterator[Any]:
        return (key for member in self._members for key in member.state)

    def __len__(self) -> int:
        return sum(len(member.state) for member in self._members)


class Combined(Optimizer):
    """One optimizer, for a scheduler, a `GradScaler` or a trainer, that steps each of `optimizers`.

    Its `param_groups` and `state` are the members' own, in order. The members must not share parameters.
    """

    optimizers: tuple[Optimizer, ...]

    def __init__(self, *optimizers: Optimizer) -> None:
        _check_members(optimizers)
        # A scheduler that finds an option here, such as `betas`, assigns it in every group.
        shared = {k: v for k, v in optimizers[0].defaults.items() if all(k in o.defaults for o in optimizers)}
        self.__setstate__({"optimizers": optimizers, "defaults": shared})  # torch's `__init__` would make groups.

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return _Groups(group for member in self.optimizers for group in member.param_groups)

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        if len(groups) != len(self.param_groups):
            _refuse_new_groups()
        for member, own in self._deal(groups):
            member.param_groups = own

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Any, Any]:
        return _States(self.optimizers)

    @state.setter
    def state(self, state: Mapping[Any, Any]) -> None:
        for member in self.optimizers:
            member.state = defaultdict(dict, {key: state[key] for key in _parameters(member) if key in state})

    def _deal(self, groups: list[dict[str, Any]]) -> list[tuple[Optimizer, list[dict[str, Any]]]]:
        """Gives each member as many of `groups` as it has."""
        rest = iter(groups)
        return [(member, [next(rest) for _ in member.param_groups]) for member in self.optimizers]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refused: add the group to one of `optimizers`."""
        _refuse_new_groups()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self.optimizers:
            member.zero_grad(set_to_none)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """With a plain member, GradScaler unscales and skips for all, unless a member must see it to refuse it."""
        members = self.optimizers
        refuses = any(isinstance(member, RowOptimizer) and member._in_backward for member in members)
        alone = type(self).step is Combined.step and not is_hooked(self)
        return refuses or (alone and scaling.is_asked_by_scaler() and all(map(scaling.is_fused, members)))

    @private.disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Calls `closure` once, if there is one, steps each member, and returns the closure's result."""
        with scaling.ForgottenOnError(self):
            with torch.enable_grad():
                loss = None if closure is None else closure()
            ours = [member for member in self.optimizers if isinstance(member, RowOptimizer)]
            order = [member for member in self.optimizers if not isinstance(member, RowOptimizer)] + ours
            faults.poll_before_step()
            with faults.postponed(), scaling.lent(self, order):
                for member in order[1:]:  # Ours can tell ahead whether they would raise, so they go last.
                    if isinstance(member, RowOptimizer):
                        member._rehearse()
                with interrupts.Deferred():
                    for member in order:
                        member.step()
            return loss

    def state_dict(self) -> dict[str, Any]:
        """In the format of one optimizer that has all the groups."""
        pre_hooks, post_hooks = private.save_hooks(self)
        for pre_hook in pre_hooks:
            pre_hook(self)
        result: dict[str, Any] = {"state": {}, "param_groups": []}
        first, rests = 0, []
        for member in self.optimizers:
            saved = member.state_dict()
            keys = dict.fromkeys(key for group in saved["param_groups"] for key in group["params"])
            numbers = {key: number for number, key in enumerate(keys, first)}
            first += len(numbers)
            result["state"] |= {numbers[key]: entry for key, entry in saved["state"].items() if key in numbers}
            for group in saved["param_groups"]:
                result["param_groups"].append({**group, "params": [numbers[key] for key in group["params"]]})
            rests.append({key: value for key, value in saved.items() if key not in _STANDARD_KEYS})
            if loose := {key: entry for key, entry in saved["state"].items() if key not in numbers}:
                rests[-1]["state"] = loose
        if any(rests):
            result["members"] = rests  # What they store beside the state of their parameters.
        for post_hook in post_hooks:
            result = post_hook(self, result) or result
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads every member, or raises and changes none."""
        with checkpoint.hooked(self, state_dict) as saved:
            checkpoint.check_group_sizes(self.param_groups, saved["param_groups"])
            rests = saved.get("members", [{}] * len(self.optimizers))
            with contextlib.ExitStack() as ours, contextlib.ExitStack() as undo:
                for (member, groups), rest in zip(self._deal(saved["param_groups"]), rests, strict=True):
                    keys = [key for group in groups for key in group["params"] if key in saved["state"]]
                    state = {**{key: saved["state"][key] for key in keys}, **rest.get("state", {})}
                    own = {**rest, "state": state, "param_groups": groups}
                    if isinstance(member, RowOptimizer):
                        ours.enter_context(member._loading(own))
                    else:  # torch's load replaces these two, and leaves the old ones as they were.
                        for name in _STANDARD_KEYS:
                            undo.callback(setattr, member, name, getattr(member, name))
                        member.load_state_dict(own)
                undo.pop_all()

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers, "defaults": self.defaults}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Programs also call it with a new `state` alone, to reset an optimizer."""
        super().__setstate__({key: value for key, value in state.items() if key not in _STANDARD_KEYS})
        for name in state.keys() & _STANDARD_KEYS:
            setattr(self, name, state[name])

    def __repr__(self) -> str:
        return f"Combined({', '.join(map(repr, self.optimizers))})"


def _parameters(member: Optimizer) -> list[Tensor]:
    return [parameter for group in member.param_groups for parameter in group["params"]]


def _check_members(members: tuple[Optimizer, ...]) -> None:
    if not members:
        raise ValueError("optimizers is empty; pass at least one")
    owners: dict[Tensor, int] = {}
    for number, member in enumerate(members):
        name = f"optimizers[{number}]"
        if not isinstance(member, Optimizer):
            raise TypeError(f"{name} must be an Optimizer, got {type(member).__name__}; pass each as an argument")
        if isinstance(member, Combined):
            raise TypeError(f"{name} is a Combined itself; pass its members, as *combined.optimizers")
        if (closure := inspect.signature(member.step).parameters.get("closure")) and closure.default is closure.empty:
            raise TypeError(f"{name} is {type(member).__name__}, which needs a closure of its own; step it separately")
        for parameter in _parameters(member):
            if (owner := owners.setdefault(parameter, number)) != number:
                raise ValueError(
                    f"optimizers[{owner}] and {name} share a parameter of shape {list(parameter.shape)}, which would "
                    "be stepped twice; give each parameter to one of them"
                )
