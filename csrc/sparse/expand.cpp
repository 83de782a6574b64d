// See expand.h.
#include "sparse/expand.h"
#include "sparse/segments.h"

CPU_KERNEL(expand_segments, ExpandArgs) {
  a.finish(0, 1);
  if (a.fault->head) return;
  const auto expand = [](const ExpandArgs& own, i64 s) { own.expand(s, 0, 1); };
  for_segments(a, a.target.segments, a.target.limit, threads, expand);
}
