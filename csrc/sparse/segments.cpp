// See segments.h. Here a segment has one worker.
#include "common/cpu.h"
#include "sparse/segments.h"

// Calls `visit(own, segment)` for each segment. `own` is a copy of the arguments, which the stores cannot alias.
template <class Args, class Visit>
static void for_segments(const Args& a, i64 segments, i64 entries, int threads, Visit visit) {
  const i64 tasks = lesser(segments, (segments + entries) / (1 << 16) + 1);
  parallel_for(threads, tasks, [&](i64 task) {
    const Args own = a;
    for (i64 s = segments * task / tasks, end = segments * (task + 1) / tasks; s < end; ++s) visit(own, s);
  });
}

CPU_KERNEL(sum_segments, SumArgs) {
  a.offsets.check(a.fault, 0, 1);
  for_segments(a, a.offsets.segments, a.offsets.limit * a.scale, threads, [](const SumArgs& own, i64 s) {
    const Span span = own.offsets.span(s);
    u64 total = 0;
#pragma omp simd reduction(+ : total)
    for (i64 i = span.begin * own.scale; i < span.end * own.scale; ++i) total += own.values[i];
    own.out[s] = total;
  });
}

CPU_KERNEL(expand_segments, ExpandArgs) {
  a.finish(0, 1);
  if (a.fault->head) return;
  const auto expand = [](const ExpandArgs& own, i64 s) { own.expand(s, 0, 1); };
  for_segments(a, a.target.segments, a.target.limit, threads, expand);
}
