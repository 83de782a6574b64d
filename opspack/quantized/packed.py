"""Packed rows that remember their format, which their bytes do not tell: fp16 and bf16 rows are equally long."""

import functools
from typing import Any

import torch
from torch import Tensor

from opspack.quantized.layout import Format, PackedLayout

_LABEL = "_opspack_format"  # It is stored by `torch.save`.


def _labelled(rows: Tensor, label: str) -> Tensor:
    """A plain tensor, since compiled code refuses a subclass. Its own methods pass the label on to its copies."""
    result = rows.detach()
    methods = {name: functools.partial(_copy, rows, label, name) for name in ("to", "cpu", "cuda", "clone")}
    vars(result).update(methods, __getstate__=functools.partial(dict, {_LABEL: label}), **{_LABEL: label})
    return result


def _copy(rows: Tensor, label: str, method: str, *args: Any, **kwargs: Any) -> Tensor:
    result = getattr(rows, method)(*args, **kwargs)
    return result if torch.compiler.is_compiling() else _labelled(result, label)


def _describe(format: Format, dim: int) -> str:
    return f"{format.name} rows of dim {dim}"


def label(rows: Tensor, format: Format, dim: int) -> Tensor:
    return _labelled(rows, _describe(format, dim))


def _expected(spec: str, number: int) -> str:
    layout = PackedLayout.of(spec)
    return _describe(layout.formats[number], layout.plain.tables[number].dim)


_expected._dynamo_marked_constant = True  # type: ignore[attr-defined]  # Dynamo calls it, and traces no layout.


def check_label(rows: Tensor, spec: str, number: int, name: str) -> None:
    """Bare bytes, such as FBGEMM's, have none."""
    if (found := getattr(rows, _LABEL, None)) is not None and found != (expected := _expected(spec, number)):
        raise ValueError(
            f"packed holds {found}, but table {name!r} has {expected}; pass the served module's formats to take()"
        )
