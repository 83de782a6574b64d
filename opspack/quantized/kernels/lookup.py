"""The lookup over packed rows: the CUDA, CPU and reference backends."""

import functools
import math

import torch
from torch import Tensor

from opspack.quantized.kernels import codec
from opspack.quantized.layout import Format, PackedLayout
from opspack.runtime import cpu, descriptors
from opspack.runtime.dispatch import Backends
from opspack.runtime.fields import Fields
from opspack.runtime.sources import constants
from opspack.tbe.kernels import arguments, grids, reference
from opspack.tbe.kernels.records import Lookups

_C = constants("quantized/forward.cu")
_STORAGE = descriptors.Record(
    "quantized/lookup.h", "Storage", start="q", stride="I", kind="B", group_bits="B", slices="H"
)
_STEPS = 48


class _Shape:
    """What the launchers need to know of a layout, worked out once."""

    def __init__(self, layout: PackedLayout) -> None:
        records = []
        self.kinds = self.formats = self.slices = self.group_bits = lanes = 0
        for table, dim in zip(layout.plain.feature_tables, layout.plain.feature_dims, strict=True):
            format, start, stride = layout.formats[table], layout.starts[table], layout.strides[table]
            columns = _C.kFloatColumns if format.dtype else _C.kMostColumns
            kind = 2 * format.number + (format.dtype is not None and stride % 16 == 0)
            group_bits, slices = min(((dim - 1) // columns).bit_length(), 5), -(-dim // (32 * columns))
            records.append(_STORAGE.pack(start=start, stride=stride, kind=kind, group_bits=group_bits, slices=slices))
            self.kinds |= 1 << kind
            self.formats |= 1 << format.number
            self.slices += slices
            self.group_bits = max(self.group_bits, group_bits)
            lanes += slices << group_bits
        self.lanes_per_lookup = lanes / len(records)
        self.output_vector = math.gcd(8, *layout.plain.feature_dims)
        self.storage = b"".join(records)  # `Storage` of `lookup.h`, for each feature.


_shape = functools.cache(_Shape)


def _fields(layout: PackedLayout, lookups: Lookups, weight: Tensor, output: Tensor) -> Fields:
    fields = arguments.lookup_fields(layout.plain, lookups, reporting=True)
    storage = descriptors.address(weight.device, _shape(layout).storage)
    return {**fields, "storage": storage, "weight": weight, "output": output, **arguments.NO_GRID}


def _on_cpu(layout: PackedLayout, lookups: Lookups, weight: Tensor, output: Tensor) -> None:
    plain, fields = layout.plain, _fields(layout, lookups, weight, output)
    macros = {"OUTPUT": output.dtype, "FORMATS": _shape(layout).formats, **arguments.lookup_macros(plain, lookups)}
    cpu.kernel("quantized/lookup.cpp", "quantized_forward", fields, POOLED=plain.pooled, **macros)()


def _on_cuda(layout: PackedLayout, lookups: Lookups, weight: Tensor, output: Tensor) -> None:
    shape, plain, device = _shape(layout), layout.plain, weight.device
    if weight.data_ptr() % 16:
        raise ValueError(f"weight starts {weight.data_ptr() % 16} bytes past a multiple of 16; pass weight.clone()")
    count, bags = lookups.indices.shape[0], lookups.offsets.shape[0] - 1
    if plain.pooled:
        pooling = grids.Pooling(
            len(plain.feature_tables), shape.slices, shape.lanes_per_lookup, _C.kPooledBlocks, _STEPS
        )
        name, grid = "forward", grids.pooled(device, pooling, count, arguments.batch_size(plain, lookups.offsets))
    else:
        name, grid = "forward_unpooled", grids.unpooled(device, count, bags, plain.width, 1 << shape.group_bits)
    macros = {"OUTPUT": output.dtype, "KINDS": shape.kinds, **arguments.lookup_macros(plain, lookups)}
    macros["OUTPUT_VECTOR"] = shape.output_vector
    fields = _fields(layout, lookups, weight, output)
    grids.launch(weight, f"quantized/{name}.cu", f"quantized_{name}", grid, fields, **macros)


def _decode(packed: Tensor, format: Format, dim: int) -> Tensor:
    if format.dtype is not None:
        return packed.view(format.dtype)[:, :dim].float()
    values = packed.new_empty((len(packed), dim), dtype=torch.float32)
    codec.run(packed.device, codec.Job("dequantize_rows", values, packed, format.bits, torch.float16, False))
    return values


def _reference(layout: PackedLayout, lookups: Lookups, weight: Tensor, output: Tensor) -> None:
    plain = layout.plain
    output.zero_()
    for feature in reference._features(plain, lookups, reporting=True):
        packed = layout.view(weight, feature.table)[feature.rows]
        rows = _decode(packed, layout.formats[feature.table], plain.tables[feature.table].dim)
        if plain.pooled:
            terms = rows * reference._scales(lookups, feature)[:, None]
            output[:, feature.columns] = reference._sum_by(feature.samples, terms, len(output))
        else:
            output[feature.positions] = rows.to(output.dtype)


run = Backends(_on_cuda, _on_cpu, _reference)
