// Which rows of a sequence see each other. `_reach` in opspack/attention/kernels/masks.py has the same rule.
#pragma once

#include "jagged/offsets.h"

// A row reaches `back` places back and `forth` places on, where all context rows share one place and all targets
// another. A query also sees itself, and a context row all of the history. To ask who sees a key, swap the two reaches.
struct Mask {
  i64 length, history, context, back, forth;
  bool of_keys;

  // The positions that meet `own`: three spans, which may overlap.
  INLINE void spans(i64 own, Span (&met)[3]) const {
    const i64 anchor = greater(context - 1, 0ll), place = clamp(own, anchor, history);
    const i64 end = own >= history ? history : place + forth < history ? place + forth + 1 : length;
    met[0] = {place - back > anchor ? place - back : 0, end};
    met[1] = {own, own + 1};
    met[2] = {0, of_keys ? (own < history ? context : 0) : (own < context ? history : 0)};
  }
};
