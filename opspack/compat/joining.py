"""The ops that join keyed batches, and those that pad segments. Each gets all arguments, by position.

Batches that were concatenated lie batch by batch, then key by key. Joined, they lie key by key, then batch by batch.
"""

import functools
import math

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from opspack import jagged
from opspack.jagged.cumsum import checked_offsets
from opspack.jagged.kernels.offsets import ENDLESS
from opspack.jagged.selection import copy_segments, plan_selection
from opspack.meta.jagged import check_offsets, check_values, require
from opspack.runtime import faults
from opspack.runtime.operators import operator
from opspack.sparse.kernels.indices import report_others


@functools.cache
def _code(name: str, cure: str) -> int:
    return faults.register(1, lambda code, at, value: ValueError(f"{name}[{at}] = {value} is wrong; {cure}."))


@operator("opspack_compat::expect_offsets", lambda given, expected, *_: expected.new_empty(expected.shape), pure=False)
def _expect(given: Tensor, expected: Tensor, name: str, cure: str) -> Tensor:
    """Reports where the offsets `given`, which are not negative, differ from `expected`, and returns the latter."""
    report_others(torch.where(given == expected, -1, given), -1, _code(name, cure), False)
    return expected.clone(memory_format=torch.contiguous_format)


def _count_keys(name: str, entries: int, each: int, what: str) -> int:
    """How many keys `entries` bags belong to, if a key has `each`."""
    none = guard_or_false(each == 0)
    require(each >= 0, lambda: f"{what} is {each}; it must be 0 or more")
    require(
        entries == 0 if none else entries % each == 0,
        lambda: f"{name} is for {entries} bags, but {what} is {each}; give every key that many",
    )
    return 0 if none else entries // each


def _sources(batch_offsets: Tensor, samples: int, keys: int, broadcast: bool) -> Tensor:
    """`[keys, samples]`: where each joined bag was. With `broadcast`, a batch had one bag a key for all its samples."""
    batches, device = batch_offsets.shape[0] - 1, batch_offsets.device
    require((batches > 0) | (samples == 0), lambda: f"batch_offsets has no batch for {samples} samples; add their end")
    given = checked_offsets(batch_offsets, samples, "batch_offsets", "the number of samples")
    place = torch.arange(batches + 1, device=device)
    whole = torch.where(place == 0, 0, torch.where(place == batches, samples, given))
    edges = _expect(given, whole, "batch_offsets", "they must run from 0 to the number of samples in all batches")
    sample, key = torch.arange(samples, device=device), torch.arange(keys, device=device)[:, None]
    batch = (torch.searchsorted(edges, sample, right=True) - 1).clamp(0, torch.sym_max(batches - 1, 0))
    if broadcast:
        return batch * keys + key
    first = edges[batch]
    # A GPU goes on after it has reported bad offsets, so the result must be safe to index with.
    return (first * (keys - 1) + key * (edges[batch + 1] - first) + sample).clamp(0, keys * samples - 1)


def _slots(samples: int, max_batch_size: int) -> int:
    """How many bags a key has in the result."""
    if guard_or_false(max_batch_size <= 0):
        return samples
    require(
        max_batch_size >= samples,
        lambda: f"max_batch_size is {max_batch_size}, less than the {samples} of num_ads_in_batch; raise it, or pass 0",
    )
    return max_batch_size


def _widened(by_key: Tensor, slots: int) -> Tensor:
    spare = slots - by_key.shape[1]
    return (by_key if guard_or_false(spare == 0) else torch.constant_pad_nd(by_key, (0, spare))).flatten()


def reorder_lengths(lengths: Tensor, batch_offsets: Tensor, samples: int, broadcast: bool, max_batch: int) -> Tensor:
    batches = check_offsets("batch_offsets", batch_offsets, lengths)
    require(samples >= 0, lambda: f"num_ads_in_batch is {samples}; it must be 0 or more")
    each = (batches, "the number of batches") if broadcast else (samples, "num_ads_in_batch")
    keys = _count_keys("cat_ad_lengths", lengths.shape[0], *each)
    return _widened(lengths[_sources(batch_offsets, samples, keys, broadcast)], _slots(samples, max_batch))


def _reorder(
    offsets: Tensor,
    values: Tensor,
    new_offsets: Tensor,
    batch_offsets: Tensor,
    samples: int,
    broadcast: bool,
    total: int,
    max_batch: int,
    stem: str,
    hint: str,
) -> Tensor:
    """`stem` is the caller's name for `offsets`, and `hint` for `total`."""
    batches, slots = check_offsets("batch_offsets", batch_offsets, values), _slots(samples, max_batch)
    new_name, bags = f"reordered_{stem}", check_offsets(stem, offsets, values)
    keys = _count_keys(new_name, check_offsets(new_name, new_offsets, values), slots, "the number of samples")
    if guard_or_false(samples == 0) or guard_or_false(keys == 0):
        require(total == 0, lambda: f"{hint} is {total}, but {new_name} has no bag with a sample; pass no values")
        return values[:0].clone()
    wanted = keys * (batches if broadcast else samples)
    require(bags == wanted, lambda: f"{stem} has {bags + 1} entries, but {new_name} needs {wanted} bags; give one more")
    source = checked_offsets(offsets, values.shape[0], stem, "the number of values")
    picks = _sources(batch_offsets, samples, keys, broadcast)
    lengths = _widened(source.diff()[picks].clamp(min=0), slots)
    given = checked_offsets(new_offsets, total, new_name, hint)
    cure = "pass the running sum, from 0, of what reorder_batched_ad_lengths gives"
    target = _expect(given, jagged.asynchronous_complete_cumsum(lengths), new_name, cure)
    return copy_segments(values, source, target, total, _widened(picks, slots), None, False, hint)


def reorder_indices(
    offsets: Tensor, ids: Tensor, new_offsets: Tensor, batch_offsets: Tensor, samples: int, broadcast: bool, total: int
) -> Tensor:
    total, hint = (total, "num_indices_after_broadcast") if broadcast else (ids.shape[0], "len(cat_ad_indices)")
    require(total >= 0, lambda: f"{hint} is {total}; with broadcast_indices, pass the sum of the reordered lengths")
    return _reorder(offsets, ids, new_offsets, batch_offsets, samples, broadcast, total, 0, "cat_ad_offsets", hint)


def cat_reorder_indices(
    offsets: Tensor,
    ids: list[Tensor],
    new_offsets: Tensor,
    batch_offsets: Tensor,
    samples: int,
    broadcast: bool,
    total: int,
    pinned: bool,
    max_batch: int,
) -> Tensor:
    require(total >= 0, lambda: f"total_num_indices is {total}; pass the sum of the reordered lengths")
    layout = new_offsets, batch_offsets, samples, broadcast, total, max_batch
    joined = _reorder(offsets, torch.cat(ids), *layout, "cat_ad_offsets", "total_num_indices")
    return joined.pin_memory() if pinned and joined.is_cpu else joined


def reorder_embeddings(offsets: Tensor, rows: Tensor, new_offsets: Tensor, batches: Tensor, samples: int) -> Tensor:
    name = "cat_sequence_embeddings"
    total = check_values(name, rows)
    return _reorder(offsets, rows, new_offsets, batches, samples, False, total, 0, f"{name}_offsets", f"len({name})")


def pack_segments_v2(
    values: Tensor, lengths: Tensor, max_length: int, pad_minf: bool, with_mask: bool
) -> tuple[Tensor, Tensor | None]:
    require(max_length >= 0, lambda: f"max_length is {max_length}; it must be 0 or more")
    if pad_minf and not values.is_floating_point():
        raise TypeError(f"pad_minf needs floats, but t_in has dtype {values.dtype}; convert it, or pad with 0")
    offsets = plan_selection(lengths, check_values("t_in", values), None, None, ENDLESS)[0]
    packed = jagged.jagged_to_padded_dense(values, [offsets], [max_length], -math.inf if pad_minf else 0)
    return packed, torch.arange(max_length, device=lengths.device) < lengths[:, None] if with_mask else None


def pack_segments(values: Tensor, lengths: Tensor, max_length: int) -> Tensor:
    return pack_segments_v2(values, lengths, max_length, False, False)[0]
