// Cuts a CPU kernel's work by lookup, never by bag.
#pragma once

#include <cstring>

#include "common/cpu.h"
#include "tbe/layout.h"

// Calls `visit(feature, range)` for each `FeatureRun`, in tasks of `each` lookups.
template <class Args, class Visit>
INLINE void for_each_run(const Args& a, int threads, i64 each, Visit visit) {
  parallel_for(threads, ceil_div(a.lookups.count, each), [&](i64 task) {
    for (Range rest{u32(task * each), u32(lesser((task + 1) * each, a.lookups.count))}; rest.size() > 0;) {
      const FeatureRun run = a.lookups.first_run(a.layout, rest);
      visit(run.feature, run.range);
      rest.begin = run.range.end;
    }
  });
}

// The forward without pooling, for any row format. `write_rows(feature, range)` writes the output of those lookups.
template <class Args, class WriteRows>
INLINE void forward_unpooled(const Args& a, int threads, WriteRows write_rows) {
  constexpr i64 kTaskElements = 65536;
  const i64 dim = a.layout.width;
  bool good = true;
  for (i64 bag = 0; bag < a.layout.feature_count * a.lookups.batch; ++bag) a.lookups.bag(bag, good);
  if (!good) return;
  for_each_run(a, threads, greater<i64>(16, kTaskElements / dim), [&](int feature, Range range) {
    if (feature >= 0) return write_rows(feature, range);
    std::memset(a.output + range.begin * dim, 0, range.size() * dim * sizeof *a.output);
  });
}
