"""The op that packs features, each in tensors of its own, into the batch that a lookup takes."""

from typing import Any

import torch
from torch import Tensor

from opspack.meta import tbe_pack as meta
from opspack.runtime.operators import operator
from opspack.tbe.kernels import pack as kernels
from opspack.tbe.kernels.records import Lookups
from opspack.tbe.layout import Layout


@operator("tbe_pack", meta.pack)
def pack(
    weights: list[Tensor], ids: list[Tensor], offsets: list[Tensor], forms: str, keys: list[int], spec: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The per-sample weights, indices and offsets of a lookup with `spec`. The first are empty if it needs none.

    `forms` has a letter for each feature, which says what it has in the lists; see `meta/tbe_pack.py`. With `keys`, the
    features share the one entry of each list: it holds `keys[-1]` keys, and feature `f` is the key `keys[f]`.
    """
    layout = Layout.of(spec)
    features, batch = meta.features(layout, weights, ids, offsets, forms, keys)
    result = meta.empty_batch(layout, ids, batch, bool(weights))
    if keys:
        shared = _ready(*features[0])
        assert shared.offsets is not None
        inputs = [shared._replace(offsets=shared.offsets.narrow(0, key * batch, batch + 1)) for key in keys[:-1]]
    else:
        inputs = [_ready(*feature) for feature in features]
    packed = Lookups(result[1], result[2], result[0] if weights or layout.has_means else None)
    kernels.run(ids[0].device, layout, inputs, batch, packed)
    return result


def _ready(ids: Tensor, offsets: Tensor | None, weights: Tensor | None) -> kernels.Input:
    return kernels.Input(
        ids if ids.ndim == 1 else ids.contiguous().view(ids.numel()),
        None if offsets is None else offsets.contiguous(),
        None if weights is None else weights.float().contiguous(),
    )


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    weights, ids, offsets, ctx.forms, ctx.keys, ctx.spec = inputs
    ctx.weights, ctx.id_count = [(own.dtype, own.requires_grad) for own in weights], len(ids)
    ctx.save_for_backward(output[2], *ids, *offsets)


def _backward(ctx: Any, grad: Tensor, _indices: Tensor, _offsets: Tensor) -> tuple[Any, ...]:
    """Takes each weight's gradient from where the weight was packed."""
    packed_offsets, *saved = ctx.saved_tensors
    ids, offsets, forms, keys = saved[: ctx.id_count], saved[ctx.id_count :], ctx.forms, ctx.keys
    layout = Layout.of(ctx.spec)
    if layout.has_means:
        grad = grad * pack([], ids, offsets, forms.replace(meta.WEIGHTED, meta.JAGGED), keys, layout.unchecked)[0]
    batch = (packed_offsets.shape[0] - 1) // len(forms)
    results: list[Any] = [None] * len(ctx.weights)
    for feature, form in enumerate(forms):
        earlier = "" if keys else forms[:feature]
        number = earlier.count(meta.WEIGHTED)
        if form != meta.WEIGHTED or not ctx.weights[number][1]:
            continue
        own, first = offsets[number + earlier.count(meta.JAGGED)], keys[feature] * batch if keys else 0
        begin, end = own.select(0, first), own.select(0, first + batch)
        positions = torch.arange(ids[len(earlier)].shape[0], device=grad.device)
        places = (positions - begin + packed_offsets.select(0, feature * batch)).clamp(0, grad.shape[0] - 1)
        taken = grad.index_select(0, places).to(ctx.weights[number][0])
        results[number] = taken.where(
            (positions >= begin) & (positions < end), 0 if results[number] is None else results[number]
        )
    return results, [None] * len(ids), [None] * len(offsets), None, None if keys else [], None


pack.register_autograd(_backward, setup_context=_setup)
