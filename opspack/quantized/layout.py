"""The formats of rows, where a quantized module's tables lie, and the string that carries this into the ops."""

import functools
import reprlib
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from opspack.runtime import private
from opspack.runtime.sources import constants
from opspack.tbe.dynamic.layout import MapLayout
from opspack.tbe.layout import Layout

_C = constants("quantized/formats.h")
_ROW_ALIGNMENTS = (4, 8, 16, 32, 64, 128)
_TABLE_ALIGNMENT = 128
_SPARE_BYTES = 64  # After the last table, so that a vector load may reach past a row. `stamps.py` uses the end.
_SPEC_VERSION = "quantized1"


class Format(NamedTuple):
    name: str
    number: int  # FBGEMM's `SparseType.as_int()`.
    bits: int
    dtype: torch.dtype | None  # None for integer codes.

    def row_bytes(self, dim: int) -> int:
        return -(-dim * self.bits // 8) + (0 if self.dtype else _C.kHeaderBytes)


FORMATS = {
    "int8": Format("int8", _C.kInt8, 8, None),
    "int4": Format("int4", _C.kInt4, 4, None),
    "int2": Format("int2", _C.kInt2, 2, None),
    "fp16": Format("fp16", _C.kFp16, 16, torch.float16),
    "bf16": Format("bf16", _C.kBf16, 16, torch.bfloat16),
    "fp32": Format("fp32", _C.kFp32, 32, torch.float32),
}
BY_NUMBER = {format.number: format for format in FORMATS.values()}
DTYPES = {format.name: format.dtype for format in FORMATS.values() if format.dtype}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def name_output_dtype(dtype: torch.dtype) -> str:
    """The ops take dtypes by name, because an AOTInductor package of torch 2.11 hands an op the wrong `torch.dtype`."""
    if dtype not in _DTYPE_NAMES:
        raise TypeError(f"output_dtype must be torch.float32, torch.float16 or torch.bfloat16, got {dtype!r}")
    return _DTYPE_NAMES[dtype]


def as_bytes(rows: Tensor) -> Tensor:
    """Contiguous rows as uint8. They are flattened first, since a dimension of size 1 may have any stride."""
    flat = rows.as_strided((rows.numel(),), (1,))
    return flat.view(torch.uint8).view(rows.shape[0], rows.shape[1] * rows.element_size())


def round_up(size: int, alignment: int) -> int:
    return size + -size % alignment


def choose_formats(layout: Layout, formats: str | Mapping[str, str]) -> list[Format]:
    """A format for each table, from one name or from a name for each table."""
    names = [table.name for table in layout.tables]
    chosen = formats if isinstance(formats, Mapping) else dict.fromkeys(names, formats)
    if set(chosen) != (known := set(names)):
        missing = reprlib.repr([name for name in names if name not in chosen])
        unknown = reprlib.repr([key for key in chosen if key not in known])
        raise ValueError(f"formats lacks the tables {missing} and has the unknown {unknown}; give one for each table")
    for name, format in chosen.items():
        if not isinstance(format, str) or format not in FORMATS:
            raise ValueError(f"formats gives table {name!r} the format {format!r}; use one of {', '.join(FORMATS)}")
    return [FORMATS[chosen[name]] for name in names]


def make_spec(layout: Layout, formats: str | Mapping[str, str], row_alignment: int) -> str:
    if not isinstance(row_alignment, int) or row_alignment not in _ROW_ALIGNMENTS:
        raise ValueError(f"row_alignment is {row_alignment!r}; use one of {', '.join(map(str, _ROW_ALIGNMENTS))}")
    names = ",".join(format.name for format in choose_formats(layout, formats))
    return PackedLayout.of(f"{_SPEC_VERSION};{row_alignment};{names};{layout.spec}").spec


@private.called_while_tracing
def plain_spec(spec: str) -> str:
    return PackedLayout.of(spec).plain.spec


class PackedLayout:
    """A `Layout` with a format for each table. Get one from `PackedLayout.of(spec)`, so that equal ones are one object.

    The version in the spec stands for these rules too, since an exported program holds the flat bytes.
    """

    def __init__(self, spec: str) -> None:
        version, alignment, names, plain_spec = [*spec.split(";", 3), "", "", ""][:4]
        known = alignment in map(str, _ROW_ALIGNMENTS) and set(names.split(",")) <= set(FORMATS)
        if version != _SPEC_VERSION or not known:
            raise ValueError(f"spec {spec[:80]!r} is not one that this release of opspack writes; upgrade opspack")
        self.spec, self.plain = spec, Layout.of(plain_spec)
        self.row_alignment = int(alignment)
        self.formats = [FORMATS[name] for name in names.split(",")]
        self.row_bytes = [f.row_bytes(table.dim) for f, table in zip(self.formats, self.plain.tables, strict=True)]
        self.strides = [round_up(size, self.row_alignment) for size in self.row_bytes]
        self.starts: list[int] = []
        end = 0
        for table, stride in zip(self.plain.tables, self.strides, strict=True):
            self.starts.append(round_up(end, _TABLE_ALIGNMENT))
            end = self.starts[-1] + table.rows * stride
        if self.plain.dynamic:
            self.maps_start, self.maps_bytes = round_up(end, _TABLE_ALIGNMENT), 8 * MapLayout.of(self.plain).size
            end = self.maps_start + self.maps_bytes
        self.size = end + _SPARE_BYTES

    @staticmethod
    @functools.cache
    def of(spec: str) -> "PackedLayout":
        return PackedLayout(spec)

    def view(self, flat: Tensor, number: int) -> Tensor:
        """A table's `[rows, stride]` bytes."""
        rows, start, stride = self.plain.tables[number].rows, self.starts[number], self.strides[number]
        return flat[start : start + rows * stride].view(rows, stride)

    def maps(self, flat: Tensor) -> Tensor:
        """The bytes of the dynamic tables' maps."""
        return flat.narrow(0, self.maps_start, self.maps_bytes)

    def fits(self, number: int, width: int, alignment: int = 16) -> bool:
        """Whether `width` bytes are a row of this table, as stored or padded to a power of two up to `alignment`.

        Wider padding is not taken on trust, since it matches the sizes of float rows.
        """
        padded = [round_up(self.row_bytes[number], 1 << bits) for bits in range(alignment.bit_length())]
        return width == self.strides[number] or width in padded
