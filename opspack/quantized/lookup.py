"""The lookup over packed rows: the op and its backends."""

import ctypes
import functools
import math
import struct

import torch
from torch import Tensor

from opspack.meta import quantized as meta
from opspack.quantized import codec
from opspack.quantized.layout import PackedLayout
from opspack.runtime import cpu, cuda, driver
from opspack.runtime.dispatch import Backends
from opspack.tbe import arguments, reference
from opspack.tbe.cuda import shared_blocks
from opspack.tbe.records import Lookups

# These mirror constants of the CUDA kernels.
_THREADS = 128
_UNPOOLED_THREADS, _UNPOOLED_RUN = 128, 4
_INTEGER_COLUMNS, _FLOAT_COLUMNS = 16, 8

_STEPS = 32


class _Shape:
    """What the launchers need to know of a layout, worked out once."""

    def __init__(self, layout: PackedLayout) -> None:
        records = []
        self.kinds = self.formats = self.slices = self.group_bits = lanes = 0
        for table, dim in zip(layout.plain.feature_tables, layout.plain.feature_dims, strict=True):
            format, start, stride = layout.formats[table], layout.starts[table], layout.strides[table]
            columns = _FLOAT_COLUMNS if format.dtype else _INTEGER_COLUMNS
            kind = 2 * format.number + (format.dtype is not None and stride % 16 == 0)
            group_bits, slices = min(((dim - 1) // columns).bit_length(), 5), -(-dim // (32 * columns))
            records.append(struct.pack("qIBBH", start, stride, kind, group_bits, slices))
            self.kinds |= 1 << kind
            self.formats |= 1 << format.number
            self.slices += slices
            self.group_bits = max(self.group_bits, group_bits)
            lanes += slices << group_bits
        self.lanes_per_lookup = lanes / len(records)
        self.output_vector = math.gcd(8, *layout.plain.feature_dims)
        self.storage = b"".join(records)  # `Storage` of `lookup.h`, for each feature.
        self.host_storage = ctypes.create_string_buffer(self.storage, len(self.storage) + 16)  # Long enough to align.


_shape = functools.cache(_Shape)


def _on_cpu(layout: PackedLayout, lookups: Lookups, weight: Tensor, output: Tensor) -> None:
    shape, plain = _shape(layout), layout.plain
    macros = {"OUTPUT": output.dtype, "FORMATS": shape.formats, **arguments.lookup_macros(plain, lookups)}
    kernel = cpu.kernel("quantized/lookup.cpp", "quantized_forward", POOLED=plain.pooled, **macros)
    fields = arguments.lookup_fields(plain, lookups, reporting=True)
    kernel(*fields, ctypes.addressof(shape.host_storage), weight.data_ptr(), output.data_ptr(), 0)


def _on_cuda(layout: PackedLayout, lookups: Lookups, weight: Tensor, output: Tensor) -> None:
    shape, plain, device = _shape(layout), layout.plain, weight.device
    if weight.data_ptr() % 16:
        raise ValueError(f"weight starts {weight.data_ptr() % 16} bytes past a multiple of 16; pass weight.clone()")
    count, bags = lookups.indices.shape[0], lookups.offsets.shape[0] - 1
    if plain.pooled:
        split = shared_blocks(device, (count + bags) * shape.lanes_per_lookup, shape.slices, _STEPS)
        name, threads, blocks = "forward", _THREADS, split + shape.slices if bags else 0
    else:
        name, threads, split = "forward_unpooled", _UNPOOLED_THREADS, shape.group_bits
        lanes = -(-count // _UNPOOLED_RUN) << split
        blocks = max(-(-lanes // threads), min(-(-bags // threads), cuda.multiprocessors(device)))
    macros = {"OUTPUT": output.dtype, "KINDS": shape.kinds, **arguments.lookup_macros(plain, lookups)}
    kernel = cuda.kernel(
        device, f"quantized/{name}.cu", f"quantized_{name}", OUTPUT_VECTOR=shape.output_vector, **macros
    )
    fields = *arguments.lookup_fields(plain, lookups, reporting=True), driver.constant(device, shape.storage)
    kernel(blocks, threads, *fields, weight.data_ptr(), output.data_ptr(), split)


def _reference(layout: PackedLayout, lookups: Lookups, weight: Tensor, output: Tensor) -> None:
    plain = layout.plain
    output.zero_()
    for feature in reference._features(plain, lookups, reporting=True):
        packed = layout.view(weight, feature.table)[feature.rows]
        rows = codec.unpack(packed, layout.formats[feature.table], plain.tables[feature.table].dim, torch.float32)
        if plain.pooled:
            terms = rows * reference._scales(lookups, feature)[:, None]
            output[:, feature.columns] = reference._sum_by(feature.samples, terms, len(output))
        else:
            output[feature.positions] = rows.to(output.dtype)


_backends = Backends(_on_cuda, _on_cpu, _reference)


def run(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    spec: str,
    output_dtype: str,
) -> Tensor:
    """Looks up, decodes and pools."""
    output = meta.lookup(weight, indices, offsets, per_sample_weights, spec, output_dtype)
    _backends(weight.device, PackedLayout.of(spec), Lookups.of(indices, offsets, per_sample_weights), weight, output)
    return output


op = torch.library.custom_op("opspack::quantized_lookup", run, mutates_args=())
op.register_fake(meta.lookup)
