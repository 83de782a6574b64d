"""The buffers from which a graph reads its batch."""

import functools
import itertools
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from opspack.capture.batch import Batch, Capacities, beyond_values
from opspack.runtime import cuda, faults, sources

_PATH = "capture/stage.cu"


@functools.cache
def _code(name: str) -> int:
    return faults.register(1, lambda _, count, offset: beyond_values(name, offset, count))


class Inputs:
    """`leaves` are a batch's, with a buffer in the place of each tensor."""

    def __init__(self, batch: Batch, capacities: Capacities, device: torch.device) -> None:
        self._tensors = batch.tensors
        self._values_of = {first + 1: first for first in batch.jagged}
        self.leaves = list(batch.leaves)
        with torch.inference_mode(False):  # Their versions show what a step writes to.
            for at in self._tensors:
                shape, dtype = batch.padded_shape(at, capacities), batch.leaves[at].dtype
                self.leaves[at] = torch.empty(shape, dtype=dtype, device=device)
        self.buffers: list[Tensor] = [self.leaves[at] for at in self._tensors]
        self._constants, paths = sources.constants(_PATH), batch.paths()
        self._groups = [
            slice(n, n + self._constants.kCopies) for n in range(0, len(self.buffers), self._constants.kCopies)
        ]
        self._launches = [self._launch(self._tensors[group], paths, device) for group in self._groups]

    def _launch(self, group: list[int], paths: list[str], device: torch.device) -> tuple[cuda.Launch, int]:
        ends = list(itertools.accumulate(-(-self.leaves[at].nbytes // self._constants.kBlockBytes) for at in group))
        buffers = [
            {
                "data": self.leaves[at],
                "bytes": self.leaves[at].nbytes,
                "end_block": end,
                "offset_size": self.leaves[at].itemsize if at in self._values_of else 0,
                "code": _code(paths[at]) if at in self._values_of else 0,
            }
            for at, end in zip(group, ends, strict=True)
        ]
        unset = [0] * self._constants.kCopies
        buffers += buffers[-1:] * (len(unset) - len(buffers))
        fields = {
            "buffers": buffers,
            "sources": unset,
            "sizes": unset,
            "count": len(group),
            "fault": faults.slot(device),
        }
        return cuda.kernel(device, _PATH, "stage", fields), ends[-1]

    def fill(self, batch: Batch, tensors: Sequence[Tensor]) -> None:
        """`tensors` are those of `batch`, on the buffers' device."""
        given = [tensor.resolve_conj().resolve_neg().contiguous() for tensor in tensors]
        sizes = [
            batch.leaves[self._values_of[at]].shape[0] if at in self._values_of else tensor.nbytes
            for at, tensor in zip(self._tensors, given, strict=True)
        ]
        for group, (launch, blocks) in zip(self._groups, self._launches, strict=True):
            launch(blocks, self._constants.kThreads, sources=given[group], sizes=sizes[group])

    def write_back(self, batch: Batch, written: Collection[Tensor]) -> None:
        """What the step has written to its arguments reaches the caller's."""
        for at, buffer in zip(self._tensors, self.buffers, strict=True) if written else ():
            if any(buffer is tensor for tensor in written):
                given = batch.leaves[at]
                given.copy_(buffer[: len(given)] if at in batch.padded else buffer)
