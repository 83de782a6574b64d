"""Sums over segments."""

from torch import Tensor

from opspack.jagged.cumsum import checked_offsets
from opspack.jagged.kernels.offsets import Offsets
from opspack.jagged.reductions import jagged_reduce
from opspack.meta import sparse as meta
from opspack.runtime.operators import operator
from opspack.runtime.tracing import traceable
from opspack.sparse.kernels.segments import sum_segments

_BOUND = "len(values) / batch_size"


@operator("sparse_sum_integers", meta.sum_integers)
def _sum_integers(values: Tensor, csr_seg: Tensor, batch_size: int) -> Tensor:
    out = meta.sum_integers(values, csr_seg, batch_size)
    offsets = Offsets.of(csr_seg, values.shape[0] // batch_size, "csr_seg", _BOUND)
    sum_segments(out.device, out, values.contiguous(), offsets, batch_size)
    return out


@traceable
def segment_sum_csr(batch_size: int, csr_seg: Tensor, values: Tensor) -> Tensor:
    """The sums of `values[csr_seg[i] * batch_size : csr_seg[i + 1] * batch_size]`, in the dtype of `values`."""
    values = values if values.dim() == 1 else values.reshape(-1)
    if not values.is_floating_point():
        return _sum_integers(values, csr_seg, batch_size)
    meta.count_sums(values, csr_seg, batch_size)
    return jagged_reduce(
        values, checked_offsets(csr_seg, values.shape[0] // batch_size, "csr_seg", _BOUND) * batch_size
    )
