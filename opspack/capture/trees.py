"""Takes nested arguments and results apart, and puts them together again."""

import dataclasses
import enum
import numbers
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opspack.jagged.batch import Jagged

CONSTANTS = (numbers.Number, str, bytes, type(None), enum.Enum, torch.dtype, torch.device, slice, range)
"""Values that cannot change, and that their `repr` tells apart."""


class _Node(NamedTuple):
    kind: Any
    keys: tuple[Any, ...]
    children: tuple["_Node | None", ...]  # `None` for a leaf.


def _children(value: Any) -> dict[Any, Any] | None:
    kind = type(value)
    if kind is tuple or kind is list:
        return dict(enumerate(value))
    if kind is dict or kind is OrderedDict:
        return value  # type: ignore[no-any-return]
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()  # type: ignore[no-any-return]
    if dataclasses.is_dataclass(kind) and not isinstance(value, nn.Module | dict):
        return getattr(value, "__dict__", None) or {f.name: getattr(value, f.name) for f in dataclasses.fields(kind)}
    return None


def _build(node: _Node | None, leaves: Iterator[Any]) -> Any:
    if node is None:
        return next(leaves)
    kind, children = node.kind, [_build(child, leaves) for child in node.children]
    if issubclass(kind, dict):
        return kind(zip(node.keys, children, strict=True))
    if issubclass(kind, tuple | list):
        return getattr(kind, "_make", kind)(children)
    built = object.__new__(kind)
    for key, child in zip(node.keys, children, strict=True):
        object.__setattr__(built, key, child)
    return built


def _paths(node: _Node | None, path: str) -> Iterator[str]:
    if node is None:
        yield path
        return
    for key, child in zip(node.keys, node.children, strict=True):
        step = f"[{key!r}]" if node.kind in (tuple, list, dict, OrderedDict) else f".{key}"
        yield from _paths(child, path + step if path else str(key))


class Tree:
    """Tuples, lists, dicts and dataclasses are nodes. `jagged` has the number of each `Jagged`'s first leaf."""

    def __init__(self, value: Any) -> None:
        self.leaves: list[Any] = []
        self.jagged: list[int] = []
        self.shape = self._take_apart(value)

    def _take_apart(self, value: Any) -> _Node | None:
        if isinstance(value, Tensor) or (children := _children(value)) is None:
            self.leaves.append(value)
            return None
        if isinstance(value, Jagged):
            self.jagged.append(len(self.leaves))
            self.leaves += value
            return _Node(type(value), value._fields, (None,) * len(value))
        return _Node(type(value), tuple(children), tuple(map(self._take_apart, children.values())))

    def build(self, leaves: Sequence[Any]) -> Any:
        """The same nodes around other leaves."""
        return _build(self.shape, iter(leaves))

    def paths(self) -> list[str]:
        """What a program calls each leaf, if the root's keys are variables."""
        return list(_paths(self.shape, ""))
