"""The offsets of permuted segments, or of whole keys. See `csrc/sparse/keys.h`; the scan is the jagged family's."""

from torch import Tensor

from opspack.jagged import faults
from opspack.jagged.kernels import scan
from opspack.jagged.kernels.offsets import ENDLESS, ints_fields
from opspack.runtime import cpu, cuda
from opspack.runtime.dispatch import Backends
from opspack.runtime.faults import slot
from opspack.runtime.fields import Fields
from opspack.runtime.integers import ceil_div, minimum
from opspack.runtime.sources import constants

_C = constants("sparse/keys.cu")
_ITEMS = 4  # Lengths that a thread copies.


def _measure_fields(sums: Tensor, permuted: Tensor, lengths: Tensor, picks: Tensor, chunk: int, code: int) -> Fields:
    return {
        "sums": sums,
        "permuted": permuted,
        "lengths": lengths,
        "picks": ints_fields(picks),
        "keys": sums.shape[0],
        "selected": permuted.shape[0],
        "batch": permuted.shape[1],
        "chunk": chunk,
        "fault": slot(sums.device),
        "code": code + faults.NEGATIVE_LENGTH,
    }


def _measure_cuda(sums: Tensor, permuted: Tensor, lengths: Tensor, picks: Tensor, code: int) -> None:
    selected, batch = permuted.shape
    threads = minimum(_C.kMaxThreads, _C.kWarp * (batch // (_C.kWarp * _ITEMS) + 1))
    fields = _measure_fields(sums, permuted, lengths, picks, threads * _ITEMS, code)
    kernel = cuda.kernel(sums.device, "sparse/keys.cu", "measure_keys", fields, LENGTH=lengths.dtype)
    kernel(sums.shape[0] + selected * ceil_div(batch, threads * _ITEMS), threads)


def _measure_cpu(sums: Tensor, permuted: Tensor, lengths: Tensor, picks: Tensor, code: int) -> None:
    fields = _measure_fields(sums, permuted, lengths, picks, 0, code)
    cpu.kernel("sparse/keys.cpp", "measure_keys", fields, LENGTH=lengths.dtype)()


def _measure_reference(sums: Tensor, permuted: Tensor, lengths: Tensor, picks: Tensor, code: int) -> None:
    faults.report_first(code + faults.NEGATIVE_LENGTH, lengths < 0, lengths)
    faults.report_first(code + faults.BAD_PICK, (picks < 0) | (picks >= len(lengths)), picks)
    sums.copy_(lengths.sum(1))
    permuted.copy_(lengths[picks])


_measure = Backends(_measure_cuda, _measure_cpu, _measure_reference)


def scan_permuted(out: tuple[Tensor, Tensor, Tensor], lengths: Tensor, rows: int, picks: Tensor, code: int) -> None:
    """Fills in the offsets of the segments before and after, and the permuted lengths."""
    (source, target, selected), device = out, lengths.device
    if lengths.dim() == 2:
        sums = source.new_empty(lengths.shape[0])
        _measure(device, sums, selected, lengths, picks, code)
        lengths, selected = sums, source.new_empty(picks.shape[0])
    scan.plan_selection(device, (source, target, selected), lengths, rows, picks, None, ENDLESS, code)
