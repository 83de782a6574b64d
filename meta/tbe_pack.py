"""The fake kernel of the op that packs features into one batch."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from opspack.meta.tbe import _INTEGERS, _check_count, _expect
from opspack.tbe.layout import FLOATS, Layout

# The forms of a feature.
DENSE = "d"  # Ids, whose first dimension is the batch.
FLAT = "f"  # Ids of any shape, which are not pooled and belong to no sample.
JAGGED = "j"  # Ids and offsets.
WEIGHTED = "w"  # Ids, offsets and weights.

Feature = tuple[Tensor, Tensor | None, Tensor | None]


def batch_error(name: str, size: int, other: str, other_size: int) -> ValueError:
    return ValueError(
        f"feature {name!r} has {size} samples but {other!r} has {other_size}; give all features one batch size. "
        "A Jagged's offsets need batch + 1 entries: the start of each bag, and then the end of the last"
    )


def _check_feature(name: str, form: str, feature: Feature, pooled: bool, device: torch.device) -> int | None:
    """Returns its batch size, if it has one."""
    ids, offsets, weights = feature
    _expect(f"the ids of {name!r}", ids, _INTEGERS, (None,) * (ids.ndim if offsets is None else 1), device)
    if offsets is None:
        if form == FLAT and not pooled:
            return None
        if ids.ndim == 0 or (pooled and ids.ndim > 2):
            raise ValueError(
                f"the ids of {name!r} must have shape [batch] or [batch, length], got {list(ids.shape)}; reshape them"
            )
        return ids.shape[0]
    _expect(f"the offsets of {name!r}", offsets, _INTEGERS, (None,), device)
    if guard_or_false(offsets.shape[0] == 0):
        raise ValueError(f"the offsets of {name!r} are empty; give the start of each bag, and then the end of the last")
    if weights is not None:
        if not pooled:
            raise ValueError(f"feature {name!r} has weights but pooling='none'; multiply the output instead")
        _expect(f"the weights of {name!r}", weights, (*FLOATS, torch.float64), (ids.shape[0],), device)
    return offsets.shape[0] - 1


def features(
    layout: Layout, weights: list[Tensor], ids: list[Tensor], offsets: list[Tensor], forms: str, keys: list[int]
) -> tuple[list[Feature], int]:
    """Checks the lists, and gives the tensors of each entry of `ids`, and the batch size."""
    given = forms[:1] if keys else forms
    counts = given.count(WEIGHTED), len(given), given.count(WEIGHTED) + given.count(JAGGED)
    fits_keys = not keys or (len(keys) == len(forms) + 1 and offsets and all(0 <= key < keys[-1] for key in keys[:-1]))
    if len(forms) != len(layout.uses) or not forms or counts != (len(weights), len(ids), len(offsets)) or not fits_keys:
        raise ValueError(f"forms is {forms!r}, which does not fit the other arguments; call an EmbeddingDict instead")
    found, rest_offsets, rest_weights = [], iter(offsets), iter(weights)
    batch, first = None, ""
    for use, form, own in zip(layout.uses, given, ids, strict=False):
        own_offsets = next(rest_offsets) if form in (JAGGED, WEIGHTED) else None
        found.append((own, own_offsets, next(rest_weights) if form == WEIGHTED else None))
        size = _check_feature(use.name, form, found[-1], layout.pooled, ids[0].device)
        if batch is None:
            batch, first = size, use.name
        elif size is not None and guard_or_false(size != batch):
            raise batch_error(use.name, size, first, batch)
    batch = 0 if batch is None else batch
    if keys and guard_or_false(batch % keys[-1] != 0):
        raise ValueError(f"the batch has {batch} bags for {keys[-1]} keys; give all keys one batch size")
    return found, batch // keys[-1] if keys else batch


def empty_batch(layout: Layout, ids: list[Tensor], batch: int, weighted: bool) -> tuple[Tensor, Tensor, Tensor]:
    count, features = sum(own.numel() for own in ids), len(layout.uses)
    _check_count("ids", count)
    _check_count("bags", features * batch)
    indices = ids[0].new_empty(count, dtype=torch.int32)
    offsets = indices.new_empty((features * batch if layout.pooled else features) + 1)
    return indices.new_empty(count if weighted or layout.has_means else 0, dtype=torch.float32), indices, offsets


def pack(
    weights: list[Tensor], ids: list[Tensor], offsets: list[Tensor], forms: str, keys: list[int], spec: str
) -> tuple[Tensor, Tensor, Tensor]:
    layout = Layout.of(spec)
    return empty_batch(layout, ids, features(layout, weights, ids, offsets, forms, keys)[1], bool(weights))
