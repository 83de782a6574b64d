// Resolves output rows through a map on the CPU, a run at a time, by load-balancing search.
#pragma once

#include "common/cpu.h"
#include "jagged/row_maps.h"

// Calls `visit(row, run)` for runs that cover [0, rows), in tasks of `grain` rows. Bad offsets stop it at the start.
template <class Map, class Visit>
inline void resolve_rows(const Map& map, Fault* fault, i64 rows, i64 grain, int threads, Visit visit) {
  map.check(fault, 0, 1);
  if (fault->head) return;
  parallel_for(threads, ceil_div(rows, grain), [&](i64 task) {
    const i64 end = lesser(rows, (task + 1) * grain), segments = map.segments();
    i64 segment = find_segment(map, task * grain, 0, segments);
    for (i64 row = task * grain; row < end;) {
      for (int steps = 0; segment < segments && map.bound(segment + 1) <= row; ++steps) {
        segment = steps < 8 ? segment + 1 : find_segment(map, row, segment + 1, segments);
      }
      Run run = locate(map, segment, row);
      run.count = lesser(run.count, end - row);
      visit(row, run);
      row += run.count;
    }
  });
}
