"""What a module's tables are and where they lie, and the string that carries this into the ops."""

import functools
import math
import operator
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from urllib.parse import quote, unquote

import torch
from torch import Tensor

MAX_ROWS = 2**31 - 1
MAX_DIM = 2**20
MAX_FEATURES = 2**16
MAX_WIDTH = 2**27
MAX_LOOKUPS = 2**31 - 2**16  # Also of bags. The margin lets kernels count past the end in 32 bits.
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# The lookup takes its output's dtype by name: an AOTInductor package of torch 2.11 hands an op the wrong `torch.dtype`.
FLOAT_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}

SPEC_ATTRIBUTE = "_opspack_spec"
"""Set on the weight, since an optimizer gets only that and must know the tables in it."""

_CHOICES = {"pooling": ("sum", "mean", "none"), "kernel": ("auto", "v1", "v2"), "bounds": ("raise", "warn", "ignore")}
_SPEC_VERSION = "tbe1"


@dataclass(frozen=True)
class Table:
    """One embedding table: `rows` vectors of `dim` elements. `name` is its key in state dicts."""

    name: str
    rows: int
    dim: int

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name or "." in self.name:
            raise ValueError(f"a table's name must be a non-empty string with no '.', got {self.name!r}; rename it")
        for field, limit in ("rows", MAX_ROWS), ("dim", MAX_DIM):
            value = getattr(self, field)
            if not hasattr(value, "__index__") or isinstance(value, bool):
                raise TypeError(f"{field} of table {self.name!r} must be an int, got {value!r}")
            if not 1 <= value <= limit:
                raise ValueError(f"{field} of table {self.name!r} must be from 1 to {limit:,}, got {value}")
            object.__setattr__(self, field, operator.index(value))


class Layout:
    """Tables, features and lookup options. Get one from `Layout.of(spec)`, so that equal layouts are one object."""

    def __init__(self, spec: str) -> None:
        try:
            version, self.pooling, self.kernel, self.bounds, tables, features = spec.split(";")
            fields = [table.split(":") for table in tables.split(",")]
            self.tables = tuple(Table(unquote(name), int(rows), int(dim)) for name, rows, dim in fields)
            self.feature_tables = tuple(map(int, features.split(",")))
        except ValueError:
            version = None
        if version != _SPEC_VERSION:
            raise ValueError(f"spec {spec[:80]!r} is not one that this release of opspack writes; upgrade opspack")
        _check(self.tables, self.feature_tables, pooling=self.pooling, kernel=self.kernel, bounds=self.bounds)
        self.spec = spec
        self._numbers = {table.name: number for number, table in enumerate(self.tables)}
        self.pooled = self.pooling != "none"
        self.feature_dims = tuple(self.tables[table].dim for table in self.feature_tables)
        self.width = sum(self.feature_dims) if self.pooled else self.feature_dims[0]
        if self.width > MAX_WIDTH:
            raise ValueError(f"the features' dims add up to {self.width:,}, over {MAX_WIDTH:,}; use several modules")
        self.columns = (0, *accumulate(self.feature_dims[:-1])) if self.pooled else (0,) * len(self.feature_dims)
        *self.first_rows, self.total_rows = accumulate((table.rows for table in self.tables), initial=0)

        # A table starts as aligned as its rows are, up to 64 elements. So vector loads work whatever comes before it,
        # and tables of one width lie back to back.
        self.starts: list[int] = []
        self.numel = 0
        for table in self.tables:
            self.starts.append(self.numel + -self.numel % math.gcd(table.dim, 64))
            self.numel = self.starts[-1] + table.rows * table.dim

    @staticmethod
    @functools.cache
    def of(spec: str) -> "Layout":
        return Layout(spec)

    def number(self, name: str) -> int:
        if name not in self._numbers:
            raise KeyError(f"there is no table named {name!r}; the tables are {reprlib.repr(list(self._numbers))}")
        return self._numbers[name]

    def view(self, flat: Tensor, number: int) -> Tensor:
        """A table's `[rows, dim]` part of a tensor that is laid out like the weight."""
        table, start = self.tables[number], self.starts[number]
        return flat[start : start + table.rows * table.dim].view(table.rows, table.dim)

    def split(self, flat: Tensor) -> list[Tensor]:
        return [self.view(flat, number) for number in range(len(self.tables))]

    def clear_gaps(self, flat: Tensor) -> None:
        """Zeroes the elements between tables, which norms and regularisers of the whole weight would read."""
        for table, start, next_start in zip(self.tables, self.starts, self.starts[1:], strict=False):
            if (end := start + table.rows * table.dim) < next_start:
                flat[end:next_start] = 0

    def split_rows(self, flat: Tensor) -> list[Tensor]:
        """`[rows]` views of a tensor that has an element for each row."""
        return [flat[first : first + table.rows] for table, first in zip(self.tables, self.first_rows, strict=True)]


def make_spec(tables: Iterable[Table], feature_table_map: Iterable[int] | None, **options: str) -> str:
    """Checks a module's arguments and spells them as one ASCII string.

    The ops take this string, which compiled and exported graphs keep as a constant: it costs one argument, needs no
    object to stay alive, and gives the backends every shape without a look at device memory.
    """
    tables = [tables] if isinstance(tables, Table) else list(tables)
    for position, table in enumerate(tables):
        if not isinstance(table, Table):
            raise TypeError(f"tables[{position}] must be an opspack.Table(name, rows, dim), got {table!r}")
    try:
        features = [*range(len(tables))] if feature_table_map is None else [*map(operator.index, feature_table_map)]
    except TypeError:
        raise TypeError(f"feature_table_map must list table numbers, got {feature_table_map!r}") from None
    _check(tables, features, **options)
    spelled = ",".join(f"{quote(table.name, safe='')}:{table.rows}:{table.dim}" for table in tables)
    spec = ";".join([_SPEC_VERSION, *(options[name] for name in _CHOICES), spelled, ",".join(map(str, features))])
    return Layout.of(spec).spec


def _check(tables: Sequence[Table], features: Sequence[int], **options: str) -> None:
    for option, choices in _CHOICES.items():
        if options[option] not in choices:
            raise ValueError(f"{option} must be one of {', '.join(map(repr, choices))}, got {options[option]!r}")
    if not tables:
        raise ValueError("tables is empty; give at least one opspack.Table")
    if len(features) > MAX_FEATURES:
        raise ValueError(f"there are {len(features):,} features, over {MAX_FEATURES:,}; use several modules")
    for feature, number in enumerate(features):
        if not 0 <= number < len(tables):
            raise ValueError(f"feature_table_map[{feature}] = {number} is no table; use 0 to {len(tables) - 1}")
    used, names = set(features), set()
    for number, table in enumerate(tables):
        if table.name in names:
            raise ValueError(f"tables has two named {table.name!r}; rename one, or share it by feature_table_map")
        names.add(table.name)
        if number not in used:
            raise ValueError(
                f"feature_table_map gives table {table.name!r} no feature; add {number}, or drop the table"
            )
        if options["pooling"] == "none" and table.dim != tables[0].dim:
            raise ValueError(
                f"pooling='none' needs one dim, but table {tables[0].name!r} has {tables[0].dim} and {table.name!r} "
                f"has {table.dim}; use a module for each dim"
            )
