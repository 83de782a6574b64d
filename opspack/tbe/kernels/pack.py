"""Packs features into one batch: the CUDA, CPU and reference backends. See `csrc/tbe/pack.h`."""

from typing import NamedTuple

import torch
from torch import Tensor

from opspack.runtime import cpu, cuda, descriptors
from opspack.runtime import faults as record
from opspack.runtime.dispatch import Backends
from opspack.runtime.fields import Fields
from opspack.runtime.integers import ceil_div, maximum, minimum
from opspack.runtime.sources import Define, constants
from opspack.tbe import faults
from opspack.tbe.kernels.records import Lookups
from opspack.tbe.kernels.reference import bad_offset, first_of
from opspack.tbe.layout import Layout

_C = constants("tbe/pack.cu")
_FORM = descriptors.Record(
    "tbe/pack.h", "Form", rows="I", padding="i", wide_ids="B", wide_offsets="B", mean="B", raw="B"
)
_NO_INPUT = dict.fromkeys(["ids", "count", "stride", "offsets", "weights"], 0)


class Input(NamedTuple):
    """One feature. The ids are a vector of any stride; the others are contiguous, and the weights fp32."""

    ids: Tensor
    offsets: Tensor | None
    weights: Tensor | None


def _forms(layout: Layout, inputs: list[Input]) -> bytes:
    return b"".join(
        _FORM.pack(
            rows=layout.tables[use.table].rows,
            padding=use.padding,
            wide_ids=ids.dtype == torch.int64,
            wide_offsets=offsets is not None and offsets.dtype == torch.int64,
            mean=use.pooling == "mean",
            raw=use.table in layout.dynamic,
        )
        for use, (ids, offsets, _) in zip(layout.uses, inputs, strict=True)
    )


def _launches(layout: Layout, inputs: list[Input], batch: int, result: Lookups) -> list[Fields]:
    """`PackArgs` of `pack.h`, for each launch."""
    device = result.indices.device
    shared = {
        "ids": result.indices,
        "offsets": result.offsets,
        "weights": result.weights,
        "capacity": result.indices.shape[0],
        "batch": batch,
        "forms": descriptors.address(device, _forms(layout, inputs)),
        "offset_faults": record.slot(device),
        "id_faults": None if layout.bounds == "ignore" else record.slot(device, warning=layout.bounds == "warn"),
        "first_code": faults.first_pack_code(layout),
    }
    fields = [
        {"ids": ids, "count": ids.shape[0], "stride": ids.stride(0), "offsets": offsets, "weights": weights}
        for ids, offsets, weights in inputs
    ]
    launches: list[Fields] = []
    for first in range(0, len(fields), _C.kMaxInputs):
        own = fields[first : first + _C.kMaxInputs]
        padded = own + [_NO_INPUT] * (_C.kMaxInputs - len(own))
        launches.append({**shared, "first": first, "count": len(own), "total": len(fields), "inputs": padded})
    return launches


def _macros(layout: Layout, result: Lookups) -> dict[str, Define]:
    weighted = result.weights is not None
    return {"POOLED": layout.pooled, "WEIGHTED": weighted, "MEAN": layout.has_means, "INDEX": result.indices.dtype}


def _on_cpu(layout: Layout, inputs: list[Input], batch: int, result: Lookups) -> None:
    for fields in _launches(layout, inputs, batch, result):
        cpu.kernel("tbe/pack.cpp", "tbe_pack", fields, **_macros(layout, result))()


def _on_cuda(layout: Layout, inputs: list[Input], batch: int, result: Lookups) -> None:
    device, lanes = result.indices.device, _C.kMeanLanes if layout.has_means else 1
    for fields in _launches(layout, inputs, batch, result):
        threads = maximum(ceil_div(fields["capacity"], _C.kAtOnce), fields["count"] * batch * lanes, 1)
        blocks = minimum(ceil_div(threads, _C.kThreads), 1024 // _C.kThreads * cuda.multiprocessors(device))
        cuda.kernel(device, "tbe/pack.cu", "tbe_pack", fields, **_macros(layout, result))(blocks, _C.kThreads)


def _reference(layout: Layout, inputs: list[Input], batch: int, result: Lookups) -> None:
    result.indices.fill_(-1)
    result.offsets.zero_()
    if result.weights is not None:
        result.weights.zero_()
    start = 0
    for number, (use, (ids, offsets, weights)) in enumerate(zip(layout.uses, inputs, strict=True)):
        code, ids = faults.first_pack_code(layout) + faults.KINDS * number, ids.long()
        begin, end = 0, len(ids)
        if offsets is None:
            offsets = torch.arange(batch + 1, device=ids.device) * (len(ids) // max(batch, 1))
        elif batch and (fault := bad_offset(offsets, len(ids))):
            record.report(code + fault[0], *fault[1:])
        else:
            begin, end = int(offsets[0]), int(offsets[-1])
        ids = ids[begin:end]
        kept = ids != -1 if use.table in layout.dynamic else (ids >= 0) & (ids < layout.tables[use.table].rows)
        if layout.bounds != "ignore" and (at := first_of(~kept & (ids != -1))) is not None:
            record.report(code + faults.BAD_ID, begin + at, int(ids[at]))
        if not layout.pooled:
            result.indices[start + begin : start + end] = ids.where(kept, -1)
            result.offsets[number + 1] = start = start + len(inputs[number].ids)
            continue
        kept &= ids != use.padding
        result.indices[start : start + len(ids)] = ids.where(kept, -1)
        result.offsets[number * batch + 1 : (number + 1) * batch + 1] = offsets[1:] - begin + start
        if result.weights is not None:
            own = result.weights[start : start + len(ids)]
            own[:] = 1 if weights is None else weights[begin:end]
            if use.pooling == "mean" and batch:
                bags = torch.repeat_interleave(offsets.long().diff())
                own *= 1 / own.new_zeros(batch).index_add_(0, bags, kept.float()).clamp(min=1)[bags]
        start += len(ids)


run = Backends(_on_cuda, _on_cpu, _reference)
