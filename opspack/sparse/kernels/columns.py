"""Gathers ranges of columns from several matrices. See `csrc/sparse/columns.h`."""

import functools
import math
import struct
from array import array
from itertools import accumulate

import torch
from torch import Tensor

from opspack.runtime import cpu, cuda, driver
from opspack.runtime.dispatch import Backends
from opspack.sparse.plan import Layer, Piece, Plan

_MAX_INPUTS = 16
_THREADS = 256
_TILE_PACKS = 1024


class Gather:
    """One layer, with the tables that the kernels read. It lives as long as the process."""

    def __init__(self, layer: Layer, widths: tuple[int, ...]) -> None:
        self.inputs = sorted({piece.input for piece in layer} - {-1})
        self.joins = len(self.inputs) > _MAX_INPUTS  # Then the inputs are concatenated first.
        starts = accumulate((widths[number] for number in self.inputs), initial=0)
        homes = {
            n: (0, start) if self.joins else (i, 0)
            for i, (n, start) in enumerate(zip(self.inputs, starts, strict=False))
        }
        homes[-1] = -1, 0
        self.pieces = [Piece(homes[p.input][0], homes[p.input][1] + p.column, p.width) for p in layer]
        self.unit = math.gcd(*(number for piece in self.pieces for number in piece[1:]))
        self.packs, self.ranges = functools.cache(self._packs), functools.cache(self._ranges)

    def operands(self, tensors: list[Tensor]) -> list[Tensor]:
        own = [tensors[number] for number in self.inputs]
        return [torch.cat(own, 1)] if self.joins else [t if t.stride(1) == 1 else t.contiguous() for t in own]

    def _packs(self, device: torch.device, itemsize: int, pack: int) -> int:
        """The address of a `Source` for each pack of a row."""
        sources = array("i")
        for number, column, width in self.pieces:
            for at in range(column * itemsize // pack, (column + width) * itemsize // pack):
                sources.extend((number, at))
        return driver.constant(device, sources.tobytes())

    def _ranges(self, itemsize: int) -> array:
        return array("q", b"".join(struct.pack("iiq", n, c * itemsize, w * itemsize) for n, c, w in self.pieces))


@functools.cache
def gathers(plan: str, transposed: bool) -> list[list[Gather]]:
    """The layers of each output."""
    parsed = Plan.of(plan, transposed)
    return [[Gather(layer, parsed.input_widths) for layer in layers] for layers in parsed.layers]


def _input_fields(operands: list[Tensor]) -> list[int]:
    fields = [number for t in operands for number in (t.data_ptr(), t.stride(0) * t.element_size())]
    return fields + [0] * (2 * _MAX_INPUTS - len(fields))


def _gather_cuda(out: Tensor, tensors: list[Tensor], gather: Gather) -> None:
    operands, (rows, width), itemsize = gather.operands(tensors), out.shape, out.element_size()
    inputs = _input_fields(operands)
    pack = math.gcd(16, gather.unit * itemsize, out.data_ptr(), *inputs)
    kernel = cuda.kernel(out.device, "sparse/columns.cu", "gather_columns", PACK=pack)
    packs = width * itemsize // pack
    fields = out.data_ptr(), gather.packs(out.device, itemsize, pack), packs, rows, width * itemsize
    kernel(-(-rows * packs // _TILE_PACKS), _THREADS, *fields, *inputs)


def _gather_cpu(out: Tensor, tensors: list[Tensor], gather: Gather) -> None:
    operands, (rows, width), itemsize = gather.operands(tensors), out.shape, out.element_size()
    fields = out.data_ptr(), gather.ranges(itemsize).buffer_info()[0], len(gather.pieces), rows, width * itemsize
    cpu.kernel("sparse/columns.cpp", "gather_columns")(*fields, *_input_fields(operands))


def _gather_reference(out: Tensor, tensors: list[Tensor], gather: Gather) -> None:
    operands = gather.operands(tensors)
    parts = [out.new_zeros(len(out), w) if n < 0 else operands[n][:, c : c + w] for n, c, w in gather.pieces]
    torch.cat(parts, 1, out=out)


gather_columns = Backends(_gather_cuda, _gather_cpu, _gather_reference)
"""`gather_columns(device, out, tensors, gather)`, for an `out` that is not empty."""
