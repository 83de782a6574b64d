"""Looks up features by name. Those that one kernel can serve make a group, which is packed and looked up at once."""

import functools
import operator
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opspack.jagged.batch import Jagged
from opspack.jagged.nested import nested_to_jagged
from opspack.meta.tbe_pack import DENSE, FLAT, JAGGED, WEIGHTED, batch_error
from opspack.runtime import private
from opspack.tbe.kernels.records import Lookups
from opspack.tbe.layout import MAX_FEATURES, POOLINGS, DynamicTable, Layout, Table, Use, parse_uses, spell_uses
from opspack.tbe.pack import pack
from opspack.tbe.splitting import split_columns, split_rows

Run = Callable[[Tensor, Tensor, Tensor | None, str, bool], Tensor]
"""A module's lookup of a packed batch. It also takes the end of the call's spec, and whether any table is trainable."""

# The end of its spec; its features and their dims; whether they are pooled, any is a mean, and any is trainable.
_Group = tuple[str, tuple[str, ...], tuple[int, ...], bool, bool, bool]


@dataclass(frozen=True)
class Feature:
    """How a feature of an `EmbeddingDict` reads its table.

    Args:
        table: the table's name.
        pooling: `"sum"`, `"mean"` or `"none"`.
        padding_idx: as in torch, an id that gets no gradient and that pooling leaves out. Its row starts as zeros,
            unless the table has an `init`.
    """

    table: str
    pooling: str = "sum"
    padding_idx: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.table, str):
            raise TypeError(f"a Feature's table must be the name of a table, got {self.table!r}")
        if self.pooling not in POOLINGS:
            raise ValueError(f"pooling must be one of {', '.join(map(repr, POOLINGS))}, got {self.pooling!r}")
        if self.padding_idx is not None:
            if not hasattr(self.padding_idx, "__index__") or isinstance(self.padding_idx, bool):
                raise TypeError(f"padding_idx must be an int or None, got {self.padding_idx!r}")
            object.__setattr__(self, "padding_idx", operator.index(self.padding_idx))


def checked(tables: Sequence[Table], features: Mapping[str, Feature | str]) -> tuple[dict[str, Feature], str]:
    """Checks a module's features. Gives each as a `Feature`, and all as one string."""
    if not isinstance(features, Mapping):
        raise TypeError(f"features must map names to Features or tables' names, got {reprlib.repr(features)}")
    if not features:
        raise ValueError("features is empty; give at least one, such as {'user': 'user'}")
    if len(features) > MAX_FEATURES:
        raise ValueError(f"there are {len(features):,} features, over {MAX_FEATURES:,}; use several modules")
    numbers, found, uses = {table.name: number for number, table in enumerate(tables)}, {}, []
    for name, given in features.items():
        if not isinstance(name, str) or not isinstance(given, Feature | str):
            raise TypeError(f"features must map names to Features or tables' names, got {name!r}: {given!r}")
        feature = found[name] = Feature(given) if isinstance(given, str) else given
        if feature.table not in numbers:
            known = reprlib.repr(list(numbers))
            raise ValueError(f"feature {name!r} names the table {feature.table!r}, but the tables are {known}")
        rows, padding = tables[numbers[feature.table]].rows, feature.padding_idx
        if padding is not None and isinstance(tables[numbers[feature.table]], DynamicTable):
            raise ValueError(
                f"feature {name!r} has padding_idx={padding}, but its table is dynamic; pad with the id -1"
            )
        if padding is not None and not -rows <= padding < rows:
            raise ValueError(f"feature {name!r} has padding_idx={padding}; use one of the {rows} rows of its table")
        uses.append(Use(name, numbers[feature.table], feature.pooling, -1 if padding is None else padding % rows))
    return found, spell_uses(uses)


def _group(layout: Layout, uses: list[Use]) -> _Group:
    call = Layout.of(layout.spec + (suffix := f"|{spell_uses(uses)}"))
    names = tuple(use.name for use in uses)
    return suffix, names, call.feature_dims, call.pooled, call.has_means, bool(call.sorted_features)


@functools.lru_cache(maxsize=4096)
def _find_groups(spec: str, spelled: str, names: tuple[str, ...], keyed: bool) -> tuple[Any, ...]:
    layout, uses = Layout.of(spec), {use.name: use for use in parse_uses(spelled)}
    unknown = [name for name in names if name not in uses]
    if unknown and (not keyed or len(unknown) == len(names)):  # A keyed batch may serve other modules too.
        raise KeyError(f"there is no feature named {unknown[0]!r}; the features are {reprlib.repr(list(uses))}")
    wanted = set(names)
    chosen = [use for use in uses.values() if use.name in wanted]
    groups: dict[int, list[Use]] = {}
    for use in chosen:
        groups.setdefault(layout.tables[use.table].dim if use.pooling == "none" else 0, []).append(use)
    return tuple(use.name for use in chosen), *(_group(layout, own) for own in groups.values())


@private.called_while_tracing
def _groups(spec: str, spelled: str, names: tuple[str, ...], keyed: bool) -> tuple[Any, ...]:
    """The features of a call in the module's order, and then their groups: the pooled, and the others by dim."""
    return _find_groups(spec, spelled, names, keyed)


@functools.cache
def _find_table(spec: str, name: str) -> tuple[str, int, bool]:
    layout = Layout.of(spec)
    suffix, *_, trainable = _group(layout, [Use(name, number := layout.number(name), "none", -1)])
    return suffix, 0 if number in layout.dynamic else layout.tables[number].rows, trainable


@private.called_while_tracing
def _table(spec: str, name: str) -> tuple[str, int, bool]:
    return _find_table(spec, name)


def look_up_rows(run: Run, spec: str, name: str, device: torch.device, *given: Tensor) -> Tensor:
    """The rows of one table that the ids name, if they are `given`, or else all of them."""
    suffix, rows, trainable = _table(spec, name)
    if not given and not rows:
        raise NotImplementedError(
            f"table {name!r} is dynamic, and has no matrix; use lookup(name, ids) or entries(name)"
        )
    ids = given[0] if given else torch.arange(rows, dtype=torch.int32, device=device)
    _check_device(name, ids, device)
    nested, ids = (ids, nested_to_jagged(ids)[0]) if ids.is_nested else (None, ids)
    _, indices, offsets = pack([ids], FLAT, spec + suffix)
    return _shaped(run(indices, offsets, None, suffix, trainable), ids, nested)


def look_up(run: Run, spec: str, spelled: str, batch: Any, device: torch.device) -> dict[str, Tensor]:
    """`EmbeddingDict.forward`. `spec` is that of the tables, and `spelled` has the features."""
    keys, keyed = _keys(batch)
    order, *groups = _groups(spec, spelled, keys, keyed)
    results: dict[str, Tensor] = {}
    first: tuple[str, int] | None = None
    for suffix, names, dims, pooled, has_means, trainable in groups:
        tensors, forms, ids = _by_key(batch, keys, names, pooled) if keyed else _by_name(batch, names)
        _check_device(names[0], ids[0], device)
        factors, indices, packed_offsets = pack(tensors, forms, spec + suffix)
        if len(groups) > 1 and not keyed:
            size = ids[0].shape[0] if forms[0] == DENSE else tensors[1].shape[0] - 1
            if first is None:
                first = names[0], size
            elif size != first[1]:
                raise batch_error(names[0], size, *first)
        output = run(indices, packed_offsets, factors if WEIGHTED in forms or has_means else None, suffix, trainable)
        if pooled:
            results.update(zip(names, split_columns(output, dims), strict=True))
            continue
        for name, own, rows in zip(names, ids, split_rows(output, [own.numel() for own in ids]), strict=True):
            nested = not keyed and isinstance(batch[name], Tensor) and batch[name].is_nested
            results[name] = _shaped(rows, own, batch[name] if nested else None)
    return results if len(groups) < 2 else {name: results[name] for name in order}


def packed_ids(spec: str, spelled: str, batch: Any, device: torch.device) -> Iterator[tuple[Layout, Lookups]]:
    """What `look_up` would look up, group by group. Bad ids are left for that to report."""
    keys, keyed = _keys(batch)
    for suffix, names, _, pooled, _, _ in _groups(spec, spelled, keys, keyed)[1:]:
        tensors, forms, ids = _by_key(batch, keys, names, pooled) if keyed else _by_name(batch, names)
        _check_device(names[0], ids[0], device)
        layout = Layout.of(spec + suffix)
        yield layout, Lookups(*pack(tensors, forms, layout.unchecked)[1:], None)


def _shaped(rows: Tensor, ids: Tensor, nested: Tensor | None) -> Tensor:
    rows = rows if ids.ndim == 1 else rows.view(*ids.shape, rows.shape[1])
    return rows if nested is None else private.nested_like(nested, rows)


def _check_device(name: str, ids: Tensor, device: torch.device) -> None:
    if not isinstance(ids, Tensor):
        raise TypeError(f"the ids of {name!r} must be a tensor, got {type(ids).__name__}; wrap them in torch.tensor()")
    if ids.device != device:
        raise ValueError(
            f"the ids of {name!r} are on {ids.device} but the tables are on {device}; move them with .to('{device}')"
        )


_Inputs = tuple[list[Tensor], str, list[Tensor]]  # The first arguments of `pack`, and the ids among them.


def _by_name(batch: Mapping[str, Any], names: tuple[str, ...]) -> _Inputs:
    tensors: list[Tensor] = []
    ids, forms = [], ""
    for name in names:
        given = batch[name]
        if not isinstance(given, Jagged):
            if not isinstance(given, Tensor):
                raise TypeError(
                    f"feature {name!r} must be a tensor of ids, a nested tensor or an opspack.Jagged(values, offsets), "
                    f"got {type(given).__name__}"
                )
            if not given.is_nested:
                ids.append(given)
                tensors.append(given)
                forms += DENSE
                continue
            given = Jagged(*nested_to_jagged(given))
        values, offsets, weights = given
        if not (isinstance(values, Tensor) and isinstance(offsets, Tensor)):
            raise TypeError(f"the values and offsets of {name!r} must be tensors; wrap them in torch.tensor()")
        ids.append(values)
        tensors += [values, offsets]
        if weights is None:
            forms += JAGGED
        elif isinstance(weights, Tensor):
            tensors.append(weights)
            forms += WEIGHTED
        else:
            raise TypeError(f"the weights of {name!r} must be a tensor or None, got {type(weights).__name__}")
    return tensors, forms, ids


def _keys(batch: Any) -> tuple[tuple[str, ...], bool]:
    """The names in a batch, and whether it is a `KeyedJaggedTensor`."""
    if isinstance(batch, Mapping):
        return tuple(batch.keys()), False
    if not hasattr(batch, "offset_per_key"):
        raise TypeError(
            f"batch must be a dict of features by name, or a KeyedJaggedTensor, got {type(batch).__name__}; "
            "pass {name: ids}, or call lookup(name, ids)"
        )
    if batch.variable_stride_per_key():
        raise NotImplementedError(
            "the keys of this KeyedJaggedTensor differ in batch size; call once for each size, or use "
            "TableBatchedEmbedding with batch_size_per_feature_per_rank"
        )
    return tuple(batch.keys()), True


def _by_key(batch: Any, keys: tuple[str, ...], names: tuple[str, ...], pooled: bool) -> _Inputs:
    places, values = [keys.index(name) for name in names], batch.values()
    if not pooled:  # The results' shapes are in the data, so the batch must tell them.
        edges = batch.offset_per_key()
        ids = [values[edges[place] : edges[place + 1]] for place in places]
        return ids, FLAT * len(names), ids
    weights, keyed = batch.weights_or_none(), f":{len(keys)}:{','.join([str(place) for place in places])}"
    if weights is None:
        return [values, batch.offsets()], JAGGED + keyed, [values]
    return [values, batch.offsets(), weights], WEIGHTED + keyed, [values]
