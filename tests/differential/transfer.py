"""Draws for the masked ops and the buffer pair."""

import contextlib
import math
from functools import partial

import torch

import opspack
from tests.differential.draws import quarters
from tests.differential.harness import Call, differentiated
from tests.guards import POISON
from tests.transfer.helpers import FUNCTIONAL, IN_PLACE, deterministic, random_bits

_DTYPES = [torch.float32, torch.float16, torch.uint8, torch.bool, torch.int64, torch.complex64]
_bits = partial(random_bits, below=POISON)  # The harness takes poison in a result for unwritten memory.


def _shapes(draw):
    """The shapes of a table and of a list of rows, and an index for each of those, of which some are negative."""
    row = draw.choice([(draw.width(),), (draw.width(),), (draw.size(4), draw.width(40)), ()])
    most = draw.budget // (math.prod(row) + 4)
    height, count = draw.size(most), draw.size(most)
    indices = draw.ids(height, count) if draw.chance() else torch.randperm(max(height, count))[:count]
    indices = indices.to(draw.index_dtype)
    indices[(indices >= height) | (torch.rand(count) < draw.choice([0, 0.3]))] = draw.choice([-1, -7, -(2**31)])
    return (height, *row), (count + draw.choice([0, 0, 3]), *row), indices


def _arguments(op, draw, fill):
    table, listed, indices = _shapes(draw)
    count = torch.tensor([draw.size(len(indices))], dtype=draw.offset_dtype) if draw.chance() else None
    draw.spoil(indices, indices, count, edges=[table[0], len(indices) + 1])
    dst, values = (table, listed) if op == "put" else (listed, table)
    return fill(dst), indices, fill(values), count


def _functional(op, draw):
    dtype = draw.choice([torch.float32, torch.float64])  # torch sums a repeated row's gradient in this dtype.
    return differentiated(FUNCTIONAL[op], *_arguments(op, draw, lambda shape: quarters(*shape, dtype=dtype)))


def _in_place(op, draw):
    dst, indices, values, count = _arguments(op, draw, partial(_bits, dtype=draw.choice(_DTYPES)))
    targets = indices[indices >= 0]
    races = op == "put" and len(targets.unique()) < len(targets)
    host_side, options = draw.choice(["dst", "values", None]), (draw.chance(0.3), draw.choice([-1, 1, 5]))

    def run(side):
        own_dst, own_values = side.put(dst, pinned=host_side == "dst"), side.put(values, pinned=host_side == "values")
        own_indices, own_count = side.put([indices, count])
        with deterministic() if races else contextlib.nullcontext():
            return IN_PLACE[op](own_dst, own_indices, own_values, own_count, *options)

    return Call(run)


def _pair(draw):
    (shape, _, rows), dtype = _shapes(draw), draw.choice(_DTYPES)
    host, dev = _bits(shape, dtype), _bits(shape, dtype)
    draw.spoil(rows, edges=[shape[0]])
    rows = draw.choice([rows, rows, rows, None, slice(draw.size(shape[0]), draw.size(shape[0]))])
    direction, non_blocking = draw.choice(["sync_to_device", "sync_to_host"]), draw.chance()

    def run(side):
        pair = opspack.HostDeviceBufferPair.from_tensor(host, side.device)
        pair.dev.copy_(dev)
        getattr(pair, direction)(side.put(rows), non_blocking)
        pair.wait()
        return pair.host, pair.dev

    return Call(run)


CASES = {
    **{function.__name__: partial(_functional, op) for op, function in FUNCTIONAL.items()},
    **{function.__name__: partial(_in_place, op) for op, function in IN_PLACE.items()},
    "HostDeviceBufferPair": _pair,
}
