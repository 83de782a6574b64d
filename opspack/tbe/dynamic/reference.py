"""The ops of dynamic tables in plain PyTorch. They search the records, and index them only for the kernels."""

import torch
from torch import Tensor

from opspack.runtime import faults as record
from opspack.tbe import faults
from opspack.tbe.dynamic import hashing
from opspack.tbe.dynamic.faults import first_refusal_code
from opspack.tbe.dynamic.kernels import Admitted, NewRows, Owners
from opspack.tbe.dynamic.layout import FRESH, STAMP_MASK, C, Map, MapLayout, row_mask
from opspack.tbe.kernels.arguments import batch_size
from opspack.tbe.kernels.records import Cache, Lookups, Sorted
from opspack.tbe.kernels.reference import first_of
from opspack.tbe.layout import Layout


def _rows_of(own: Map, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each id's row, or -1, and whether it is live."""
    owners, order = own.records[:, 0].sort()
    at = torch.searchsorted(owners, ids.contiguous()).clamp(max=len(owners) - 1)
    found = (owners[at] == ids) & (ids != -1)
    return order[at].where(found, -1), found & own.live()[order[at]]


def find(layout: Layout, words: Tensor, lookups: Lookups, training: bool, result: Tensor) -> None:
    ids, batch, reporting = lookups.indices.long(), batch_size(layout, lookups.offsets), not layout.uses
    rows, edges = torch.full_like(ids, -1), lookups.offsets[:: max(batch, 1)].clamp(0, len(ids)).tolist()
    for number, begin, end in zip(layout.feature_tables, edges, edges[1:], strict=False):
        own, table = ids[begin:end], layout.tables[number]
        if number in layout.dynamic:
            found, live = _rows_of(MapLayout.of(layout).view(words, number), own)
            rows[begin:end] = found.where(live, FRESH if training and table.trainable else -1).where(own != -1, -1)
            continue
        rows[begin:end] = own.where(good := (own >= 0) & (own < table.rows), -1)
        if reporting and layout.bounds != "ignore" and (at := first_of(~good & (own != -1))) is not None:
            record.report(faults.first_code(layout) + faults.BAD_ID + number, begin + at, int(own[at]))
            reporting = False
    ids = ids.where(rows != -1, -1)
    result.copy_(torch.stack([rows, ids, ids >> 32]) if result.ndim == 2 else rows)


def _distinct(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct ids in the order in which they first come, the place of each id among them, and their counts."""
    values, inverse, counts = ids.unique(return_inverse=True, return_counts=True)
    order = inverse.argsort(stable=True)[counts.cumsum(0) - counts].argsort()
    return values[order], order.argsort()[inverse], counts[order]


def _places_among_equals(keys: Tensor) -> Tensor:
    """Of ascending keys."""
    return torch.arange(len(keys), device=keys.device) - torch.searchsorted(keys, keys)


def _sight(own: Map, ids: Tensor, counts: Tensor, now: int) -> Tensor:
    """Counts the lookups of distinct ids, and tells which have had enough."""
    hashes, prints = hashing.mix(hashing.mix(ids)), (1 << C.kPrintBits) - 1
    buckets = hashing.spread(hashes, len(own.sightings))
    ways = own.sightings[buckets]
    same = ways & prints == hashes[:, None] & prints
    totals = counts + ((ways >> C.kPrintBits) % (1 << C.kSeenBits) * same).amax(1)
    whose, way = same.nonzero().unbind(1)
    own.sightings[buckets[whose], way] = 0
    short = totals < own.table.min_count
    words, buckets = ((now << C.kSeenBits | totals) << C.kPrintBits | hashes & prints)[short], buckets[short]
    buckets, order = buckets.sort()
    words, turns = words[order], _places_among_equals(buckets)
    for turn in turns.unique().tolist():
        at, carried = buckets[turns == turn], words[turns == turn]
        for kept in own.sightings.unbind(1):
            kept[at], carried = kept[at].maximum(carried), kept[at].minimum(carried)
    return ~short


def _coarse(x: Tensor, bits: int) -> Tensor:
    powers = 2 ** torch.arange(bits + 1, C.kStampBits + 1, device=x.device)
    shifts = torch.searchsorted(powers, x, right=True)
    return (shifts << bits) + (x >> shifts)


def _victims(own: Map, wanted: int, lookups: int) -> Tensor:
    """In the order of the window."""
    clock, used, cursor = own.counters[[C.kClock, C.kUsed, C.kCursor]].tolist()
    size = min(used, max(C.kWindowFactor * wanted, wanted + lookups, C.kLeastWindow)) if wanted else 0
    window = (cursor + torch.arange(size, device=own.records.device)) % max(used, 1)
    scores, live = own.records[window, 1], own.live()[window]
    ages = clock + 1 - (scores & STAMP_MASK)
    ranks = _coarse(ages, 7)
    if own.table.eviction == "lfu":
        ranks = (62 - _coarse(scores >> C.kStampBits, 3).clamp(max=62)) * 64 + _coarse(ages, 2).clamp(max=63)
    ranks = ranks.where(live, C.kExpired).where(ages > 0, 0)
    chosen = ranks.argsort(descending=True, stable=True)[:wanted]
    chosen = chosen[ranks[chosen] > 0].sort().values
    own.counters[C.kCursor] = (cursor + size) % max(used, 1)
    own.counters[C.kEvictions] += live[chosen].sum()
    return window[chosen]


def _admit(own: Map, ids: Tensor) -> tuple[Tensor, Tensor, int]:
    """One table's step, on ids that are not padding. Gives their rows, the new rows, and the number of refusals."""
    now, used = int(own.counters[C.kClock]) + 1, int(own.counters[C.kUsed])
    distinct, places, counts = _distinct(ids)
    rows, live = _rows_of(own, distinct)
    uses = own.records[rows[live], 1] >> C.kStampBits
    own.records[rows[live], 1] = (uses + 1).clamp(max=C.kMostUses) << C.kStampBits | now
    due = ~live
    if own.table.min_count > 1:
        due[~live] = _sight(own, distinct[~live], counts[~live], now)
    renewed, waiting = rows[due & (rows >= 0)], (due & (rows < 0)).nonzero()[:, 0]
    own.records[renewed, 1] = 1 << C.kStampBits | now
    rows[~live & ~due] = -1

    free = min(len(waiting), own.table.rows - used)
    given = torch.cat([used + torch.arange(free, device=ids.device), _victims(own, len(waiting) - free, len(ids))])
    rows[waiting[: len(given)]] = given
    own.records[given, 0], own.records[given, 1] = distinct[waiting[: len(given)]], 1 << C.kStampBits | now
    hits, refused = int(counts[live].sum()), len(waiting) - len(given)
    added = {C.kClock: 1, C.kUsed: free, C.kHits: hits, C.kMisses: len(ids) - hits, C.kRefusals: refused}
    for counter, amount in {**added, C.kAdmissions: len(renewed) + len(given)}.items():
        own.counters[counter] += amount
    if len(given):
        _index(own)
    return rows[places], torch.cat([renewed, given]), refused


def admit(layout: Layout, words: Tensor | None, raw: Sorted, batch: Lookups, admitted: Admitted | None) -> None:
    assert batch.sources is not None
    batch.indices.fill_(-1)
    batch.sources.copy_(raw.entries[:, 1])
    batch.offsets.copy_(torch.cat([raw.segments[:, 0], raw.segments[-1:].sum(1)]))
    for number, (start, count) in enumerate(raw.segments.tolist()):
        ids, rows = hashing.joined(*raw.entries[start : start + count, 2:].unbind(1)), batch.indices[start:][:count]
        new, refused, real = ids[:0], 0, ids != -1
        if number not in layout.dynamic or not real.any():
            rows.copy_(ids)
        elif words is None:
            rows[real] = _distinct(ids[real])[1].int()
        else:
            found, new, refused = _admit(MapLayout.of(layout).view(words.data, number), ids[real])
            rows[real] = found.int()
        if admitted is not None:
            admitted.rows[start : start + len(new)] = new
            admitted.outcomes[number] = ids.new_tensor([start, count, len(new), refused])


def start(layout: Layout, words: Tensor, admitted: Admitted, target: NewRows, cache: Cache | None) -> None:
    if cache is not None:
        cache.empty()
    outcomes = admitted.outcomes.tolist()
    for number, table in layout.dynamic.items():
        first, _, count, _ = outcomes[number]
        if count == 0:
            continue
        rows = admitted.rows[first : first + count].long()
        ids = MapLayout.of(layout).view(words, number).records[rows, 0]
        # Like the kernels, this leaves the version counters to its caller.
        layout.view(target.weight.data, number)[rows] = hashing.initial_rows(table, ids).to(target.weight.dtype)
        for state in target.element_states:
            layout.view(state.data, number)[rows] = target.initial_state
        if target.row_state is not None:
            target.row_state.data[layout.first_rows[number] + rows] = target.initial_state
    for number, (*_, refused) in enumerate(outcomes):
        if refused:
            record.report(first_refusal_code(layout) + number, 0, refused)


def _index(own: Map) -> None:
    rows = (own.records[:, 0] != -1).nonzero()[:, 0]
    hashes, count = hashing.mix(own.records[rows, 0]), len(own.buckets)
    entries, at = (hashes & ~row_mask(own.table) | rows + 1).int(), hashing.spread(hashes, count)
    slots, filled = own.buckets.zero_().view(torch.int32), rows.new_zeros(count)
    while len(at):
        at, order = at.sort()
        entries, places = entries[order], filled[at] + _places_among_equals(at)
        fits = places < C.kSlots
        slots[at[fits], places[fits]] = entries[fits]
        filled += at[fits].bincount(minlength=count)
        slots[:, C.kSlots] += at[~fits].bincount(minlength=count)
        entries, at = entries[~fits], (at[~fits] + 1) % count


def assign(layout: Layout, words: Tensor, table: int, owners: Owners | None) -> None:
    own = MapLayout.of(layout).view(words.data, table)
    if owners is not None:
        rows, ids, releases = owners
        own.records[rows, 0] = ids.where(own.records[rows, 0] == ids, -1) if releases else ids
    _index(own)
