"""Builds quantized modules for the tests, and packs and reads rows with NumPy, apart from the code under test."""

import numpy as np
import torch

from opspack import Table
from opspack.quantized import QuantizedTableBatchedEmbedding
from opspack.runtime import dispatch
from tests.tbe import plain as tbe

BITS = {"int8": 8, "int4": 4, "int2": 2}
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
FORMATS = [*BITS, *DTYPES]


def encode(values, bits, header=np.float16):
    """The bytes of the codes, and those of scale and bias, for finite `[rows, dim]` values."""
    x, top = values.float().cpu().numpy(), np.float32(2**bits - 1)
    low, high = x.min(1, keepdims=True), x.max(1, keepdims=True)
    if header == np.float32:
        bias, scale, inverse = low, (high - low) / top, top / (high - low + np.float32(1e-8))
    else:
        bias = low.astype(np.float16).astype(np.float32)
        scale = ((high - bias) / top).astype(np.float16).astype(np.float32)
        scale[scale == 0] = 1
        inverse = np.float32(1) / scale
    codes = np.rint((x - bias) * inverse).clip(0, top).astype(np.uint8)
    planes = np.unpackbits(codes[:, :, None], 2, bits, "little").reshape(len(x), x.shape[1] * bits)
    pair = np.concatenate([scale, bias], 1).astype(header).view(np.uint8)
    return torch.from_numpy(np.packbits(planes, 1, "little")), torch.from_numpy(pair)


def decode(codes, pair, bits, dim, header=np.float16):
    """Float64 values."""
    planes = np.unpackbits(codes.cpu().numpy(), 1, dim * bits, "little").reshape(len(codes), dim, bits)
    pair = pair.cpu().numpy().copy().view(header).astype(np.float64)
    return torch.from_numpy(planes @ 2 ** np.arange(bits) * pair[:, :1] + pair[:, 1:])


def pack(values, format):
    """The rows of a table, unpadded."""
    if format in DTYPES:
        return values.cpu().to(DTYPES[format]).contiguous().view(torch.uint8)
    return torch.cat(encode(values, BITS[format])[::-1], 1)


def unpack(rows, format, dim):
    if format in DTYPES:
        return rows.cpu()[:, : dim * DTYPES[format].itemsize].contiguous().view(DTYPES[format]).double()
    return decode(rows[:, 4:], rows[:, :4], BITS[format], dim)


def build(shapes, device="cpu", **options):
    """A module whose tables, named t0, t1 and so on, have the `(rows, dim, format)` in `shapes` and values near 1."""
    tables = [Table(f"t{i}", rows, dim) for i, (rows, dim, _) in enumerate(shapes)]
    formats = {table.name: shape[2] for table, shape in zip(tables, shapes, strict=True)}
    module = QuantizedTableBatchedEmbedding(tables, formats, device=device, **options)
    module.weight.fill_(255)  # NaNs, should a kernel use what lies between the tables.
    for table in tables:
        module.load_packed(table.name, pack(torch.randn(table.rows, table.dim), formats[table.name]))
    return module


def tables_of(module):
    return [unpack(module.table(t.name), module.formats[t.name], t.dim).to(module.weight.device) for t in module.tables]


def check_lookup(module, indices, offsets, weights=None, features=None, pooling="sum", run=None):
    output = (module if run is None else run)(indices, offsets, *([] if weights is None else [weights]))
    assert output.dtype == module.output_dtype
    weights = None if weights is None else weights.double()
    expected = tbe.lookup(tables_of(module), indices, offsets, weights, features, pooling)
    tbe.assert_close(output, expected, max(1, int(offsets.diff().max())) if len(offsets) > 1 else 1)


def hard_values(dim, rows=8):
    """Finite rows that are ordinary, tiny, large, far from zero, constant, and full of ties."""
    x = torch.randn(rows, dim)
    ties = torch.randint(31, (rows, dim)) / 2
    return torch.cat([x, x * 1e-6, x * 1e-39, x * 1e4, x * 1e-3 + 100.3, x[:, :1].expand(-1, dim), ties])


def describe(shapes, alignment=1, device="cpu", placements=None):
    """Random tables of `(rows, dim, format)` laid out as FBGEMM does.

    Returns the first six arguments of `emb_inplace_update`, and a `[rows, bytes]` view of each table.
    """
    home = 0 if device == "cuda" else 3
    placements = [home] * len(shapes) if placements is None else placements
    sizes = [-(-pack(torch.ones(1, dim), format).shape[1] // alignment) * alignment for _, dim, format in shapes]
    ends, starts = [0, 0], []
    for (rows, _, _), size, placement in zip(shapes, sizes, placements, strict=True):
        starts.append(ends[placement != home])
        ends[placement != home] += -(-rows * size // 128) * 128
    buffers = [torch.randint(256, (end,), dtype=torch.uint8, device=device) for end in ends]
    views = [
        buffers[placement != home][start : start + rows * size].view(rows, size)
        for (rows, _, _), size, placement, start in zip(shapes, sizes, placements, starts, strict=True)
    ]
    numbers = [["fp32", "fp16", "int8", "int4", "int2", "bf16"].index(format) for _, _, format in shapes]
    return [
        *buffers,
        torch.tensor(placements, dtype=torch.int32, device=device),
        torch.tensor(starts, device=device),
        torch.tensor(numbers, dtype=torch.uint8, device=device),
        torch.tensor([0, *(dim for _, dim, _ in shapes)], device=device).cumsum(0).int(),
    ], views


def draw_updates(views, count):
    """The next four arguments of `emb_inplace_update`."""
    tables = torch.randint(len(views), (count,), dtype=torch.int32)
    heights, sizes = torch.tensor([view.shape for view in views])[tables].unbind(1)
    offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    payload = torch.randint(256, (int(offsets[-1]),), dtype=torch.uint8)
    return [tensor.to(views[0].device) for tensor in (payload, tables, (torch.rand(count) * heights).long(), offsets)]


def updated(views, payload, tables, rows, offsets, skip=()):
    """Copies of the tables after the updates, made one at a time."""
    results, payload = [view.cpu().clone() for view in views], payload.cpu()
    for n, (table, row, start) in enumerate(zip(tables.tolist(), rows.tolist(), offsets.tolist(), strict=False)):
        if n not in skip:
            results[table][row] = payload[start : start + results[table].shape[1]]
    return results


def same(actual, expected):
    return all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(actual, expected, strict=True))


def skips_bad_updates(device):
    """CUDA kernels apply the good updates of a call that has a bad one. The others write nothing."""
    return dispatch.NATIVE.get(device) == "cuda"
