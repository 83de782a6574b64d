"""The state dict format of `TableBatchedEmbedding`: `tables.<name>.weight`, a `[rows, dim]` tensor for each table."""

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from opspack.runtime import private
from opspack.runtime.state_dicts import dtype_problem, is_distributed, memory_problem
from opspack.tbe.layout import FLOATS, DynamicTable, Layout
from opspack.transfer import host_memory

FORMAT_VERSION = 1
"""Kept in the state dict's `_metadata`, as torch does. A dict that has lost its metadata is version 1."""

MODULES: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""Those that hold float tables. A weak reference to the weight itself would make `swap_tensors` refuse it."""


def is_table_view(tensor: Tensor) -> bool:
    """Whether `tensor` is a view of a module's tables, such as `table(name)`, which no lookup gives a gradient.

    An `nn.Parameter` on the same memory is a parameter in its own right.
    """
    if isinstance(tensor, nn.Parameter) or not (tensor.is_cpu or tensor.is_cuda) or not private.has_storage(tensor):
        return False
    weights = [module._parameters.get("weight") for module in list(MODULES)]
    wholes = [whole for w in weights if w is not None for whole in (w, host_memory.host_view(w))]
    return any(
        whole.device == tensor.device and 0 <= tensor.data_ptr() - whole.data_ptr() < whole.nbytes for whole in wholes
    )


def refuse_view_among(parameters: list[Tensor]) -> None:
    for tensor in parameters:
        if type(tensor) is not nn.Parameter and tensor.grad is None and is_table_view(tensor):
            raise ValueError(
                f"params has a view of a table, of shape {list(tensor.shape)}, which gets no gradient; "
                "give the optimizer the module's parameters(), and use a module for each set of options"
            )


def refuse_views(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs before any optimizer's step, which would skip a view of a table in silence."""
    groups = () if torch.compiler.is_compiling() else optimizer.param_groups
    others = [tensor for group in groups for tensor in group["params"] if not isinstance(tensor, nn.Parameter)]
    closure = kwargs.get("closure", args[1] if len(args) == 2 else None)
    if not (callable(closure) and any(map(is_table_view, others))):
        refuse_view_among(others)
        return None

    def checked() -> Any:  # The closure may give the view a gradient.
        loss = closure()
        refuse_view_among(others)
        return loss

    return (args, {**kwargs, "closure": checked}) if "closure" in kwargs else ((args[0], checked), kwargs)


def watch_optimizers() -> None:
    """Call it on handing out a view. Until then, nobody's optimizer pays for the hook."""
    if not torch.compiler.is_compiling():
        _register_hook()


@functools.cache
def _register_hook() -> None:
    register_optimizer_step_pre_hook(refuse_views)


def key(table: str, state: str = "weight") -> str:
    return f"tables.{table}.{state}"


@dataclass
class Match:
    tables: dict[str, Tensor] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def version_problem(version: Any, known: int) -> str | None:
    if isinstance(version, int) and 1 <= version <= known:
        return None
    return f"the state dict has format version {version!r}, but this opspack reads up to {known}; upgrade opspack"


def shape_problem(name: str, value: Any, shape: tuple[int, ...]) -> str | None:
    if isinstance(value, Tensor) and value.shape == shape:
        return None
    got = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    cure = ", or call opspack.warm_start" if "tables." in name else ""
    return f"{name} must be a tensor of shape {list(shape)}, got {got}; build the same tables as were saved{cure}"


def match(
    layout: Layout, saved: dict[str, Any], prefix: str, version: int | None, weight: Tensor, assign: bool
) -> Match:
    """Pairs the entries of a state dict with tables by name, and lists what does not fit."""
    found = Match()
    if problem := version_problem(1 if version is None else version, FORMAT_VERSION):
        found.errors.append(problem)
        return found
    tables = {prefix + key(table.name): table for table in layout.tables}
    found.unexpected = [name for name in saved if name not in tables]
    for name, table in tables.items():
        if name not in saved:
            found.missing.append(name)
        elif f"{prefix}{key(table.name, 'format')}" in saved:
            found.errors.append(
                f"{name} is quantized; load it into a QuantizedTableBatchedEmbedding, and take its dequantize(name)"
            )
        elif f"{prefix}{key(table.name, 'records')}" in saved and not isinstance(table, DynamicTable):
            found.errors.append(f"{name} has the rows of a dynamic table, in no order; load it into a DynamicTable")
        elif problem := (
            shape_problem(name, saved[name], (table.rows, table.dim))
            or memory_problem(name, saved[name], None if assign and weight.is_meta else weight)
            or dtype_problem(name, saved[name], weight.dtype)
        ):
            found.errors.append(problem)
        elif assign and saved[name].dtype not in FLOATS:
            found.errors.append(
                f"{name} is {saved[name].dtype}, which no table can be; convert it, or drop assign=True"
            )
        else:
            found.tables[table.name] = saved[name]
    check_assignment(found, weight, assign)
    return found


def check_assignment(found: Match, weight: Tensor, assign: bool) -> None:
    """The tables share one buffer, so they leave the meta device together."""
    if assign and is_distributed(weight) and found.tables and assigned(found, weight) != (weight.device, weight.dtype):
        found.errors.append(
            "assign=True cannot move or convert tables that FSDP2 has sharded; "
            "call to_empty(device=...) if they are on the meta device, and load without assign"
        )
    empty = [name for name, values in found.tables.items() if values.is_meta]
    if assign and weight.is_meta and len(empty) < len(found.tables) and (absent := found.missing + empty):
        found.errors.append(f"assign=True on the meta device needs every table, but {absent} are missing or empty")


def assigned(found: Match, weight: Tensor) -> tuple[torch.device, torch.dtype]:
    """Where `assign=True` puts the one buffer, and a dtype that rounds no table, whether it is loaded or kept."""
    tables = [weight] * bool(found.missing) + [*found.tables.values()]
    return tables[0].device, functools.reduce(torch.promote_types, [table.dtype for table in tables])
