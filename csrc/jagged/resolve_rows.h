// Resolves output rows through a map on the CPU, a run at a time. A load-balancing search finds where a task starts.
#pragma once

#include "common/cpu.h"
#include "jagged/masks.h"
#include "jagged/specialised.h"

// Where a run starts, and where its task ends.
struct Place {
  i64 segment, row, end;
};

// Calls `visit(row, run)` for the rows [row, stop) of a segment that starts at `begin`.
template <class Map, class Visit>
INLINE void visit_segment(const Map& map, i64 segment, i64 begin, i64 row, i64 stop, Visit visit) {
  while (row < stop) {
    const Run run = map.source(segment, row - begin);
    // Most segments are one run. As a branch, its length need not wait for the source's offsets to load.
    if (__builtin_expect(run.count >= stop - row, 1)) return visit(row, Run{run.source, stop - row, run.pick});
    visit(row, run);
    row += run.count;
  }
}

// Walks the ones of the word, where `source` would search for each.
template <class Visit>
INLINE void visit_segment(const Compress& map, i64 segment, i64 begin, i64 row, i64 stop, Visit visit) {
  u32 ones = map.bits[segment];
  for (i64 skipped = begin; skipped < row && ones != 0; ++skipped) ones &= ones - 1;
  for (; row < stop; ++row, ones &= ones - 1) {
    const i64 source = ones ? 32 * segment + __builtin_ctz(ones) : map.rows;
    visit(row, Run{source < map.rows ? source : -1, 1});
  }
}

// Calls `walk()`, a loop over the segments of `map`.
template <class Map, class Walk>
INLINE void walk_segments(const Map& map, Walk walk) {
  if constexpr (kSame<Map, Pick>) {
    specialised(map.picks, map.target.entries.bytes == 8 && map.from.entries.bytes == 8 && map.sign == 0, walk);
  } else if constexpr (kSame<Map, Positions>) {
    specialised(map.starts.entries, true, walk);
  } else {
    walk();
  }
}

// Calls `visit(a, place, run)` for runs that cover [0, rows), in tasks of `grain` rows. A task's runs come in order.
// Bad offsets stop it at the start.
template <class Args, class Visit>
inline void resolve_rows(const Args& shared, i64 rows, i64 grain, int threads, Visit visit) {
  shared.map.check(shared.fault, 0, 1);
  if (shared.fault->head) return;
  parallel_for(threads, ceil_div(rows, grain), [&](i64 task) {
    const Args a = shared;  // A copy, which the stores cannot alias.
    const i64 end = lesser(rows, (task + 1) * grain), segments = a.map.segments();
    i64 row = task * grain, segment = find_segment(a.map, row, 0, segments);
    const auto visit_run = [&](i64 first, Run run) LAMBDA_INLINE { visit(a, Place{segment, first, end}, run); };
    i64 begin = segment < segments ? a.map.bound(segment) : end;
    if (row < begin) {
      visit_run(row, {-1, lesser(begin, end) - row});
      row = lesser(begin, end);
    }
    walk_segments(a.map, [&]() LAMBDA_INLINE {
      for (; row < end && segment < segments; ++segment) {
        const i64 stop = lesser(a.map.bound(segment + 1), end);
        if (stop <= row) continue;
        visit_segment(a.map, segment, begin, row, stop, visit_run);
        begin = row = stop;
      }
    });
    if (row < end) visit_run(row, {-1, end - row});
  });
}
