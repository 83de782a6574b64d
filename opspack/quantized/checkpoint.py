"""The state dict format of `QuantizedTableBatchedEmbedding`.

A table has `tables.<name>.weight`, uint8 `[rows, bytes]`, and `tables.<name>.format`, int64 `[version, format, dim]`.
The module has `usage`, uint8 JSON of a `Usage`. These are tensors so that every way of saving a state dict keeps them.
"""

import json
import reprlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opspack.quantized.layout import BY_NUMBER, DTYPES, PackedLayout
from opspack.quantized.stamps import Stamp
from opspack.runtime.state_dicts import memory_problem
from opspack.tbe import checkpoint as plain
from opspack.tbe.features import Feature
from opspack.tbe.layout import parse_uses

FORMAT_VERSION = 1
USAGE = "usage"
_LEAST_USAGE_BYTES = 1024


class Usage(NamedTuple):
    """All that it takes to build the module, and the deltas that its rows include."""

    spec: str
    features: str | None  # Those that have names.
    output_dtype: str
    stamp: Stamp

    def encode(self) -> Tensor:
        """It is padded, since distributed checkpoint loads only into a tensor of the same size."""
        text = json.dumps({"version": FORMAT_VERSION, **self._asdict()}).encode()
        padded = text.ljust(max(1 << len(text).bit_length(), _LEAST_USAGE_BYTES))
        return torch.tensor(list(padded), dtype=torch.uint8, device="cpu")

    @staticmethod
    def decode(name: str, saved: Any) -> "Usage":
        try:
            fields = json.loads(bytes(saved.tolist()))
            if not (problem := plain.version_problem(fields.pop("version"), FORMAT_VERSION)):
                usage = Usage(**{**fields, "stamp": Stamp(*map(int, fields["stamp"]))})
                DTYPES[usage.output_dtype], usage.reading()
                return usage
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            problem = f"{name} cannot be read ({error}); load what a QuantizedTableBatchedEmbedding saved, unchanged"
        raise ValueError(problem)

    def named_features(self) -> dict[str, Feature]:
        tables = PackedLayout.of(self.spec).plain.tables
        return {
            use.name: Feature(tables[use.table].name, use.pooling, None if use.padding < 0 else use.padding)
            for use in parse_uses(self.features or "")
        }

    def reading(self) -> dict[str, Any]:
        """What decides the meaning of a batch and of its result."""
        layout = PackedLayout.of(self.spec).plain
        if self.features is not None:
            return {"features": list(self.named_features().items())}
        return {"pooling": layout.pooling, "feature_table_map": [layout.tables[t].name for t in layout.feature_tables]}


def _usage_problem(own: Usage, name: str, saved: Usage) -> str | None:
    wanted, found = own.reading(), saved.reading()
    cure = "build the module with QuantizedTableBatchedEmbedding.from_state_dict, or drop that entry to load anyway"
    if wanted.keys() != found.keys():
        return f"{name} gives {' and '.join(found)}, but this module has {' and '.join(wanted)}; {cure}"
    for option, mine in wanted.items():
        if (theirs := found[option]) == mine:
            continue
        if isinstance(mine, list) and len(mine) == len(theirs):
            at = next(at for at in range(len(mine)) if mine[at] != theirs[at])
            return f"{name} says that {option}[{at}] is {theirs[at]!r}, but this module has {mine[at]!r}; {cure}"
        return f"{name} says that {option} is {reprlib.repr(theirs)}, but this module has {reprlib.repr(mine)}; {cure}"
    return None


def record(layout: PackedLayout, number: int) -> Tensor:
    return torch.tensor([FORMAT_VERSION, layout.formats[number].number, layout.plain.tables[number].dim], device="cpu")


def rows_problem(layout: PackedLayout, number: int, name: str, rows: Any, alignment: int = 16) -> str | None:
    """Why `rows` cannot be the packed rows of a table."""
    table = layout.plain.tables[number]
    is_matrix = isinstance(rows, Tensor) and rows.dtype == torch.uint8 and rows.dim() == 2
    if is_matrix and len(rows) == table.rows and layout.fits(number, rows.shape[1], alignment):
        return None
    got = f"{rows.dtype} {list(rows.shape)}" if isinstance(rows, Tensor) else type(rows).__name__
    cure = (
        "build the same tables as were packed, with their row_alignment"
        if is_matrix
        else "quantize float tables with from_float"
    )
    return (
        f"{name} must be torch.uint8 {[table.rows, layout.row_bytes[number]]} for {layout.formats[number].name} "
        f"rows of dim {table.dim}, got {got}; {cure}"
    )


def _record_problem(layout: PackedLayout, number: int, name: str, saved: Any) -> str | None:
    if not isinstance(saved, Tensor) or saved.dtype != torch.int64 or saved.dim() != 1 or len(saved) == 0:
        return f"{name} is not a format record, got {saved!r}; load what a QuantizedTableBatchedEmbedding saved"
    if saved.is_meta:
        return f"{name} is on the meta device, so it says nothing; load a checkpoint that has values"
    version, *rest = saved.tolist()
    if problem := plain.version_problem(version, FORMAT_VERSION):
        return problem
    format, dim = layout.formats[number], layout.plain.tables[number].dim
    if rest == [format.number, dim]:
        return None
    got = f"{BY_NUMBER[rest[0]].name} with dim {rest[1]}" if len(rest) == 2 and rest[0] in BY_NUMBER else rest
    return f"{name} says {got}, but this table is {format.name} with dim {dim}; build the same tables as were saved"


def match(own: Usage, saved: dict[str, Any], prefix: str, weight: Tensor, assign: bool) -> tuple[plain.Match, Stamp]:
    """Pairs the entries of a state dict with tables by name, and lists what does not fit.

    `usage` may be missing, as it is from the first release's checkpoints. It counts only if the tables are the same.
    """
    layout, found, known, stamp = PackedLayout.of(own.spec), plain.Match(), {usage_key := prefix + USAGE}, Stamp()
    for number, table in enumerate(layout.plain.tables):
        keys = weight_key, format_key = [prefix + plain.key(table.name, part) for part in ("weight", "format")]
        known.update(keys)
        found.missing += [key for key in keys if key not in saved]
        if weight_key not in saved:
            continue
        problem = _record_problem(layout, number, format_key, saved[format_key]) if format_key in saved else None
        problem = problem or rows_problem(layout, number, weight_key, saved[weight_key], 128)
        problem = problem or memory_problem(
            weight_key, saved[weight_key], None if assign and weight.is_meta else weight
        )
        if problem is None and format_key not in saved:
            problem = f"{weight_key} has no {format_key} to say what it holds; load bare rows with load_packed"
        if problem:
            found.errors.append(problem)
        else:
            found.tables[table.name] = saved[weight_key][:, : layout.row_bytes[number]]
    found.unexpected = [key for key in saved if key not in known]
    if usage_key in saved and not found.errors:
        try:
            usage = Usage.decode(usage_key, saved[usage_key])
        except ValueError as error:
            found.errors.append(str(error))
        else:
            names = {table.name for table in PackedLayout.of(usage.spec).plain.tables}
            if names == found.tables.keys() and not found.missing:
                stamp = usage.stamp
                found.errors += filter(None, [_usage_problem(own, usage_key, usage)])
    plain.check_assignment(found, weight, assign)
    return found, stamp
