// CPU entry points of admit.h. All threads stamp the hits, and then one takes each table through the other phases.
#include "tbe/dynamic/admit.h"

#include "common/cpu.h"

namespace {

constexpr u32 kAhead = 16;

i64 tile_count(const AdmitArgs& a) { return Admission(a, a.table_count - 1).end() / kTile + a.table_count; }

template <bool Stamps>
void begin(const AdmitArgs& a, u32 tile) {
  const Admission t(a, a.table_of(tile));
  const u32 first = t.segment.start + (tile - a.first_tile(t.table)) * kTile, end = lesser(first + kTile, t.end());
  const bool stamps = Stamps && t.is_dynamic();
  const i64 clock = stamps ? t.clock() : 0;
  u32 lookups = 0, hits = 0;
  for (u32 i = first; i < end; ++i) {
    if (stamps && i + kAhead < end) {
      const RawEntry& later = a.entries[i + kAhead];
      later.row < t.map.shape.rows ? prefetch(t.map.records() + later.row, 1)
                                   : prefetch(t.map.buckets() + t.map.home(later.id), 1);
    }
    const RawEntry& entry = a.entries[i];
    const bool is_raw = t.is_dynamic() && entry.id != -1;
    a.rows[i] = !is_raw ? i32(entry.id) : Stamps ? t.touch(entry, clock) : kMissing;
    a.sources[i] = entry.source;
    lookups += is_raw, hits += is_raw && a.rows[i] >= 0;
  }
  __atomic_fetch_add(&t.work().lookups, lookups, __ATOMIC_RELAXED);
  __atomic_fetch_add(&t.work().hits, hits, __ATOMIC_RELAXED);
}

template <class Body>
void for_each_missing(const Admission& t, Body body) {
  for (u32 i = t.segment.start; i < t.end(); ++i) {
    if (t.a.rows[i] == kMissing) body(i);
  }
}

void choose_victims(const Admission& t, const Demand& demand) {
  const i64 clock = t.clock();
  u32* histogram = t.histogram();
  u16* ranks = t.ranks();
  for (u32 place = 0; place < demand.window; ++place) ++histogram[ranks[place] = t.rank(demand.row_at(place), clock)];
  u32 bar = kExpired, above = 0;
  while (bar > 0 && above + histogram[bar] < demand.wanted) above += histogram[bar--];
  u32 quota = bar > 0 ? demand.wanted - above : 0;
  t.work().victims = above + quota, t.work().expired = lesser(histogram[kExpired], demand.wanted);
  u32* victim = t.new_rows() + t.work().renewed + demand.free;
  for (u32 place = 0; place < demand.window; ++place) {
    if (ranks[place] < bar || (ranks[place] == bar && quota == 0)) continue;
    quota -= ranks[place] == bar;
    *victim++ = demand.row_at(place);
  }
}

void admit_missing(const Admission& t) {
  const AdmitArgs& a = t.a;
  u32* waiting = a.waiting + t.segment.start;
  for_each_missing(t, [&](u32 i) { t.meet(i, a.entries[i].id, t.counts_sightings()); });
  for_each_missing(t, [&](u32 i) {
    if (t.leader_of(i) == i && t.judge(i)) waiting[t.work().waiting++] = i;
  });
  if (t.counts_sightings()) {
    for (u32 slot = 2 * t.segment.start; slot < 2 * t.end(); ++slot) t.forget(slot);
    for (u32 slot = 2 * t.segment.start; slot < 2 * t.end(); ++slot) t.remember(slot);
  }
  const Demand demand = t.demand();
  if (demand.window > 0) choose_victims(t, demand);
  for (u32 place = 0, count = demand.free + t.work().victims; place < count; ++place) {
    if (const u32 later = place + kAhead; later < count) {
      prefetch(t.map.buckets() + t.map.home(a.entries[waiting[later]].id), 1);
      if (later >= demand.free) {
        prefetch(t.map.buckets() + t.map.home(t.map.records()[t.new_rows()[t.work().renewed + later]].id), 1);
      }
    }
    t.give(demand, place);
  }
  for_each_missing(t, [&](u32 i) { t.follow(i); });
}

template <bool Stamps, class Rest>
void run(const AdmitArgs& a, int threads, Rest rest) {
  if (tile_count(a) < a.table_count + 2) threads = 1;
  parallel_for(threads, tile_count(a), [&](i64 tile) { begin<Stamps>(a, u32(tile)); });
  parallel_for(threads, a.table_count, [&](i64 table) {
    const Admission t(a, table);
    t.write_offsets();
    rest(t);
  });
}

}  // namespace

CPU_KERNEL(dynamic_admit, AdmitArgs) {
  run<true>(a, threads, [](const Admission& t) {
    if (t.work().hits < t.work().lookups) admit_missing(t);
    t.close();
  });
}

CPU_KERNEL(dynamic_group, AdmitArgs) {
  run<false>(a, threads, [&](const Admission& t) {
    for_each_missing(t, [&](u32 i) { t.meet(i, a.entries[i].id, false), t.group(i); });
  });
}
