// Admits a batch's rows to the row cache, in place of those that have gone unused for longest. No row data moves here:
// the result is a list of moves for the masked row copy. The steps, each over all of its items before the next:
//   touch    each lookup stamps its row's slot, or lists the row as wanted
//   age_of   each slot is counted by age, which gives the `Cutoff`
//   replace  each slot past the cutoff goes to a wanted row
//   settle   wanted rows that got no slot are left on the host
// Macros: INDEX and OFFSET (types). The including file defines `fetch_add`, `swap_if` and `reserve`.
#pragma once

#include "tbe/layout.h"

constexpr int kAges = 256;
constexpr i32 kOnHost = -1, kWanted = -2;

struct CacheCounters {
  u64 tick, hits, misses, evictions;
};

// Zeroed before each batch.
struct Round {
  u64 incoming[2], outgoing[2];  // 0 and the number of moves, as the sort takes them.
  u64 wanted, ties;
  u32 ages[2][kAges];  // Of clean slots, and of dirty ones.
};

constexpr int kRoundWords = 6 + kAges;
static_assert(sizeof(Round) == 8 * kRoundWords);

// A GPU translates host addresses more slowly than it moves rows, and neighbours share a translation. So moves are
// sorted by `keys`, the top bits of their rows.
struct Moves {
  i64 *rows, *slots;
  i32* keys;
};

struct CacheArgs {
  Layout layout;
  Lookups<INDEX, OFFSET> lookups;
  i32* slots;   // Of each row.
  i64* owners;  // The row in each slot, or -1.
  u32* stamps;  // The tick of each slot's last use; 0 if it is empty.
  u8* dirty;
  i64 capacity;
  CacheCounters* counters;
  Round* round;
  Moves incoming, outgoing;
  i64 room;  // In each list of moves.
  i64 key_shift;
  i64 counting;  // Whether hits and misses count.

  INLINE u32 now() const { return u32(counters->tick) + 1; }
  INLINE u64 wanted() const { return lesser<u64>(round->wanted, room); }
};

struct Tally {
  u32 hits = 0, misses = 0;
};

INLINE void touch(const CacheArgs& a, i64 position, u32 now, Tally& tally) {
  const auto& lookups = a.lookups;
  const int number = lookups.feature_at(a.layout, u32(position));
  if (number < 0) return;
  const Feature& feature = a.layout.features[number];
  const u32 own = lookups.row(lookups.ids[position], u32(position), feature);
  if (own == kNoRow) return;
  const i64 row = a.layout.tables[feature.table].first_row + own;
  const i32 slot = a.slots[row];
  if (slot >= 0) {
    ++tally.hits;
    if (a.stamps[slot] != now) a.stamps[slot] = now;
    return;
  }
  ++tally.misses;
  if (slot == kWanted || !swap_if(a.slots + row, kOnHost, kWanted)) return;
  const u64 move = fetch_add(&a.round->wanted, 1);
  if (move < u64(a.room)) {
    a.incoming.rows[move] = row;
  } else {
    a.slots[row] = kOnHost;
  }
}

// Ages are exact up to 16 ticks, and then in steps of an eighth. 0 is in use by this batch.
INLINE int age_of(u32 stamp, u32 now) {
  if (stamp == 0) return kAges - 1;
  if (stamp == now) return 0;
  const float ticks = float(now - stamp);
  u32 bits;
  memcpy(&bits, &ticks, sizeof bits);
  return lesser(int(bits >> 20) - 127 * 8 + 1, kAges - 2);
}

// All slots older than `age` are replaced, and `ties` of those that are as old.
//
// If that writes rows back, the next oldest go with them and stay in the cache: those from `cleaning_age` up, as many
// as a list holds, within the older third. Fewer, denser writes share more translations.
struct Cutoff {
  int age, cleaning_age;
  u32 ties;

  static INLINE Cutoff of(const CacheArgs& a) {
    const u32 *clean = a.round->ages[0], *dirty = a.round->ages[1];
    int age = kAges - 1;
    u32 needed = u32(a.wanted()), writes = dirty[age];
    for (; age > 0 && clean[age] + dirty[age] < needed; writes += dirty[--age]) needed -= clean[age] + dirty[age];
    if (age == 0) return {0, kAges, 0};
    if (writes == 0 || writes > a.room) return {age, kAges, needed};
    int cleaning_age = age;
    for (i64 older = a.wanted() - needed + clean[age] + dirty[age]; cleaning_age > 1; --cleaning_age) {
      older += clean[cleaning_age - 1] + dirty[cleaning_age - 1], writes += dirty[cleaning_age - 1];
      if (older > a.capacity / 3 || writes > a.room) break;
    }
    return {age, cleaning_age, needed};
  }
};

constexpr int kStrip = 8;

// Handles kStrip slots, `stride` apart, and returns the number of rows that it evicted. `reserve` claims places in a
// list for a whole block at once, so the whole block calls this.
INLINE u32 replace(const CacheArgs& a, i64 first, i64 stride, u32 now, Cutoff cutoff) {
  int ages[kStrip];
  u32 ties = 0;
  for (int k = 0; k < kStrip; ++k) {
    ages[k] = first + k * stride < a.capacity ? age_of(a.stamps[first + k * stride], now) : -1;
    ties += ages[k] == cutoff.age;
  }
  u64 tie = reserve(&a.round->ties, ties);
  u32 replaced = 0, written = 0, ins = 0, outs = 0;
  for (int k = 0; k < kStrip; ++k) {
    const bool replaces = ages[k] > cutoff.age || (ages[k] == cutoff.age && tie++ < cutoff.ties);
    const bool writes = (replaces || ages[k] >= cutoff.cleaning_age) && a.dirty[first + k * stride];
    replaced |= replaces << k, written |= writes << k, ins += replaces, outs += writes;
  }
  u64 in = reserve(a.round->incoming + 1, ins), out = reserve(a.round->outgoing + 1, outs);
  u32 evictions = 0;
  for (int k = 0; k < kStrip; ++k) {
    if (!((replaced | written) >> k & 1)) continue;
    const i64 slot = first + k * stride, old = a.owners[slot];
    if (written >> k & 1) {
      a.outgoing.rows[out] = old, a.outgoing.slots[out] = slot, a.outgoing.keys[out] = i32(old >> a.key_shift);
      a.dirty[slot] = 0, ++out;
    }
    if (replaced >> k & 1) {
      const i64 row = a.incoming.rows[in];
      a.incoming.slots[in] = slot, a.incoming.keys[in] = i32(row >> a.key_shift), ++in;
      if (old >= 0) a.slots[old] = kOnHost, ++evictions;
      a.slots[row] = i32(slot), a.owners[slot] = row, a.stamps[slot] = now;
    }
  }
  return evictions;
}

INLINE void settle(const CacheArgs& a, i64 first, i64 stride) {
  for (u64 i = a.round->incoming[1] + first; i < a.wanted(); i += stride) a.slots[a.incoming.rows[i]] = kOnHost;
  if (first == 0) ++a.counters->tick;
}
