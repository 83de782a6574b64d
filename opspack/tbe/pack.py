"""The op that packs features, each in tensors of its own, into the batch that a lookup takes."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from opspack.meta import tbe_pack as meta
from opspack.runtime.operators import operator
from opspack.tbe.kernels import pack as kernels
from opspack.tbe.kernels.records import Lookups
from opspack.tbe.layout import Layout


@operator("tbe_pack", meta.pack)
def pack(tensors: list[Tensor], forms: str, spec: str) -> tuple[Tensor, Tensor, Tensor]:
    """The per-sample weights, indices and offsets of a lookup with `spec`. The first are empty if it needs none.

    `forms` says what `tensors` are; see `meta/tbe_pack.py`. They are one list, since an AOTInductor package of torch
    2.11 hands an op `None` for an empty one.
    """
    layout = Layout.of(spec)
    found, batch = meta.inputs(layout, tensors, forms)
    weights, indices, offsets = meta.empty_batch(layout, found, batch, forms)
    inputs = [_ready(*feature) for feature in found]
    if keys := meta.parse(forms)[1]:
        (shared,) = inputs
        assert shared.offsets is not None
        inputs = [shared._replace(offsets=shared.offsets.narrow(0, key * batch, batch + 1)) for key in keys]
    result = Lookups(indices, offsets, weights if meta.is_weighted(layout, forms) else None)
    kernels.run(indices.device, layout, inputs, batch, result)
    return weights, indices, offsets


def _ready(ids: Tensor, offsets: Tensor | None, weights: Tensor | None) -> kernels.Input:
    return kernels.Input(
        ids if ids.ndim == 1 else ids.contiguous().view(ids.numel()),
        None if offsets is None else offsets.contiguous(),
        None if weights is None else weights.float().contiguous(),
    )


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, ctx.forms, ctx.spec = inputs
    ctx.wanted = [own.dtype if own.requires_grad else None for own in tensors]
    ctx.save_for_backward(output[2], *(own for own in tensors if not own.is_floating_point()))


def _backward(ctx: Any, grad: Tensor, _indices: Tensor, _offsets: Tensor) -> tuple[Any, ...]:
    """Takes each weight's gradient from where the weight was packed."""
    packed_offsets, *integers = ctx.saved_tensors
    layout, unweighted = Layout.of(ctx.spec), ctx.forms.replace(meta.WEIGHTED, meta.JAGGED)
    if layout.has_means:
        grad = grad * pack(integers, unweighted, layout.unchecked)[0]
    (letters, keys, _), batch = meta.parse(ctx.forms), (packed_offsets.shape[0] - 1) // len(layout.uses)
    found = meta.by_input(integers, meta.parse(unweighted)[0])
    numbers = [own[2] for own in meta.by_input([*range(len(ctx.wanted))], letters)]
    results: list[Any] = [None] * len(ctx.wanted)
    for feature in range(len(layout.uses)):
        (ids, offsets, _), number = found[0 if keys else feature], numbers[0 if keys else feature]
        if number is None or ctx.wanted[number] is None:
            continue
        first = keys[feature] * batch if keys else 0
        begin, end = offsets.select(0, first), offsets.select(0, first + batch)
        positions = torch.arange(ids.shape[0], device=grad.device)
        places = (positions - begin + packed_offsets.select(0, feature * batch)).clamp(0, grad.shape[0] - 1)
        taken, earlier = grad.index_select(0, places).to(ctx.wanted[number]), results[number]
        results[number] = taken.where((positions >= begin) & (positions < end), 0 if earlier is None else earlier)
    return results, None, None


def _refuse_vmap(*_: Any) -> NoReturn:
    raise NotImplementedError("torch.vmap cannot batch a lookup by name; call it in a loop, or on one larger batch")


pack.register_autograd(_backward, setup_context=_setup)
pack.definition.register_vmap(_refuse_vmap)
