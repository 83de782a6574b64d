"""Plans a permutation of segments, or of whole keys. See `csrc/sparse/keys.h`; the scan is the jagged family's."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from opspack.jagged import problems
from opspack.jagged.kernels import scan
from opspack.jagged.kernels.offsets import ENDLESS, ints_fields
from opspack.runtime import cpu, cuda, faults
from opspack.runtime.dispatch import Backends

_MAX_THREADS = 1024
_ITEMS = 4  # Lengths that a thread copies.

Plan = tuple[Tensor, Tensor, Tensor]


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


def _plan(
    measure: Callable[..., None],
    run: Callable[..., None],
    plan: Plan,
    lengths: Tensor,
    rows: int,
    picks: Tensor,
    code: int,
) -> None:
    source, target, selected = plan
    if lengths.dim() == 2:
        sums = source.new_empty(lengths.shape[0])
        measure(sums, selected, lengths, picks, code)
        lengths, selected = sums, source.new_empty(picks.shape[0])
    scan._plan(
        lambda job: run(job._replace(code=code)), (source, target, selected), lengths, rows, picks, None, ENDLESS
    )


def _plan_reference(plan: Plan, lengths: Tensor, rows: int, picks: Tensor, code: int) -> None:
    problems.report_first(code + problems.NEGATIVE_LENGTH, lengths < 0, lengths)
    sizes = lengths.sum(1) if lengths.dim() == 2 else lengths.long()
    problems.report_first(code + problems.TOO_MANY_ROWS, sizes.clamp(max=rows + 1).cumsum(0) > rows, sizes)
    problems.report_first(code + problems.BAD_PICK, (picks < 0) | (picks >= len(lengths)), picks)
    for offsets, terms in zip(plan, (sizes, sizes[picks]), strict=False):
        offsets.copy_(torch.nn.functional.pad(terms.cumsum(0), (1, 0)))
    plan[2].copy_(lengths[picks])


plan_permute = Backends(
    partial(_plan, _measure_cuda, scan._run_cuda), partial(_plan, _measure_cpu, scan._run_cpu), _plan_reference
)
"""`plan_permute(device, plan, lengths, rows, picks, code)`"""
