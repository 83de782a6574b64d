"""The jagged matrix products as grouped GEMMs in Triton. Importing this imports Triton.

A program takes one tile of columns for one worker of `csrc/jagged/list_pieces.cu`, and walks that worker's rows.
"""

import triton
import triton.language as tl


@triton.jit
def probe(square):  # type: ignore[no-untyped-def]
    """What the kernels need of Triton. Where this fails too, the machine is at fault and not they."""
    places = square + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    block = tl.load(places)
    tl.store(places, tl.dot(block, block).to(square.dtype.element_ty))


@triton.jit(do_not_specialize=["workers"])
def multiply_dense(  # type: ignore[no-untyped-def]
    out,
    x,
    y,
    pieces,
    workers,
    left,
    right,
    y_segment_stride,
    y_row_stride,
    y_column_stride,
    ROWS: tl.constexpr,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    LEFT_FITS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """out[rows of s] = x[rows of s] y[s]"""
    tiles = (right + RIGHT - 1) // RIGHT
    piece = pieces + tl.program_id(0) // tiles
    segment, first = tl.load(piece), tl.load(piece + workers)
    count = tl.load(piece + workers + workers).to(tl.int32)
    if count > 0:
        rows, inner = tl.arange(0, ROWS)[:, None], tl.arange(0, LEFT)
        columns = (tl.program_id(0) % tiles * RIGHT + tl.arange(0, RIGHT))[None, :]
        y_tile = y + segment * y_segment_stride + (inner[:, None] * y_row_stride + columns * y_column_stride)
        if LEFT_FITS:
            matrix = tl.load(y_tile, (inner[:, None] < left) & (columns < right), other=0.0)
        for done in range(0, count, ROWS):
            live = rows < count - done
            x_tile = x + (first + done) * left + (rows * left + inner[None, :])
            if LEFT_FITS:
                block = tl.load(x_tile, live & (inner[None, :] < left), other=0.0)
                sums = tl.dot(block, matrix, input_precision=PRECISION)
            else:
                sums = tl.full((ROWS, RIGHT), 0, tl.float32)
                for k in range(0, left, LEFT):
                    block = tl.load(x_tile + k, live & (inner[None, :] < left - k), other=0.0)
                    inside = (inner[:, None] < left - k) & (columns < right)
                    part = tl.load(y_tile + k * y_row_stride, inside, other=0.0)
                    sums = tl.dot(block, part, sums, input_precision=PRECISION)
            target = out + (first + done) * right + (rows * right + columns)
            tl.store(target, sums.to(out.dtype.element_ty), live & (columns < right))


@triton.jit(do_not_specialize=["workers", "chunks"])
def multiply_jagged(  # type: ignore[no-untyped-def]
    out,
    x,
    y,
    pieces,
    workers,
    left,
    right,
    partials,
    chunks,
    ROWS: tl.constexpr,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    HAS_PARTIALS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """out[s] = x[rows of s]^T y[rows of s]. A chunk's worker writes a partial result instead."""
    across = (right + RIGHT - 1) // RIGHT
    tiles = (left + LEFT - 1) // LEFT * across
    worker, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    segment, first = tl.load(pieces + worker), tl.load(pieces + worker + workers)
    count = tl.load(pieces + worker + workers + workers).to(tl.int32)
    if segment >= 0:
        rows = tl.arange(0, ROWS)[:, None]
        lines = tile // across * LEFT + tl.arange(0, LEFT)
        columns = (tile % across * RIGHT + tl.arange(0, RIGHT))[None, :]
        sums = tl.full((LEFT, RIGHT), 0, tl.float32)
        for done in range(0, count, ROWS):
            live = rows < count - done
            x_tile = x + (first + done) * left + (rows * left + lines[None, :])
            y_tile = y + (first + done) * right + (rows * right + columns)
            x_block = tl.load(x_tile, live & (lines[None, :] < left), other=0.0)
            y_block = tl.load(y_tile, live & (columns < right), other=0.0)
            sums = tl.dot(tl.trans(x_block), y_block, sums, input_precision=PRECISION)
        places, inside = lines[:, None] * right + columns, (lines[:, None] < left) & (columns < right)
        if HAS_PARTIALS and worker < chunks:
            tl.store(partials + worker.to(tl.int64) * (left * right) + places, sums, inside)
        else:
            tl.store(out + segment * (left * right) + places, sums.to(out.dtype.element_ty), inside)
