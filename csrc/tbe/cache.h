// Admits a batch's rows to the row cache, in place of those that have gone unused for longest. No row data moves here:
// the result is a list of moves for the masked row copy. The steps, each over all of its items before the next:
//   touch    each lookup stamps its row's slot, or lists the row as wanted
//   age_of   each slot is counted by age, which gives the `Cutoff`
//   replace  each slot past the cutoff goes to a wanted row
//   settle   wanted rows that got no slot are left on the host
// Macros: INDEX and OFFSET (types). The including file defines `fetch_add` and `swap_if`.
#pragma once

#include "tbe/layout.h"

constexpr int kAges = 256;
constexpr i32 kOnHost = -1, kWanted = -2;

struct CacheCounters {
  u64 tick, hits, misses, evictions;
};

// Zeroed before each batch.
struct Round {
  u64 moves, wanted, ties;
  u32 ages[kAges];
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
  i64 *move_slots, *incoming, *outgoing;  // `outgoing` is -1 where nothing needs writing back.
  i64 room;                               // For moves.
  i64 counting;                           // Whether hits and misses count.

  INLINE u32 now() const { return u32(counters->tick) + 1; }
  INLINE u64 wanted() const { return lesser<u64>(round->wanted, room); }
};

struct Tally {
  u32 hits = 0, misses = 0;
};

INLINE void touch(const CacheArgs& a, i64 position, u32 now, Tally& tally) {
  const auto& lookups = a.lookups;
  const i64 features = a.layout.feature_count;
  const i64 next = first_true<i64>(0, features + 1, [&](i64 f) { return lookups.offsets[f * lookups.batch] > position; });
  if (next == 0 || next > features) return;
  const Feature& feature = a.layout.features[next - 1];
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
    a.incoming[move] = row;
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
struct Cutoff {
  int age;
  u32 ties;

  static INLINE Cutoff of(const CacheArgs& a) {
    u32 needed = u32(a.wanted());
    for (int age = kAges - 1; age > 0; needed -= a.round->ages[age--]) {
      if (a.round->ages[age] >= needed) return {age, needed};
    }
    return {0, 0};
  }
};

// Tells whether it evicted a row.
INLINE bool replace(const CacheArgs& a, i64 slot, u32 now, Cutoff cutoff) {
  const int age = age_of(a.stamps[slot], now);
  if (age < cutoff.age) return false;
  if (age == cutoff.age) {
    const volatile u64& ties = a.round->ties;  // A look first spares most slots the atomic.
    if (ties >= cutoff.ties || fetch_add(&a.round->ties, 1) >= cutoff.ties) return false;
  }
  const u64 move = fetch_add(&a.round->moves, 1);
  const i64 old = a.owners[slot], row = a.incoming[move];
  a.move_slots[move] = slot;
  a.outgoing[move] = a.dirty[slot] ? old : -1;
  if (old >= 0) a.slots[old] = kOnHost;
  a.slots[row] = i32(slot), a.owners[slot] = row, a.stamps[slot] = now, a.dirty[slot] = 0;
  return old >= 0;
}

INLINE void settle(const CacheArgs& a, i64 first, i64 stride) {
  for (u64 move = a.round->moves + first; move < a.wanted(); move += stride) a.slots[a.incoming[move]] = kOnHost;
  if (first == 0) ++a.counters->tick;
}
