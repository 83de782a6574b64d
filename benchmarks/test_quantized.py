"""Quantized inference: the lookup, in-place row updates, and row-wise quantization."""

import functools
import gc
import itertools
import os
from pathlib import Path

import pytest
import torch

import opspack
from benchmarks.workloads import WORKLOADS
from opspack import quantized

BITS = {"int8": 8, "int4": 4}


@functools.lru_cache(1)
def batches(case, device):
    torch.manual_seed(0)
    drawn = [WORKLOADS[case].on(device).draw(device) for _ in range(4)]
    return [batch._replace(indices=batch.indices.int(), offsets=batch.offsets.int()) for batch in drawn]


def random_rows(rows, dim, bits, device):
    """Packed rows of normal values. A few thousand repeat, which is much quicker to make and no quicker to read."""
    some = quantized.FloatToFusedNBitRowwiseQuantizedSBHalf(torch.randn(4096, dim, device=device), bits, False)
    return some.repeat(-(-rows // len(some)), 1)[:rows]


def build_opspack(workload, format, device):
    tables = [opspack.Table(f"t{i}", shape.rows, shape.dim) for i, shape in enumerate(workload.shapes)]
    module = quantized.QuantizedTableBatchedEmbedding(
        tables, format, pooling=workload.pooling, output_dtype=torch.float16, device=device
    )
    for table in tables:
        module.load_packed(table.name, random_rows(table.rows, table.dim, BITS[format], device))
    return module


def build_fbgemm(workload, format, device):
    """With its defaults: bounds checks on, and rows aligned to 16 bytes on CUDA."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tbe

    # On the CPU it uses one thread unless it is told otherwise, which older releases cannot be.
    os.environ.setdefault("FBGEMM_TBE_MAX_NUM_THREADS", str(torch.get_num_threads()))
    os.environ.setdefault("FBGEMM_TBE_MIN_TABLES_PER_THREAD", "1")
    location = tbe.EmbeddingLocation.DEVICE if device == "cuda" else tbe.EmbeddingLocation.HOST
    module = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", shape.rows, shape.dim, tbe.SparseType(format), location) for shape in workload.shapes],
        pooling_mode=tbe.PoolingMode[workload.pooling.upper()],
        output_dtype=tbe.SparseType.FP16,
        device=device,
    )
    module.initialize_weights()
    for shape, (table, _) in zip(workload.shapes, module.split_embedding_weights(False), strict=True):
        rows = random_rows(shape.rows, shape.dim, BITS[format], device)
        table[:, : rows.shape[1]] = rows
    return module


@pytest.mark.parametrize("name", ["opspack", "fbgemm"])
@pytest.mark.parametrize("format", BITS)
@pytest.mark.parametrize("case", WORKLOADS)
def test_lookup(request, measure, device, case, format, name):
    if name == "fbgemm":
        request.getfixturevalue("fbgemm")
    workload, drawn = WORKLOADS[case].on(device), batches(case, device)
    gc.collect()  # The tables of the contender before.
    module = {"opspack": build_opspack, "fbgemm": build_fbgemm}[name](workload, format, device)
    rotation = itertools.cycle(drawn)
    height, width = workload.output_shape(drawn[0])
    rows = sum(n * (s.dim * BITS[format] // 8 + 4) for n, s in zip(drawn[0].distinct, workload.shapes, strict=True))
    floor = drawn[0].indices.nbytes + drawn[0].offsets.nbytes + rows + 2 * height * width
    measure("quantized lookup", f"{case} {format}", name, lambda: module(*next(rotation)[:2]), floor)


@pytest.mark.parametrize("name", ["opspack", "fbgemm"])
@pytest.mark.parametrize("count", [10_000, 320_000])
def test_inplace_update(request, measure, device, count, name):
    """32 tables of 100,000 int4 rows of 248 columns, which is 128 bytes. Both write to the same kind of memory."""
    tables, rows, dim, size = 32, 100_000, 248, 128
    update = quantized.emb_inplace_update
    if name == "fbgemm":
        folder = Path(request.getfixturevalue("fbgemm").__file__).parent
        torch.ops.load_library(folder / "fbgemm_gpu_embedding_inplace_ops.so")
        update = torch.ops.fbgemm.emb_inplace_update
    torch.manual_seed(0)
    with torch.device(device):
        described = (
            torch.ones(tables * rows * size, dtype=torch.uint8),
            torch.empty(0, dtype=torch.uint8),
            torch.full((tables,), 0 if device == "cuda" else 3, dtype=torch.int32),
            torch.arange(tables) * rows * size,
            torch.full((tables,), 3, dtype=torch.uint8),
            torch.arange(tables + 1, dtype=torch.int32) * dim,
        )
        updates = [
            (
                torch.randint(256, (count * size,), dtype=torch.uint8),
                torch.randint(tables, (count,), dtype=torch.int32),
                torch.randint(rows, (count,)),
                torch.arange(count + 1) * size,
            )
            for _ in range(8)
        ]
    rotation = itertools.cycle(updates)
    floor = count * (2 * size + 20)
    measure("emb_inplace_update", f"{count:,} rows", name, lambda: update(*described, *next(rotation), 16), floor)


@pytest.mark.parametrize("name", ["opspack", "fbgemm"])
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("what", ["quantize", "dequantize"])
def test_codec(request, measure, device, what, bits, name):
    library = quantized
    if name == "fbgemm":
        request.getfixturevalue("fbgemm")
        library = torch.ops.fbgemm
    torch.manual_seed(0)
    values = torch.randn(1_000_000 if device == "cuda" else 50_000, 128, device=device)
    if bits == 8:
        encode, decode = library.FloatToFused8BitRowwiseQuantized, library.Fused8BitRowwiseQuantizedToFloatOrHalf
    else:
        encode = functools.partial(library.FloatToFusedNBitRowwiseQuantizedSBHalf, bit_rate=bits)
        decode = functools.partial(library.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf, bit_rate=bits)
    packed = encode(values)
    call = (lambda: encode(values)) if what == "quantize" else (lambda: decode(packed))
    measure("row-wise quantization", f"{what} {bits} bits", name, call, values.nbytes + packed.nbytes)
