// A segmented iota: out[target[s] + j] = source[picks[s]] + j, or -1 where that is no row of the source segment.
// `lanes` workers share a segment, and worker `lane` takes every `lanes`-th of its entries. Macro: VALUE (type).
#pragma once

#include "jagged/offsets.h"

struct ExpandArgs {
  VALUE* out;
  Ints picks;
  Offsets source, target;
  i64 lanes;
  Fault* fault;
  i64 bad_pick;

  INLINE void expand(i64 segment, i64 lane, i64 lanes) const {
    const i64 pick = picks[segment];
    const bool found = pick >= 0 && pick < source.segments;
    if (!found && lane == 0) report(fault, bad_pick, segment, pick);
    const Span from = found ? source.span(pick) : Span{0, 0}, to = target.span(segment);
    for (i64 j = lane; j < to.size(); j += lanes) out[to.begin + j] = j < from.size() ? from.begin + j : -1;
  }

  // Checks a share of the offsets, and fills a share of what lies before the first segment and after the last.
  INLINE void finish(i64 first, i64 step) const {
    source.check(fault, first, step);
    target.check(fault, first, step);
    for (i64 i = first; i < target[0]; i += step) out[i] = -1;
    for (i64 i = target[target.segments] + first; i < target.limit; i += step) out[i] = -1;
  }
};
