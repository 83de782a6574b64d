"""Draws for the quantized lookup, the row updates and the codecs."""

from functools import partial

import torch

import opspack
from tests.differential import embeddings
from tests.differential.draws import FLOATS, quarters
from tests.differential.harness import Call
from tests.quantized import plain

_MIXES = [["int8"], ["int4"], ["int2", "fp16"], ["int8", "int4", "bf16"], ["fp32"], plain.FORMATS]


def _rows(table, format):
    """Packed rows of positive multiples of 1/4."""
    rows = plain.pack(quarters(table.rows, table.dim, positive=True), format)
    if format in plain.BITS:
        rows[:, :4] = (quarters(table.rows, 2, positive=True).clamp(max=0.5) * 2).half().view(torch.uint8)
    return rows


def _served(draw):
    """A model, and a function that makes its quantized module on a device."""
    mix = draw.option("formats", _MIXES)
    model = embeddings.Model.of(draw, least_tables=len(mix))
    formats = {table.name: mix[number % len(mix)] for number, table in enumerate(model.tables)}
    rows = {t.name: _rows(t, formats[t.name]) for t in model.tables}
    options = {"output_dtype": draw.option("dtype", FLOATS), "row_alignment": draw.option("alignment", [4, 16, 128])}

    def build(device):
        module = opspack.QuantizedTableBatchedEmbedding(
            model.tables, formats, device=device, **model.options, **options
        )
        module.weight.fill_(255)  # NaNs, should a kernel use what lies between the tables.
        for name, packed in rows.items():
            module.load_packed(name, packed)
        return module

    return model, formats, build


def _lookup(draw):
    model, _, build = _served(draw)
    batch = model.batch(draw, positive=True)
    return Call(lambda side: build(side.device)(*side.put(batch)), draw.option("dtype", FLOATS))


def _update_rows(draw):
    model, formats, build = _served(draw)
    table, packed = draw.choice(model.tables), draw.chance()
    rows = draw.ids(table.rows, draw.size(draw.budget // (table.dim + 8)))
    values = torch.randn(len(rows), table.dim).to(draw.option("dtype", FLOATS))
    values = plain.pack(values, formats[table.name]) if packed else values
    draw.spoil(rows, edges=[table.rows])

    def run(side):
        module = build(side.device)
        (module.update_packed_rows if packed else module.update_rows)(table.name, *side.put([rows, values]))
        return module.weight, module.dequantize(table.name)

    return Call(run)


def _inplace_update(draw):
    alignment, count = draw.choice([1, 4, 16]), draw.size(8, 1)
    dims = [draw.size(300, 1) for _ in range(count)]
    shapes = [(draw.size(draw.budget // (dim * count), 1), dim, draw.choice(plain.FORMATS)) for dim in dims]
    described, views = plain.describe(shapes, alignment, placements=draw.choices([3, 3, 1], k=count))
    payload, tables, rows, offsets = plain.draw_updates(views, draw.size(draw.budget // (max(dims) + 16)))
    updates = [tables.to(draw.offset_dtype), rows.to(draw.index_dtype), offsets if draw.chance() else offsets[:-1]]
    heights = torch.tensor([len(view) for view in views]) if draw.chance() else None
    draw.spoil(*updates, *updates, *described[3:], heights, edges=[count, len(views[0]), len(payload)])

    def run(side):
        buffers = [buffer.to(side.device, copy=True) for buffer in described[:2]]
        placements = described[2].masked_fill(described[2] == 3, 0) if side.device == "cuda" else described[2]
        arguments = side.put([placements, *described[3:], payload, *updates])
        opspack.emb_inplace_update(*buffers, *arguments, alignment, rows_per_table=side.put(heights))
        return buffers

    return Call(run)


def _tracker(draw):
    model = embeddings.Model.of(draw)
    build, coarsest = embeddings.builder(draw, model, positive=True)
    batch = model.batch(draw, positive=True)

    def run(side):
        module = build(side.device)
        tracker = opspack.RowTracker(module)
        results = embeddings.train(module, opspack.optim.SGD(module.parameters(), lr=0.125), side, batch)
        return results, tracker.take()

    return Call(run, coarsest)


def _leading(draw, dim):
    rows = draw.size(draw.budget // (dim + 8))
    return (rows,) if draw.chance(0.8) else (3, rows // 3)


def _quantize(any_bits, draw):
    """A malformed draw has values that are not finite. They are no error, and every backend gives the same bytes."""
    dim = draw.width() if draw.chance(0.95) else 0
    leading, kinds = _leading(draw, dim), plain.hard_values(max(dim, 1))[:, :dim]
    values = kinds[torch.randint(len(kinds), leading)].to(draw.option("dtype", FLOATS))
    if draw.malformed:
        values[torch.rand(values.shape) < 0.3 / max(dim, 1)] = draw.choice([torch.nan, torch.inf, -torch.inf, -0.0])
    if not any_bits:
        return Call(lambda side: opspack.FloatToFused8BitRowwiseQuantized(side.put(values)))
    options = draw.option("bits", [4, 8, 2]), draw.chance()
    return Call(lambda side: opspack.FloatToFusedNBitRowwiseQuantizedSBHalf(side.put(values), *options))


def _dequantize(any_bits, draw):
    """A malformed draw has any bytes for its scales and biases."""
    bits = draw.option("bits", [4, 8, 2]) if any_bits else 8
    wide_header, last = not any_bits and draw.option("wide header", [True, False]), draw.chance()
    leading = _leading(draw, (size := draw.width()) * 8 // bits)
    header = torch.randn(*leading, 2).to(torch.float32 if wide_header else torch.float16).view(torch.uint8)
    codes = torch.randint(256, (*leading, size), dtype=torch.uint8)
    header = torch.randint_like(header, 256) if draw.malformed else header
    packed, dtype = torch.cat([codes, header] if last else [header, codes], -1), draw.option("dtype", FLOATS)
    if any_bits:
        return Call(lambda s: opspack.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(s.put(packed), bits, dtype, last))
    return Call(lambda s: opspack.Fused8BitRowwiseQuantizedToFloatOrHalf(s.put(packed), dtype, last, wide_header))


CASES = {
    "QuantizedTableBatchedEmbedding": _lookup,
    "QuantizedTableBatchedEmbedding-update": _update_rows,
    "emb_inplace_update": _inplace_update,
    "RowTracker": _tracker,
    "FloatToFused8BitRowwiseQuantized": partial(_quantize, False),
    "FloatToFusedNBitRowwiseQuantizedSBHalf": partial(_quantize, True),
    "Fused8BitRowwiseQuantizedToFloatOrHalf": partial(_dequantize, False),
    "FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf": partial(_dequantize, True),
}
