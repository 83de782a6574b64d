"""`module.tables`, whose `<name>.weight` looks like a parameter, and refuses what only a parameter could do."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from opspack.runtime import private
from opspack.tbe.layout import Table


class Tables:
    """A sequence of `Table`s with an attribute at the path of each key, which distributed checkpoint looks up.

    It has no named methods, so that a table may have any name.
    """

    def __init__(self, tables: tuple[Table, ...], entries: Callable[[str], dict[str, Tensor]]) -> None:
        vars(self).update(_Tables__tables=tables, _Tables__entries=entries)

    def __len__(self) -> int:
        return len(self.__tables)

    def __iter__(self) -> Iterator[Table]:
        return iter(self.__tables)

    def __getitem__(self, number: int) -> Table:
        return self.__tables[number]

    def __repr__(self) -> str:
        return repr(list(self.__tables))

    def __getattr__(self, name: str) -> Any:
        try:
            return _Entries(name, vars(self)["_Tables__entries"](name))
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __setattr__(self, name: str, value: Any) -> None:
        _refuse_replacement(f"tables.{name}", name)


class _Entries:
    """`tables.<name>`."""

    def __init__(self, name: str, entries: dict[str, Tensor]) -> None:
        vars(self).update(entries, _name=name, weight=TableWeight.of(entries["weight"], name))

    def __setattr__(self, key: str, value: Any) -> None:
        name = vars(self)["_name"]
        if key in ("requires_grad", "trainable"):
            _refuse_freezing(name)
        if key not in vars(self) or value is not vars(self)[key]:  # `weight += 1` assigns it to itself.
            _refuse_replacement(f"tables.{name}.{key}", name)


class TableWeight(Tensor):
    """`tables.<name>.weight`. Operations on it give plain tensors."""

    __torch_function__ = private.no_torch_function
    _table: str | None = None  # Without a name it refuses nothing.
    _parameter = False

    @staticmethod
    def of(view: Tensor, name: str | None) -> Tensor:
        if torch.compiler.is_compiling() or type(view) is not Tensor:
            return view
        weight = private.make_subclass(TableWeight, view)
        weight._table = name
        return weight

    @property
    def _is_param(self) -> bool:
        """A compiled function's first call runs under a mode that rejects any subclass but an `nn.Parameter`."""
        return self._parameter or private.is_in_dispatch_mode(include_infra_modes=False)

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        self._parameter = value

    def requires_grad_(self, mode: bool = True) -> Tensor:
        self.requires_grad = mode
        return self

    def __setattr__(self, key: str, value: Any) -> None:
        if self._table is not None:
            if key == "requires_grad":
                _refuse_freezing(self._table)
            # `weight.data += 1` assigns the same memory.
            if key == "grad" or (key == "data" and not (value.device == self.device and value.is_set_to(self))):
                _refuse_replacement(f"tables.{self._table}.weight.{key}", self._table)
        super().__setattr__(key, value)

    def detach(self) -> Tensor:
        """`nn.Parameter` demands the same type of it."""
        return TableWeight.of(super().detach(), None)

    def _plain(self) -> Tensor:
        plain = super().detach()
        kind = nn.Parameter if self._parameter else Tensor.requires_grad_
        return kind(plain, self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())


def _refuse_replacement(path: str, name: str) -> NoReturn:
    raise AttributeError(
        f"{path} cannot be set, since all tables lie in one tensor, the module's weight; "
        f"write values with table({name!r}).copy_(values), or share a table by feature_table_map"
    )


def _refuse_freezing(name: str) -> NoReturn:
    raise NotImplementedError(
        f"requires_grad cannot be set for table {name!r} alone, since all tables lie in one tensor; "
        "call requires_grad_() on the module, or build the table with trainable=False"
    )
