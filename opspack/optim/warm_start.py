"""`warm_start`: loads checkpoints into a model whose tables have changed. It fits them, and then loads as usual."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from opspack.optim.checkpoint import check_group_sizes
from opspack.tbe.base import TableModule
from opspack.tbe.checkpoint import key
from opspack.tbe.dynamic import checkpoint as map_checkpoint
from opspack.tbe.dynamic.faults import records_problem
from opspack.tbe.layout import DynamicTable, Table

_Kept = Tensor | slice
"""Which of a saved table's rows become the first of the new one."""


def warm_start(
    model: nn.Module,
    state_dict: Mapping[str, Any],
    optimizer: Optimizer | None = None,
    optimizer_state_dict: Mapping[str, Any] | None = None,
) -> dict[str, str]:
    """Loads a checkpoint although tables have grown, or were added or dropped. All else must match.

    New tables and rows keep the values and the state that they have. A dynamic table may also shrink, and then keeps
    the ids that it would evict last. Give the optimizer in the same call, so that its state moves with the rows.

    Returns:
        For the key of each table that differs: `"resized"`, `"added"` or `"dropped"`.
    """
    if (optimizer is None) != (optimizer_state_dict is None):
        raise ValueError("optimizer and optimizer_state_dict go together; give both, or neither")
    fitted: Any = copy.copy(state_dict) if isinstance(state_dict, dict) else dict(state_dict)
    changes: dict[str, str] = {}
    moves: dict[Tensor, dict[str, _Kept]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, TableModule):
            moves[module.weight] = _fit_module(module, f"{path}." if path else "", fitted, changes)
    _check_keys(model.state_dict(), fitted)
    if optimizer is None or optimizer_state_dict is None:
        model.load_state_dict(fitted)
        return changes
    states = _fit_optimizer(optimizer, optimizer_state_dict, moves)
    optimizer.load_state_dict(states)
    model.load_state_dict(fitted)
    return changes


def _check_keys(own: dict[str, Any], fitted: dict[str, Any]) -> None:
    """torch would load what matches, and only then raise."""
    if own.keys() != fitted.keys():
        raise ValueError(
            f"state_dict lacks {sorted(own.keys() - fitted.keys())} and has {sorted(fitted.keys() - own.keys())} to "
            "spare; only the number and the rows of tables may differ from what was saved"
        )
    for name, value in own.items():
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and fitted[name].shape != value.shape:
            raise ValueError(
                f"state_dict[{name!r}] has shape {list(fitted[name].shape)}, but the model has {list(value.shape)}; "
                "an ordinary table may only gain rows, so rename it to start it afresh"
            )


def _by_table(entries: Mapping[str, Any], prefix: str) -> dict[str, dict[str, Any]]:
    """The entries `<prefix>tables.<name>.<part>`, by name and part."""
    found: dict[str, dict[str, Any]] = {}
    for whole, value in entries.items():
        if whole.startswith(start := f"{prefix}tables."):
            name, _, part = whole.removeprefix(start).partition(".")
            found.setdefault(name, {})[part] = value
    return found


def _moved(saved: Tensor, kept: _Kept, own: Tensor) -> Tensor:
    if saved.shape[1:] != own.shape[1:] or len(rows := saved[kept]) > len(own):
        return saved  # The load words this.
    return torch.cat([rows, own[len(rows) :].to(rows.device)])


def _fit_module(module: TableModule, prefix: str, fitted: dict[str, Any], changes: dict[str, str]) -> dict[str, _Kept]:
    own, saved = _by_table(module.state_dict(), ""), _by_table(fitted, prefix)
    moves: dict[str, _Kept] = {}
    for name, parts in saved.items():
        for part in parts:
            del fitted[prefix + key(name, part)]
        if name not in own:
            changes[prefix + key(name)] = "dropped"
    for table in module.tables:
        name = table.name
        parts = saved.get(name, own[name])
        if name not in saved:
            changes[prefix + key(name)] = "added"
        elif "weight" in parts:
            if len(parts["weight"]) != table.rows:
                changes[prefix + key(name)] = "resized"
            parts, moves[name] = _fit_table(table, prefix + key(name, "records"), parts, own[name])
        fitted |= {prefix + key(name, part): value for part, value in parts.items()}
    return moves


def _fit_table(table: Table, name: str, saved: dict[str, Any], own: dict[str, Any]) -> tuple[dict[str, Any], _Kept]:
    kept: _Kept = slice(None)
    if isinstance(table, DynamicTable) and saved.keys() >= {"records", "counters"}:
        if problem := records_problem(name, saved):
            raise ValueError(problem)
        saved, kept = map_checkpoint.resized(table, saved, own)
    if len(saved["weight"]) == table.rows:
        return saved, slice(None)
    return {**saved, "weight": _moved(saved["weight"], kept, own["weight"])}, kept


def _fit_optimizer(
    optimizer: Optimizer, saved: Mapping[str, Any], moves: dict[Tensor, dict[str, _Kept]]
) -> dict[str, Any]:
    check_group_sizes(optimizer.param_groups, saved["param_groups"])
    states = dict(saved["state"])
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for weight, number in zip(group["params"], saved_group["params"], strict=True):
            if weight not in moves or number not in states:
                continue
            if "format_version" not in group:
                raise NotImplementedError(
                    f"{type(optimizer).__name__} keeps one state for all tables, which cannot be fitted to others; "
                    "leave the optimizer out, or use opspack.optim"
                )
            entry = {name: value for name, value in states[number].items() if not name.startswith("tables.")}
            given = _by_table(states[number], "")
            for name, own in _by_table(optimizer.state[weight], "").items():
                for part, value in (given.get(name, own) if name in moves[weight] else own).items():
                    moves_rows = part in own and value.shape != own[part].shape
                    entry[key(name, part)] = _moved(value, moves[weight][name], own[part]) if moves_rows else value
            states[number] = entry
    return {**saved, "state": states}
