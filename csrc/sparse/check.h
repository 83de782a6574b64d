// An elementwise range check: copies the indices, with 0 in place of each that is not from `lowest` to below its limit.
#pragma once

#include "jagged/offsets.h"

struct CheckArgs {
  i64* out;
  Ints indices;
  Ints limits;  // One for each index, or else `limit` for all.
  i64 lowest, limit, count;
  Fault* fault;
  i64 code;

  INLINE void check(i64 i) const {
    const i64 index = indices[i];
    const bool fits = index >= lowest && index < (limits.bytes ? limits[i] : limit);
    if (!fits) report(fault, code, i, index);
    out[i] = fits ? index : 0;
  }
};
