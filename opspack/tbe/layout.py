"""What a module's tables are and where they lie, and the string that carries this into the ops."""

import functools
import math
import operator
import reprlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import torch
from torch import Tensor

MAX_ROWS = 2**31 - 1
MAX_DIM = 2**20
MAX_MIN_COUNT = 255
MAX_TTL = 2**35
MAX_FEATURES = 2**16
MAX_WIDTH = 2**27
MAX_LOOKUPS = 2**31 - 2**16  # Also of bags. The margin lets kernels count past the end in 32 bits.
RAW_COLUMNS = 4  # The int32s in a `RawEntry` of `csrc/tbe/sorted.h`.
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# The lookup takes its output's dtype by name: an AOTInductor package of torch 2.11 hands an op the wrong `torch.dtype`.
FLOAT_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}

SPEC_ATTRIBUTE = "_opspack_spec"
"""Set on the weight, since an optimizer gets only that and must know the tables in it."""

POOLINGS = ("sum", "mean", "none")
_ANY_POOLING = "any"  # That of an `EmbeddingDict`, where each call has its own.
_CHOICES = {"pooling": POOLINGS, "kernel": ("auto", "v1", "v2"), "bounds": ("raise", "warn", "ignore")}
_SPEC_VERSION = "tbe1"


@dataclass(frozen=True)
class Table:
    """One embedding table: `rows` vectors of `dim` elements. `name` is its key in state dicts.

    Args:
        init: fills the `[rows, dim]` table in place, as the functions of `torch.nn.init` do.
        lr_scale: multiplies the learning rate of `opspack.optim` for this table.
        trainable: if false, the table gets no gradient and has no optimizer state.
    """

    name: str
    rows: int
    dim: int
    _: KW_ONLY
    init: Callable[[Tensor], object] | None = field(default=None, compare=False, repr=False)
    lr_scale: float = 1.0
    trainable: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name or "." in self.name:
            raise ValueError(f"a table's name must be a non-empty string with no '.', got {self.name!r}; rename it")
        self._check_int("rows", 1, MAX_ROWS)
        self._check_int("dim", 1, MAX_DIM)
        if self.init is not None and not callable(self.init):
            raise TypeError(
                f"init of table {self.name!r} must be a function that fills it, got {type(self.init).__name__}; "
                "for given values, pass lambda table: table.copy_(values)"
            )
        if not isinstance(self.lr_scale, Real) or not 0 <= float(self.lr_scale) < math.inf:
            raise ValueError(f"lr_scale of table {self.name!r} must be a number, 0 or more, got {self.lr_scale!r}")
        object.__setattr__(self, "lr_scale", float(self.lr_scale))
        if not isinstance(self.trainable, bool):
            raise TypeError(f"trainable of table {self.name!r} must be True or False, got {self.trainable!r}")

    def _check_int(self, option: str, least: int, most: int) -> None:
        value = getattr(self, option)
        if not hasattr(value, "__index__") or isinstance(value, bool):
            raise TypeError(f"{option} of table {self.name!r} must be an int, got {value!r}")
        if not least <= value <= most:
            raise ValueError(f"{option} of table {self.name!r} must be from {least} to {most:,}, got {value}")
        object.__setattr__(self, option, operator.index(value))


@dataclass(frozen=True)
class DynamicTable(Table):
    """A table for raw ids: any int64 but -1. It holds up to `rows` of them, and each has a row of its own.

    Ids are admitted and evicted in the step of an `opspack.optim` optimizer. Until then an id reads as its initial
    values in training, and as zeros in evaluation.

    Args:
        eviction: which ids make room: the least recently (`"lru"`) or the least frequently (`"lfu"`) used.
        ttl: an id expires once so many steps have passed without it.
        min_count: an id is admitted by the step in which its lookups reach this number.
        init_scale: initial values are uniform within this of zero.
        seed: with the table's name and the id, it decides the initial values.
    """

    _: KW_ONLY
    eviction: str = "lru"
    ttl: int | None = None
    min_count: int = 1
    init_scale: float = 0.01
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.init is not None:
            raise ValueError(f"table {self.name!r} is dynamic, so its rows start as ids come; use init_scale, not init")
        if self.eviction not in ("lru", "lfu"):
            raise ValueError(f"eviction of table {self.name!r} must be 'lru' or 'lfu', got {self.eviction!r}")
        self._check_int("min_count", 1, MAX_MIN_COUNT)
        self._check_int("seed", 0, 2**64 - 1)
        if self.ttl is not None:
            self._check_int("ttl", 1, MAX_TTL)
        scale = self.init_scale
        if not isinstance(scale, Real) or not (scale == 0 or 1e-20 <= float(scale) <= 1e4):
            raise ValueError(f"init_scale of table {self.name!r} must be 0, or from 1e-20 to 1e4, got {scale!r}")
        object.__setattr__(self, "init_scale", float(scale))


class Use(NamedTuple):
    """A named feature."""

    name: str
    table: int
    pooling: str
    padding: int  # -1 for none.


def spell_uses(uses: Iterable[Use]) -> str:
    return ",".join(f"{quote(use.name, safe='')}:{use.table}:{use.pooling}:{use.padding}" for use in uses)


def parse_uses(spelled: str) -> list[Use]:
    fields = [use.split(":") for use in spelled.split(",")]
    return [Use(unquote(name), int(table), pooling, int(padding)) for name, table, pooling, padding in fields]


def _spell_table(table: Table) -> str:
    options = f":{table.lr_scale}:{table.trainable:d}"
    if isinstance(table, DynamicTable):
        options += f":{table.eviction}:{table.ttl or 0}:{table.min_count}:{table.init_scale}:{table.seed}"
    elif table.lr_scale == 1 and table.trainable:
        options = ""
    return f"{quote(table.name, safe='')}:{table.rows}:{table.dim}{options}"


def _parse_table(spelled: str) -> Table:
    name, rows, dim, *options = spelled.split(":")
    lr_scale, trainable, *policy = options or ("1", "1")
    shape = unquote(name), int(rows), int(dim)
    own: dict[str, Any] = {"lr_scale": float(lr_scale), "trainable": trainable == "1"}
    if not policy:
        return Table(*shape, **own)
    eviction, ttl, min_count, init_scale, seed = policy
    own |= {"ttl": int(ttl) or None, "min_count": int(min_count), "init_scale": float(init_scale), "seed": int(seed)}
    return DynamicTable(*shape, eviction=eviction, **own)


class Layout:
    """Tables, features and lookup options. Get one from `Layout.of(spec)`, so that equal layouts are one object.

    A module's spec, `|` and some `Use`s make the spec of a *call* that looks up those instead of the module's own
    features. The gradient always has the module's layout, the call's `owner`, so that all calls add up unreduced.

    An `EmbeddingDict` makes only such calls. To its gradient, the output of any call is a matrix of `unit` columns, in
    which a table's row takes `dim / unit` consecutive rows.
    """

    def __init__(self, spec: str) -> None:
        own, is_call, uses = spec.partition("|")
        try:
            version, self.pooling, self.kernel, self.bounds, tables, features = own.split(";")
            self.tables = tuple(map(_parse_table, tables.split(",")))
            self.feature_tables = tuple(map(int, features.split(",")))
            self.uses = parse_uses(uses) if is_call else []
        except ValueError:
            version = None
        if version != _SPEC_VERSION:
            raise ValueError(f"spec {spec[:80]!r} is not one that this release of opspack writes; upgrade opspack")
        self.unit = math.gcd(*(table.dim for table in self.tables)) if self.pooling == _ANY_POOLING else 0
        pooling = "sum" if self.unit else self.pooling
        _check(self.tables, self.feature_tables, pooling=pooling, kernel=self.kernel, bounds=self.bounds)
        self.spec, self.owner = spec, Layout.of(own) if is_call else self
        self._numbers = {table.name: number for number, table in enumerate(self.tables)}
        self.dynamic = {n: table for n, table in enumerate(self.tables) if isinstance(table, DynamicTable)}
        if is_call:
            _check_call(self.tables, self.uses)
            self.feature_tables = tuple(use.table for use in self.uses)
            self.pooling = "none" if self.uses[0].pooling == "none" else "sum"
        self.has_means = any(use.pooling == "mean" for use in self.uses)  # They are packed as weighted sums.
        self.pooled = self.pooling in ("sum", "mean")
        self.reads_padding = not self.pooled and any(use.padding >= 0 for use in self.uses)
        self.feature_dims = tuple(self.tables[table].dim for table in self.feature_tables)
        self.width = sum(self.feature_dims) if self.pooled else self.feature_dims[0]
        if self.pooling == _ANY_POOLING:
            self.width = self.unit
        if self.width > MAX_WIDTH:
            raise ValueError(f"the features' dims add up to {self.width:,}, over {MAX_WIDTH:,}; use several modules")
        self.columns = (0, *accumulate(self.feature_dims[:-1])) if self.pooled else (0,) * len(self.feature_dims)
        trained = (feature for feature, table in enumerate(self.feature_tables) if self.tables[table].trainable)
        self.sorted_features = sorted(trained, key=self.feature_tables.__getitem__)  # Those that the sort takes.
        self._place_tables()

    def _place_tables(self) -> None:
        """Frozen tables lie last, so optimizer state is laid out like the weight, and stops short of them."""
        self.order = sorted(range(len(self.tables)), key=lambda number: not self.tables[number].trainable)
        self.trained = [number for number in self.order if self.tables[number].trainable]
        self.starts, self.first_rows = [0] * len(self.tables), [0] * len(self.tables)
        self.numel = self.total_rows = self.trained_numel = self.trained_rows = 0
        for number in self.order:
            table = self.tables[number]
            # A table starts as aligned as its rows are, up to 64 elements. So vector loads work whatever comes before
            # it, and tables of one width lie back to back.
            self.starts[number] = self.numel + -self.numel % math.gcd(table.dim, 64)
            self.numel = self.starts[number] + table.rows * table.dim
            self.first_rows[number], self.total_rows = self.total_rows, self.total_rows + table.rows
            if table.trainable:
                self.trained_numel, self.trained_rows = self.numel, self.total_rows

    @staticmethod
    @functools.cache
    def of(spec: str) -> "Layout":
        return Layout(spec)

    @functools.cached_property
    def unscaled(self) -> str:
        """The spec of a module like this one, in which no table has an `lr_scale`."""
        tables = [replace(table, lr_scale=1.0) for table in self.tables]
        return _spell(tables, self.feature_tables, self.pooling, self.kernel, self.bounds)

    @functools.cached_property
    def unchecked(self) -> str:
        """The spec of a call or a module like this one, which reports no bad id."""
        own = _spell(self.tables, self.owner.feature_tables, self.owner.pooling, self.kernel, "ignore")
        return f"{own}|{spell_uses(self.uses)}" if self.uses else own

    def call_of(self, number: int) -> str:
        """The spec of a call that looks up rows of one table."""
        return f"{self.spec}|{spell_uses([Use(self.tables[number].name, number, 'none', -1)])}"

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
        for number, following in pairwise(self.order):
            table = self.tables[number]
            if (end := self.starts[number] + table.rows * table.dim) < self.starts[following]:
                flat[end : self.starts[following]] = 0

    def split_rows(self, flat: Tensor) -> list[Tensor]:
        """`[rows]` views of a tensor that has an element for each row."""
        return [flat[first : first + table.rows] for table, first in zip(self.tables, self.first_rows, strict=True)]


def listed(tables: Iterable[Table]) -> list[Table]:
    given: list[Table] = [tables] if isinstance(tables, Table) else list(tables)
    for position, table in enumerate(given):
        if not isinstance(table, Table):
            raise TypeError(f"tables[{position}] must be an opspack.Table(name, rows, dim), got {table!r}")
    return given


def make_spec(tables: Iterable[Table], feature_table_map: Iterable[int] | None, **options: str) -> str:
    """Checks a module's arguments and spells them as one ASCII string.

    The ops take this string, which compiled and exported graphs keep as a constant: it costs one argument, needs no
    object to stay alive, and gives the backends every shape without a look at device memory.
    """
    tables = listed(tables)
    try:
        features = [*range(len(tables))] if feature_table_map is None else [*map(operator.index, feature_table_map)]
    except TypeError:
        raise TypeError(f"feature_table_map must list table numbers, got {feature_table_map!r}") from None
    _check(tables, features, **options)
    return Layout.of(_spell(tables, features, *(options[name] for name in _CHOICES))).spec


def make_dict_spec(tables: Sequence[Table], *, kernel: str, bounds: str) -> str:
    """That of an `EmbeddingDict`. It does not depend on the features."""
    _check(tables, range(len(tables)), pooling="sum", kernel=kernel, bounds=bounds)
    return Layout.of(_spell(tables, range(len(tables)), _ANY_POOLING, kernel, bounds)).spec


def _spell(tables: Iterable[Table], features: Iterable[int], *options: str) -> str:
    return ";".join([_SPEC_VERSION, *options, ",".join(map(_spell_table, tables)), ",".join(map(str, features))])


def _check_call(tables: Sequence[Table], uses: Sequence[Use]) -> None:
    known = all(0 <= use.table < len(tables) and use.pooling in POOLINGS for use in uses)
    if not known or len({use.pooling == "none" and tables[use.table].dim for use in uses}) > 1:
        raise ValueError(f"spec has features that no one kernel looks up: {reprlib.repr(uses)}")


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
            raise ValueError(f"tables has two named {table.name!r}; rename one, or let features share it")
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
