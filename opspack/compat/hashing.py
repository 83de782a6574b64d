"""FBGEMM's zero-collision hash: linear probing from a MurmurHash3, in regions of one buffer of identities.

It runs on PyTorch's own ops, on any device, and waits for the GPU. All new ids choose a slot at once, the highest score
and then the earliest id wins each, and the others choose again. So results repeat, and no id gets two slots.
"""

import time
from typing import NamedTuple

import torch
from torch import Tensor

from opspack.meta import hashing as meta
from opspack.runtime.operators import operator
from opspack.tbe.dynamic.hashing import shifted

_LARGEST_INT32 = 2**31 - 1
_PROBES_AT_ONCE = 2**24


def _rotated(x: Tensor, bits: int) -> Tensor:
    return x << bits | shifted(x, 64 - bits)


def _finished(x: Tensor) -> Tensor:
    x = (x ^ shifted(x, 33)) * (0xFF51AFD7ED558CCD - 2**64)
    x = (x ^ shifted(x, 33)) * (0xC4CEB9FE1A85EC53 - 2**64)
    return x ^ shifted(x, 33)


def _murmur(x: Tensor, y: int, seed: int) -> Tensor:
    """Austin Appleby's MurmurHash3_x64_128 of two words, with the halves of its result XORed."""
    first, second = 0x87C37B91114253D5 - 2**64, 0x4CF5AD432745937F
    low = (_rotated(_rotated(x.long() * first, 31) * second ^ seed, 27) + seed) * 5 + 0x52DCE729
    high = (_rotated(_rotated(low.new_full((), y) * second, 33) * first ^ seed, 31) + low) * 5 + 0x38495AB5
    low = (low ^ 16) + (high ^ 16)
    low, high = _finished(low), _finished((high ^ 16) + low)
    return (low + high) ^ (low + 2 * high)


def murmur_hash3(input: Tensor, y: int, seed: int) -> Tensor:
    if input.ndim != 1 or input.dtype != torch.int64:
        raise ValueError(f"input must be an int64 vector, got {input.dtype} {list(input.shape)}; convert it")
    return _murmur(input, y, seed)


def create_zch_buffer(
    size: int, support_evict: bool, device: torch.device | None, long_type: bool
) -> tuple[Tensor, Tensor | None]:
    identities = torch.full((size, 1), -1, dtype=torch.int64 if long_type else torch.int32, device=device)
    return identities, torch.full_like(identities, -1, dtype=torch.int32) if support_evict else None


def _remainder(hashes: Tensor, sizes: Tensor | int) -> Tensor:
    """Of the hashes as unsigned numbers."""
    return (shifted(hashes, 1) % sizes * 2 + (hashes & 1)) % sizes


class _Probes(NamedTuple):
    """For each id: what the buffer would hold for it, and where it may lie."""

    keys: Tensor
    starts: Tensor
    sizes: Tensor
    homes: Tensor

    def of(self, chosen: Tensor) -> "_Probes":
        return _Probes(*(own[chosen] for own in self))

    def slots(self, first: int, end: int) -> Tensor:
        steps = torch.arange(first, end, device=self.keys.device)
        return self.starts[:, None] + (self.homes[:, None] + steps) % self.sizes[:, None]


def _first(slots: Tensor, wanted: Tensor) -> Tensor:
    """In each row, or -1."""
    found, at = wanted.to(torch.uint8).max(1)
    return slots.gather(1, at[:, None])[:, 0].where(found.bool(), -1)


def _search(held: Tensor, probes: _Probes, length: int, stops_at_empty: bool) -> Tensor:
    """The slot that holds each id, or -1."""
    result, left, done = torch.full_like(probes.homes, -1), torch.arange(len(probes.keys), device=held.device), 0
    while len(left) and done < length:
        end = min(length, 4 * done + 2, done + max(_PROBES_AT_ONCE // len(left), 1))
        owners = held[slots := (own := probes.of(left)).slots(done, end)]
        result[left] = found = _first(slots, owners == own.keys[:, None])
        left, done = left[(found < 0) & ~((owners == -1).any(1) & stops_at_empty)], end
    return result


class _Eviction(NamedTuple):
    held_scores: Tensor
    threshold: int
    stalest: bool


def _choose(held: Tensor, probes: _Probes, length: int, scores: Tensor, eviction: _Eviction | None) -> Tensor:
    """The slot that each new id would take, or -1."""
    empty = held[slots := probes.slots(0, length)] == -1
    if eviction is None:
        return _first(slots, empty)
    theirs = eviction.held_scores[slots]
    stale = theirs < scores.clamp(max=eviction.threshold)[:, None]
    if eviction.stalest:
        stale &= (theirs == theirs.amin(1, keepdim=True)) & ~empty.any(1, keepdim=True)
    return _first(slots, empty | stale)


def _insert(
    held: Tensor, probes: _Probes, length: int, scores: Tensor, eviction: _Eviction | None
) -> tuple[Tensor, Tensor]:
    """Gives distinct new ids slots. Returns those, or -1, and whether each had had an owner."""
    result, evicts = torch.full_like(probes.homes, -1), torch.zeros_like(probes.homes, dtype=torch.bool)
    for left in scores.argsort(descending=True, stable=True).split(max(_PROBES_AT_ONCE // length, 1)):
        while len(left):
            targets, order = _choose(held, probes.of(left), length, scores[left], eviction).sort(stable=True)
            wins = (targets >= 0) & (targets.diff(prepend=targets.new_full((1,), -1)) != 0)
            winners, slots = left[order[wins]], targets[wins]
            result[winners], evicts[winners] = slots, held[slots] != -1
            held[slots] = probes.keys[winners]
            if eviction is not None:
                eviction.held_scores[slots] = scores[winners]
            left = left[order[(targets >= 0) & ~wins].sort().values]
    return result, evicts


def _distinct(ids: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Where each id first comes in its region, ascending, and for each position its place in that list."""
    order = ids.argsort(stable=True)
    order = order[starts[order].argsort(stable=True)]
    leads = torch.ones_like(order, dtype=torch.bool)
    leads[1:] = (ids[order[1:]] != ids[order[:-1]]) | (starts[order[1:]] != starts[order[:-1]])
    firsts, by_position = order[leads].sort()
    return firsts, torch.empty_like(order).scatter_(0, order, by_position.argsort()[leads.cumsum(0) - 1])


@operator("zch_probe_", meta.probe, mutates=("identities", "metadata", "runtime_meta"), waits=True)
def _probe_(
    ids: Tensor,
    starts: Tensor,
    sizes: Tensor,
    identities: Tensor,
    metadata: Tensor | None,
    runtime_meta: Tensor | None,
    scores: Tensor,
    admitted: Tensor,
    max_probe: int,
    threshold: int,
    stalest: bool,
) -> tuple[Tensor, Tensor]:
    """Each id's slot, or -1, and the slot that it took from another, or -1. Only those `admitted` may be inserted."""
    held, probes = identities[:, 0], _probes(ids, starts, sizes, identities)
    firsts, places = _distinct(ids, starts)
    probes, length = probes.of(firsts), min(max_probe, int(sizes.max()) if len(ids) else 1)
    scores = scores[firsts].scatter_reduce(0, places, scores, "amax")
    slots, eviction = _search(held, probes, length, stops_at_empty=True), None
    if metadata is not None:
        eviction = _Eviction(metadata[:, 0], threshold, stalest)
        eviction.held_scores.scatter_reduce_(0, slots[slots >= 0], scores[slots >= 0], "amax")
    wanted = torch.zeros_like(slots, dtype=torch.bool).index_fill_(0, places[admitted], True)
    new, taken = (wanted & (slots < 0)).nonzero()[:, 0], torch.full_like(slots, -1)
    slots[new], evicts = _insert(held, probes.of(new), length, scores[new], eviction)
    taken[new] = slots[new].where(evicts, -1)
    slots = slots.where(held[slots] == probes.keys, -1)[places]  # One with a higher score may have come after it.
    if runtime_meta is not None:
        runtime_meta[taken[taken >= 0]] = 0
        runtime_meta[:, 0].index_add_(0, slots[slots >= 0], torch.ones_like(slots[slots >= 0]))
    return slots, taken[places]


@operator("zch_search", meta.search, waits=True)
def _search_only(ids: Tensor, starts: Tensor, sizes: Tensor, identities: Tensor, max_probe: int) -> Tensor:
    """Each id's slot, or -1."""
    probes = _probes(ids, starts, sizes, identities)
    return _search(identities[:, 0], probes, min(max_probe, int(sizes.max()) if len(ids) else 1), stops_at_empty=False)


def _probes(ids: Tensor, starts: Tensor, sizes: Tensor, identities: Tensor) -> _Probes:
    if ((sizes < 1) | (starts < 0) | (starts > len(identities) - sizes)).any():
        raise ValueError(
            f"offsets and local_sizes must give each id a region within the {len(identities)} identities, and with "
            "more slots than num_reserved_slots; pass those of this buffer"
        )
    narrows = identities.dtype == torch.int32 and ids.dtype == torch.int64
    keys = (ids.fmod(_LARGEST_INT32) if narrows else ids).to(identities.dtype)
    return _Probes(keys, starts, sizes, _remainder(_murmur(ids, 0, 0), sizes))


def zero_collision_hash(
    input: Tensor,
    identities: Tensor,
    max_probe: int,
    circular_probe: bool,
    exp_hours: int,
    readonly: bool,
    local_sizes: Tensor | None,
    offsets: Tensor | None,
    metadata: Tensor | None,
    output_on_uvm: bool,
    disable_fallback: bool,
    modulo_identity: bool,
    input_metadata: Tensor | None,
    threshold: int,
    policy: int,
    opt_in_prob: int,
    reserved: int,
    draws: Tensor | None,
    runtime_meta: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    if not circular_probe or output_on_uvm or modulo_identity:
        raise NotImplementedError(
            "zero_collision_hash needs circular_probe=True, output_on_uvm=False and _modulo_identity_DPRECATED=False"
        )
    meta.check_options(max_probe, policy, opt_in_prob, reserved)
    each = {"local_sizes": local_sizes, "offsets": offsets, "input_metadata": input_metadata, "opt_in_rands": draws}
    meta.check_tensors(input, identities, each, metadata, runtime_meta)
    sizes = (
        torch.full_like(input, identities.shape[0], dtype=torch.int64) if local_sizes is None else local_sizes.long()
    )
    starts = torch.zeros_like(sizes) if offsets is None else offsets.long()
    hashes, probed = _murmur(input, 0, 0), sizes - (0 if opt_in_prob == -1 else reserved)
    shared = starts + (
        _remainder(hashes, sizes.clamp(min=1)) if opt_in_prob == -1 else probed + _remainder(hashes, reserved)
    )
    if readonly:
        slots = _search_only(input, starts, probed, identities, max_probe)
        return slots.where(slots >= 0, -1 if disable_fallback else shared), None

    if input_metadata is None:
        hour = int(time.time()) // 3600 if metadata is not None else 0
        input_metadata = torch.full_like(input, hour, dtype=torch.int32)
        threshold = hour - exp_hours if exp_hours > 0 else threshold
    if (metadata is not None) != (threshold > 0 or policy > 0 or exp_hours > 0):
        raise ValueError("metadata goes with a positive eviction_threshold or eviction_policy; give both, or neither")
    admitted = torch.full_like(input, opt_in_prob != 0, dtype=torch.bool)
    if draws is not None and opt_in_prob != -1:
        admitted = draws < opt_in_prob
    buffers, limit = (identities, metadata, runtime_meta), min(threshold, _LARGEST_INT32)
    slots, taken = _probe_(
        input, starts, probed, *buffers, input_metadata.int(), admitted, max_probe, limit, policy == 1
    )
    slots = slots.where(slots >= 0, shared.where(~admitted, -1) if disable_fallback else shared)
    return slots, None if metadata is None else taken[taken >= 0].unique()
