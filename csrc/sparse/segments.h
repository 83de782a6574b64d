// Shares segments out among the CPU's threads. A segment has one worker.
#pragma once

#include "common/cpu.h"

// Calls `visit(own, first, end)` for ranges of segments. `own` is a copy of `a`, which the stores cannot alias.
template <class Args, class Visit>
static void for_segments(const Args& a, i64 segments, i64 entries, int threads, Visit visit) {
  const i64 tasks = lesser(segments, (segments + entries) / (1 << 16) + 1);
  parallel_for(threads, tasks, [&](i64 task) {
    const Args own = a;
    visit(own, segments * task / tasks, segments * (task + 1) / tasks);
  });
}
