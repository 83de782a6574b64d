"""The fake kernel of the op that packs features into one batch."""

from itertools import accumulate, pairwise
from typing import Any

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

_TENSORS = {DENSE: 1, FLAT: 1, JAGGED: 2, WEIGHTED: 3}

Feature = tuple[Tensor, Tensor | None, Tensor | None]


def parse(forms: str) -> tuple[str, list[int], int]:
    """Gives the form of each input. If one input is a keyed batch, also each feature's key, and the number of keys.

    Three features may be `djw`. `j:5:4,0` is the last and the first of five keys.
    """
    letters, *keyed = forms.split(":")
    return (letters, [*map(int, keyed[1].split(","))], int(keyed[0])) if keyed else (letters, [], 1)


def by_input(tensors: list[Any], letters: str) -> list[Any]:
    """The ids, offsets and weights of each, with `None` for those that its form lacks."""
    edges = accumulate((_TENSORS[form] for form in letters), initial=0)
    return [(*tensors[begin:end], None, None)[:3] for begin, end in pairwise(edges)]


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


def inputs(layout: Layout, tensors: list[Tensor], forms: str) -> tuple[list[Feature], int]:
    """Checks them, and also gives the batch size."""
    letters, keys, key_count = parse(forms)
    fits = len(keys or letters) == len(layout.uses) and sum(_TENSORS[form] for form in letters) == len(tensors) > 0
    if not fits or (keys and (letters not in (JAGGED, WEIGHTED) or min(keys) < 0 or max(keys) >= key_count)):
        raise ValueError(f"forms is {forms!r}, which does not fit the other arguments; call an EmbeddingDict instead")
    found, batch, first = by_input(tensors, letters), None, ""
    for use, form, feature in zip(layout.uses, letters, found, strict=False):
        size = _check_feature(use.name, form, feature, layout.pooled, tensors[0].device)
        if batch is None:
            batch, first = size, use.name
        elif size is not None and guard_or_false(size != batch):
            raise batch_error(use.name, size, first, batch)
    batch = 0 if batch is None else batch
    if guard_or_false(batch % key_count != 0):
        raise ValueError(f"the batch has {batch} bags for {key_count} keys; give all keys one batch size")
    return found, batch // key_count


def is_weighted(layout: Layout, forms: str) -> bool:
    return WEIGHTED in forms or layout.has_means


def empty_batch(layout: Layout, found: list[Feature], batch: int, forms: str) -> tuple[Tensor, Tensor, Tensor]:
    count, features = sum(ids.numel() for ids, _, _ in found), len(layout.uses)
    _check_count("ids", count)
    _check_count("bags", features * batch)
    raw = any(use.table in layout.dynamic for use in layout.uses)
    indices = found[0][0].new_empty(count, dtype=torch.int64 if raw else torch.int32)
    offsets = indices.new_empty((features * batch if layout.pooled else features) + 1, dtype=torch.int32)
    return indices.new_empty(count if is_weighted(layout, forms) else 0, dtype=torch.float32), indices, offsets


def pack(tensors: list[Tensor], forms: str, spec: str) -> tuple[Tensor, Tensor, Tensor]:
    layout = Layout.of(spec)
    return empty_batch(layout, *inputs(layout, tensors, forms), forms)
