"""Gathers ranges of columns from several matrices. See `csrc/sparse/columns.h`."""

import functools
import math
from itertools import accumulate

import torch
from torch import Tensor

from opspack.runtime import cpu, cuda, descriptors
from opspack.runtime.dispatch import Backends
from opspack.runtime.fields import Fields
from opspack.runtime.integers import ceil_div, gcd, pin
from opspack.runtime.plans.tape import refuse
from opspack.runtime.sources import constants
from opspack.sparse.routing import Layer, Piece, Routing

_C = constants("sparse/columns.cu")
_SOURCE = descriptors.Record("sparse/columns.h", "Source", input="i", column="i")
_RANGE = descriptors.Record("sparse/columns.h", "Range", input="i", column="i", bytes="q")


class Gather:
    """One layer, with the tables that the kernels read. It lives as long as the process."""

    def __init__(self, layer: Layer, widths: tuple[int, ...]) -> None:
        self.inputs = sorted({piece.input for piece in layer} - {-1})
        self.joins = len(self.inputs) > _C.kMaxInputs  # Then the inputs are concatenated first.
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
        if self.joins:
            refuse("torch joins more inputs than a kernel takes")
            return [torch.cat(own, 1)]
        return [t if t.stride(1) == 1 else t.contiguous() for t in own]

    def _packs(self, device: torch.device, itemsize: int, pack: int) -> int:
        """The address of a `Source` for each pack of a row."""
        sources = bytearray()
        for number, column, width in self.pieces:
            for at in range(column * itemsize // pack, (column + width) * itemsize // pack):
                sources += _SOURCE.pack(input=number, column=at)
        return descriptors.address(device, bytes(sources))

    def _ranges(self, device: torch.device, itemsize: int) -> int:
        """The address of a `Range` for each piece."""
        ranges = (_RANGE.pack(input=n, column=c * itemsize, bytes=w * itemsize) for n, c, w in self.pieces)
        return descriptors.address(device, b"".join(ranges))


@functools.cache
def gathers(spelled: str, transposed: bool) -> list[list[Gather]]:
    """The layers of each output."""
    routing = Routing.of(spelled, transposed)
    return [[Gather(layer, routing.input_widths) for layer in layers] for layers in routing.layers]


def _fields(out: Tensor, operands: list[Tensor], pieces: int, count: int) -> Fields:
    (rows, width), itemsize = out.shape, out.element_size()
    inputs = [{"data": t, "stride": t.stride(0) * itemsize} for t in operands]
    inputs += [{"data": None, "stride": 0}] * (_C.kMaxInputs - len(inputs))
    return {"out": out, "pieces": pieces, "count": count, "rows": rows, "row_bytes": width * itemsize, "inputs": inputs}


def _gather_cuda(out: Tensor, tensors: list[Tensor], gather: Gather) -> None:
    operands, (rows, width), itemsize = gather.operands(tensors), out.shape, out.element_size()
    steps = [number for t in operands for number in (t.data_ptr(), t.stride(0) * itemsize)]
    pack = pin(gcd(16, gather.unit * itemsize, out.data_ptr(), *steps))
    packs = width * itemsize // pack
    fields = _fields(out, operands, gather.packs(out.device, itemsize, pack), packs)
    kernel = cuda.kernel(out.device, "sparse/columns.cu", "gather_columns", fields, PACK=pack)
    kernel(ceil_div(rows * packs, _C.kThreads * _C.kUnroll), _C.kThreads)


def _gather_cpu(out: Tensor, tensors: list[Tensor], gather: Gather) -> None:
    fields = _fields(out, gather.operands(tensors), gather.ranges(out.device, out.element_size()), len(gather.pieces))
    cpu.kernel("sparse/columns.cpp", "gather_columns", fields)()


def _gather_reference(out: Tensor, tensors: list[Tensor], gather: Gather) -> None:
    operands = gather.operands(tensors)
    parts = [out.new_zeros(len(out), w) if n < 0 else operands[n][:, c : c + w] for n, c, w in gather.pieces]
    torch.cat(parts, 1, out=out)


gather_columns = Backends(_gather_cuda, _gather_cpu, _gather_reference)
"""`gather_columns(device, out, tensors, gather)`, for an `out` that is not empty."""
