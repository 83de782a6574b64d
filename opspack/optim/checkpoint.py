"""The optimizers' state dicts: `step`, and for tables `seed` and `tables.<name>.<state>`."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from opspack.optim.group import check_options
from opspack.optim.state import State
from opspack.runtime import private
from opspack.runtime.state_dicts import apart, dtype_problem, memory_problem, separate
from opspack.tbe.checkpoint import shape_problem, version_problem

FORMAT_VERSION = 1
"""It is an option of each parameter group, which is where distributed checkpoint preserves it."""


def save(optimizer: Optimizer, states: dict[Tensor, State]) -> dict[str, Any]:
    """It leaves out the state of parameters that a program has taken out of their groups."""
    live = optimizer.state
    shown = defaultdict(dict, {key: entry for key, entry in live.items() if not isinstance(key, Tensor)})
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        states[parameter].release()
        shown[parameter] = {name: separate(view) for name, view in states[parameter].views().items()}
    try:
        optimizer.state = shown
        return Optimizer.state_dict(optimizer)
    finally:
        optimizer.state = live


@contextlib.contextmanager
def hooked(optimizer: Optimizer, state_dict: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Runs the optimizer's hooks around a load, and gives the state dict that they want loaded."""
    state_dict = state_dict.copy()
    pre_hooks, post_hooks = private.load_hooks(optimizer)
    for pre_hook in pre_hooks:
        state_dict = pre_hook(optimizer, state_dict) or state_dict
    yield state_dict
    for post_hook in post_hooks:
        post_hook(optimizer)


def check_group_sizes(own_groups: list[dict[str, Any]], saved_groups: list[dict[str, Any]]) -> None:
    sizes, saved_sizes = ([len(group["params"]) for group in groups] for groups in (own_groups, saved_groups))
    if sizes != saved_sizes:
        raise ValueError(
            f"state_dict has groups of {saved_sizes} parameters but the optimizer has {sizes}; "
            "build the optimizer over the same parameters as were saved"
        )


@contextlib.contextmanager
def loading(optimizer: Optimizer, states: dict[Tensor, State], state_dict: dict[str, Any]) -> Iterator[None]:
    """Checks as the block starts. As it ends, unless by an error, copies into the existing state, by table name.

    torch's own load would cast the state to the parameter's dtype, and would replace tensors that a CUDA graph has
    captured.
    """
    saved_groups = state_dict["param_groups"]
    check_group_sizes(optimizer.param_groups, saved_groups)
    copies = []
    for group, saved_group in zip(optimizer.param_groups, saved_groups, strict=True):
        if "format_version" not in saved_group:
            raise ValueError("state_dict has no format_version; load one that an opspack optimizer saved")
        if problem := version_problem(saved_group["format_version"], FORMAT_VERSION):
            raise ValueError(problem)
        check_options(saved_group)
        for parameter, key in zip(group["params"], saved_group["params"], strict=True):
            # Distributed checkpoint leaves out the state of frozen parameters.
            if parameter.requires_grad or key in state_dict["state"]:
                copies += _pair_up(states[parameter], key, state_dict["state"].get(key, {}))
    yield
    for state in states.values():
        state.release()
    with torch.no_grad():
        for view, value in apart(copies):
            with torch.inference_mode(view.is_inference()):
                view.copy_(value)
        _load_options(optimizer.param_groups, saved_groups)


def _pair_up(state: State, key: Any, saved: dict[str, Any]) -> list[tuple[Tensor, Tensor]]:
    views = state.views()
    if saved.keys() != views.keys():
        raise ValueError(
            f"state_dict['state'][{key!r}] lacks {sorted(views.keys() - saved.keys())} and has "
            f"{sorted(saved.keys() - views.keys())} to spare; load what {state.rule} saved for the same tables"
        )
    for name, view in views.items():
        path, value = f"state_dict['state'][{key!r}][{name!r}]", saved[name]
        problem = shape_problem(path, value, view.shape) or memory_problem(path, value, view)
        if problem := problem or (
            _step_problem(path, value) if name == "step" else dtype_problem(path, value, view.dtype)
        ):
            raise ValueError(problem)
    return [(view, saved[name]) for name, view in views.items()]


def _step_problem(path: str, value: Tensor) -> str | None:
    step = 0 if value.is_meta else value.item()
    if isinstance(step, int | float) and 0 <= step < 2**63 and step == int(step):
        return None
    return f"{path} must be a whole number, 0 or more, got {step}; load what an optimizer saved"


def _load_options(groups: list[dict[str, Any]], saved_groups: list[dict[str, Any]]) -> None:
    """A tensor is filled, since a CUDA graph may read it, unless groups share it and now differ."""
    filled: dict[int, float] = {}
    for group, saved in zip(groups, [_copied(saved) for saved in saved_groups], strict=True):
        for name, value in saved.items():
            own = group.get(name)
            if not isinstance(own, Tensor) or not hasattr(value, "__float__"):
                group[name] = value
            elif filled.setdefault(id(own), float(value)) == float(value):
                own.fill_(float(value))
            else:
                group[name] = torch.full_like(own, float(value))


def _copied(options: dict[str, Any]) -> dict[str, Any]:
    return {name: v.clone() if isinstance(v, Tensor) else v for name, v in options.items() if name != "params"}
