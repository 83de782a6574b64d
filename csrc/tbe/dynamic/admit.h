// A step's admissions and evictions, which give each entry of a gradient its row. docs/dynamic.md has the policy.
//
// The phases below each end before the next begins. Within one, the order of threads changes no result: they write to
// places of their own, write equal values, or combine integers by sum or maximum.
#pragma once

#include "tbe/dynamic/map.h"
#include "tbe/sorted.h"

constexpr u32 kTile = 2048;  // Entries that are handled together.
constexpr u32 kLeastWindow = 4096, kWindowFactor = 8;
constexpr u32 kRanks = 4096, kExpired = kRanks - 1;
constexpr int kWays = 4, kPrintBits = 20, kSeenBits = 8;  // A sighting is a stamp, a count and a fingerprint.

// What stands in `rows` for an entry that has none. Of the entries with one id, the first is the *leader*.
constexpr i32 kMissing = -2, kWaiting = -3, kTurnedAway = -4;

// A table's counts in one step.
struct Work {
  u32 lookups, hits;
  u32 waiting;  // Ids that are to get a row.
  u32 renewed;  // Ids that had expired, and take their old rows.
  u32 bar, quota;  // The victims are the rows that rank above the bar, and the first so many that rank on it.
  u32 victims, expired;
};

// What a step did to a table. It gave out the first `admitted` rows of `new_rows` from `start` on.
struct alignas(16) Outcome {
  u32 start, entries, admitted, refused;
};

// A scale that is exact below 2^(bits + 1), and then has 2^bits steps for each doubling.
INLINE u32 coarse(u64 x, int bits) {
#ifdef __CUDACC__
  const int shift = greater(63 - __clzll(x) - bits, 0);
#else
  const int shift = greater(63 - __builtin_clzll(x | 1) - bits, 0);
#endif
  return u32(shift << bits) + u32(x >> shift);
}

struct AdmitArgs {
  Maps maps;  // The words are null if entries are only to be grouped by id.
  i64 table_count;
  const RawEntry* entries;
  const Segment* segments;
  // The results: a batch for the sort, with a bag for each table, and the new rows.
  i32* rows;
  u32* sources;
  i32* offsets;
  u32* new_rows;
  Outcome* outcomes;
  // Zeroed beforehand.
  Work* work;
  u32* histograms;  // [table][rank]
  u32* leaders;     // A hash table with two slots an entry, of the complement of a leader's number.
  u32* tallies;     // For each of those slots, if any table counts sightings.
  // Not zeroed.
  u32* slots;    // Of each missing entry's leader.
  u32* waiting;  // Leaders, in order.
  u16* ranks;    // Of the rows of each window.
  u64* tile_counts;

  // Table t has the tiles from start / kTile + t on, which leaves room for all of its own without a prefix sum.
  INLINE u32 first_tile(i64 table) const { return segments[table].start / kTile + u32(table); }
  INLINE i64 table_of(u32 tile) const {
    return first_true<i64>(1, table_count, [&](i64 t) { return first_tile(t) > tile; }) - 1;
  }
};

// How a table makes room for the ids that wait.
struct Demand {
  u32 used, free, wanted;  // It gives out `free` rows from `used` on, and wants so many victims.
  u32 cursor, window;      // They come from so many rows from the cursor on, cyclically.

  INLINE u32 row_at(u32 place) const { return place < used - cursor ? cursor + place : place - (used - cursor); }
};

struct Admission {
  const AdmitArgs& a;
  const i64 table;
  const Segment segment;
  const Map map;

  INLINE Admission(const AdmitArgs& a, i64 table)
      : a(a), table(table), segment(a.segments[table]),
        map(a.maps.words ? a.maps.of(table) : Map{a.maps.shapes[table], nullptr}) {}

  INLINE bool is_dynamic() const { return map.shape.buckets > 0; }
  INLINE bool counts_sightings() const { return map.shape.min_count > 1; }
  INLINE u32 end() const { return segment.start + segment.count; }
  INLINE Work& work() const { return a.work[table]; }
  INLINE i64 clock() const { return map.counters[kClock]; }
  INLINE u16* ranks() const { return a.ranks + u64(segment.start) * kWindowFactor + table * kLeastWindow; }
  INLINE u32* histogram() const { return a.histograms + table * kRanks; }
  INLINE u32* new_rows() const { return a.new_rows + segment.start; }
  INLINE Record newcomer(i64 id) const { return {id, 1ll << kStampBits | (clock() + 1)}; }

  INLINE void write_offsets() const {
    a.offsets[table] = i32(segment.start);
    if (table == a.table_count - 1) a.offsets[table + 1] = i32(end());
  }

  // Phase 1: stamps the entry's row, and returns it. A stamp that another thread writes meanwhile is the same.
  INLINE i32 touch(const RawEntry& entry, i64 clock) const {
    i32 row = i32(entry.row);
    Record record = entry.row < map.shape.rows ? map.records()[entry.row] : Record{-1, 0};
    if (record.id != entry.id) row = map.find(entry.id, record);
    if (row < 0 || !map.is_live(record, clock)) return kMissing;
    if (record.stamp() <= clock) {
      map.records()[row].score = lesser(record.uses() + 1, kMostUses) << kStampBits | (clock + 1);
    }
    return row;
  }

  // Also phase 1: a missing entry meets the others with its id.
  INLINE void meet(u32 number, i64 id, bool tallies) const {
    const u32 first = 2 * segment.start, own = ~number;
    for (u32 slot = first + spread(mix(id), 2 * segment.count);; slot = slot + 1 == 2 * end() ? first : slot + 1) {
      u32 seen = *static_cast<volatile u32*>(a.leaders + slot);
      if (seen == 0) seen = atomicCAS(a.leaders + slot, 0u, own);
      if (seen != 0 && a.entries[~seen].id != id) continue;
      if (seen != 0 && seen < own) atomicMax(a.leaders + slot, own);
      if (tallies) atomicAdd(a.tallies + slot, 1u);
      a.slots[number] = slot;
      return;
    }
  }

  INLINE u32 leader_of(u32 number) const { return ~a.leaders[a.slots[number]]; }

  INLINE u64* sightings_of(i64 id) const {
    return map.sightings() + u64(spread(mix(mix(id)), map.shape.sighting_buckets)) * kWays;
  }
  static INLINE u64 print_of(i64 id) { return mix(mix(id)) % (1 << kPrintBits); }
  static INLINE bool is_of(u64 sighting, i64 id) { return sighting % (1 << kPrintBits) == print_of(id); }

  // Phase 2: decides on a leader, and tells whether it waits for a row.
  INLINE bool judge(u32 number) const {
    const i64 id = a.entries[number].id;
    if (counts_sightings()) {
      u32 earlier = 0;
      for (int way = 0; way < kWays; ++way) {
        const u64 sighting = sightings_of(id)[way];
        if (is_of(sighting, id)) earlier = greater(earlier, u32(sighting >> kPrintBits) % (1 << kSeenBits));
      }
      if ((a.tallies[a.slots[number]] += earlier) < u32(map.shape.min_count)) return a.rows[number] = kTurnedAway, false;
    }
    Record record;
    const i32 row = map.shape.ttl <= clock() ? map.find(id, record) : -1;
    if (row < 0) return a.rows[number] = kWaiting, true;
    map.records()[row].score = newcomer(id).score;
    new_rows()[atomicAdd(&work().renewed, 1u)] = a.rows[number] = row;
    return false;
  }

  // Phase 3, for a slot of `leaders`: drops the id's old count.
  INLINE void forget(u32 slot) const {
    if (a.leaders[slot] == 0) return;
    const i64 id = a.entries[~a.leaders[slot]].id;
    volatile u64* ways = sightings_of(id);
    for (int way = 0; way < kWays; ++way) {
      if (is_of(ways[way], id)) ways[way] = 0;
    }
  }

  // Phase 4: keeps its new count. Each way keeps the greatest of what reaches it and passes on the rest, in any order.
  INLINE void remember(u32 slot) const {
    if (a.leaders[slot] == 0 || a.tallies[slot] >= u32(map.shape.min_count)) return;
    const i64 id = a.entries[~a.leaders[slot]].id;
    u64 sighting = (u64(clock() + 1) << kSeenBits | a.tallies[slot]) << kPrintBits | print_of(id);
    for (int way = 0; way < kWays && sighting != 0; ++way) {
      sighting = lesser(sighting, atomicMax(sightings_of(id) + way, sighting));
    }
  }

  // From phase 3 on. The window has enough rows even if every lookup has stamped one of them.
  INLINE Demand demand() const {
    const u32 used = u32(lesser<u64>(map.counters[kUsed], map.shape.rows));
    const u32 free = lesser(work().waiting, map.shape.rows - used), wanted = work().waiting - free;
    const u64 ample = greater<u64>(greater<u64>(u64(wanted) * kWindowFactor, wanted + work().lookups), kLeastWindow);
    const u64 cursor = map.counters[kCursor];
    return {used, free, wanted, cursor < used ? u32(cursor) : 0, wanted > 0 ? u32(lesser<u64>(ample, used)) : 0};
  }

  // Phase 3: the higher a row ranks, the sooner it goes. One that this step uses has 0.
  INLINE u32 rank(u32 row, i64 clock) const {
    const Record record = map.records()[row];
    if (record.stamp() > clock) return 0;
    if (!map.is_live(record, clock)) return kExpired;
    const u64 age = lesser(clock + 1 - record.stamp(), (1ll << kStampBits) - 1);
    if (!map.shape.lfu) return coarse(age, 7);
    return (62 - lesser(coarse(record.uses(), 3), 62u)) * 64 + lesser(coarse(age, 2), 63u);
  }

  // Phase 6: gives a row to the `place`-th id that waits, if there is one left. Phase 5 has listed the victims.
  INLINE void give(const Demand& demand, u32 place) const {
    if (place >= demand.free + work().victims) return;
    const u32 number = a.waiting[segment.start + place];
    u32& row = new_rows()[work().renewed + place];
    if (place < demand.free) row = demand.used + place;
    map.assign(row, newcomer(a.entries[number].id));
    a.rows[number] = i32(row);
  }

  // Phase 7: an entry that is no leader takes its leader's row.
  INLINE void follow(u32 number) const {
    if (a.rows[number] == kMissing) a.rows[number] = a.rows[leader_of(number)];
  }

  // Also phase 7, once.
  INLINE void close() const {
    a.outcomes[table] = {segment.start, segment.count, 0, 0};
    if (!is_dynamic() || work().lookups == 0) return;
    const Demand d = demand();
    const Work w = work();
    const u32 admitted = w.renewed + d.free + w.victims, refused = d.wanted - w.victims;
    a.outcomes[table] = {segment.start, segment.count, admitted, refused};
    i64* counters = map.counters;
    counters[kClock] += 1, counters[kUsed] = d.used + d.free;
    if (d.window > 0) counters[kCursor] = d.row_at(d.window);
    counters[kHits] += w.hits, counters[kMisses] += w.lookups - w.hits;
    counters[kAdmissions] += admitted, counters[kEvictions] += w.victims - w.expired, counters[kRefusals] += refused;
  }

  // In place of all that, for a norm: each id stands for the row that has its leader's number.
  INLINE void group(u32 number) const {
    if (a.rows[number] == kMissing) a.rows[number] = i32(leader_of(number) - segment.start);
  }
};
