"""The state dict format of `TableBatchedEmbedding`: `tables.<name>.weight`, a `[rows, dim]` tensor for each table."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from opspack.tbe.layout import SPEC_ATTRIBUTE, Layout, Table
from opspack.transfer import host_memory

FORMAT_VERSION = 1
"""Kept in the state dict's `_metadata`, as torch does. A dict that has lost its metadata is version 1."""

MODULES: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""Those that hold float tables. A weak reference to the weight itself would make `swap_tensors` refuse it."""


def is_table_view(tensor: Tensor) -> bool:
    """Whether `tensor` is a view of a module's tables, such as `table(name)`, which no backward gives a gradient."""
    if hasattr(tensor, SPEC_ATTRIBUTE) or tensor.requires_grad or not torch._C._has_storage(tensor):
        return False
    weights = [module._parameters.get("weight") for module in list(MODULES)]
    wholes = [whole for w in weights if w is not None for whole in (w, host_memory.host_view(w))]
    return any(
        whole.device == tensor.device and 0 <= tensor.data_ptr() - whole.data_ptr() < whole.nbytes for whole in wholes
    )


def key(table: str, state: str = "weight") -> str:
    return f"tables.{table}.{state}"


class Tables:
    """A sequence of `Table`s with an attribute at the path of each key, which distributed checkpoint looks up.

    It has no named methods, so that a table may have any name.
    """

    def __init__(self, tables: tuple[Table, ...], view: Callable[[str], Tensor]) -> None:
        self.__tables, self.__view = tables, view

    def __len__(self) -> int:
        return len(self.__tables)

    def __iter__(self) -> Iterator[Table]:
        return iter(self.__tables)

    def __getitem__(self, number: int) -> Table:
        return self.__tables[number]

    def __repr__(self) -> str:
        return repr(list(self.__tables))

    def __getattr__(self, name: str) -> SimpleNamespace:
        try:
            return SimpleNamespace(weight=vars(self)["_Tables__view"](name))
        except KeyError as error:
            raise AttributeError(*error.args) from None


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
    return f"{name} must be a tensor of shape {list(shape)}, got {got}; build the same tables as were saved"


def match(layout: Layout, saved: dict[str, Any], prefix: str, version: int | None) -> Match:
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
        elif problem := shape_problem(name, saved[name], (table.rows, table.dim)):
            found.errors.append(problem)
        else:
            found.tables[table.name] = saved[name]
    return found


def apart(values: Tensor, flat: Tensor, target: Tensor) -> Tensor:
    """`values`, or a copy if it is another of the tables in `flat`, which loading may overwrite first."""
    if type(values) is not Tensor or values.is_meta or values.data_ptr() == target.data_ptr():
        return values
    return values.clone() if 0 <= values.data_ptr() - flat.data_ptr() < flat.nbytes else values
