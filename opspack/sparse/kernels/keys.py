"""Plans a permutation of segments, or of whole keys. See `csrc/sparse/keys.h`; the scan is the jagged family's."""

from torch import Tensor

from opspack.jagged import faults as problems
from opspack.jagged.kernels import scan
from opspack.jagged.kernels.offsets import ENDLESS, ints_fields
from opspack.runtime import cpu, cuda, faults
from opspack.runtime.dispatch import Backends

_MAX_THREADS = 1024
_ITEMS = 4  # Lengths that a thread copies.


def _measure_fields(sums: Tensor, permuted: Tensor, lengths: Tensor, picks: Tensor, chunk: int, code: int) -> list[int]:
    pointers = sums.data_ptr(), permuted.data_ptr(), lengths.data_ptr(), *ints_fields(picks)
    alarm = faults.slot(sums.device), code + problems.NEGATIVE_LENGTH
    return [*pointers, sums.shape[0], *permuted.shape, chunk, *alarm]


def _measure_cuda(sums: Tensor, permuted: Tensor, lengths: Tensor, picks: Tensor, code: int) -> None:
    selected, batch = permuted.shape
    threads = min(_MAX_THREADS, 32 * (batch // (32 * _ITEMS) + 1))
    blocks = sums.shape[0] + selected * -(-batch // (threads * _ITEMS))
    kernel = cuda.kernel(sums.device, "sparse/keys.cu", "measure_keys", LENGTH=lengths.dtype)
    kernel(blocks, threads, *_measure_fields(sums, permuted, lengths, picks, threads * _ITEMS, code))


def _measure_cpu(sums: Tensor, permuted: Tensor, lengths: Tensor, picks: Tensor, code: int) -> None:
    kernel = cpu.kernel("sparse/keys.cpp", "measure_keys", LENGTH=lengths.dtype)
    kernel(*_measure_fields(sums, permuted, lengths, picks, 0, code))


def _measure_reference(sums: Tensor, permuted: Tensor, lengths: Tensor, picks: Tensor, code: int) -> None:
    problems.report_first(code + problems.NEGATIVE_LENGTH, lengths < 0, lengths)
    problems.report_first(code + problems.BAD_PICK, (picks < 0) | (picks >= len(lengths)), picks)
    sums.copy_(lengths.sum(1))
    permuted.copy_(lengths[picks])


_measure = Backends(_measure_cuda, _measure_cpu, _measure_reference)


def plan_permute(plan: scan.Plan, lengths: Tensor, rows: int, picks: Tensor, code: int) -> None:
    """Fills in the offsets of the segments before and after, and the permuted lengths."""
    (source, target, selected), device = plan, lengths.device
    if lengths.dim() == 2:
        sums = source.new_empty(lengths.shape[0])
        _measure(device, sums, selected, lengths, picks, code)
        lengths, selected = sums, source.new_empty(picks.shape[0])
    scan.plan_selection(device, (source, target, selected), lengths, rows, picks, None, ENDLESS, code)
