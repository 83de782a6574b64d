// See expand.h.
#include "jagged/short_runs.h"
#include "sparse/expand.h"
#include "sparse/segments.h"

CPU_KERNEL(expand_segments, ExpandArgs) {
  a.finish(0, 1);
  if (a.fault->head) return;
  const auto expand = [](const ExpandArgs& own, i64 first, i64 end) LAMBDA_INLINE {
    const i64 limit = own.target[end];
    for (i64 s = first, place = own.target[first]; s < end; ++s) {
      const i64 pick = own.picks[s], count = own.target.entries[s + 1] - place;  // `finish` has checked the offsets.
      if (u64(pick) < u64(own.source.segments) && own.source.entries[pick + 1] - own.source.entries[pick] >= count) {
        count_up(own.out + place, own.source.entries[pick], count, limit - place);
      } else {
        own.expand(s, 0, 1);
      }
      place += count;
    }
  };
  for_segments(a, a.target.segments, a.target.limit, threads, expand);
}
