// Two passes over a list of indices: checking them, and inverting them.
#pragma once

#include "jagged/offsets.h"

// Copies the indices, with 0 in place of each that is not from `lowest` to below its limit.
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

enum InvertFault { kOutside, kRepeated };

// out[permute[i]] = i. An entry that nothing names is -1.
struct InvertArgs {
  INDEX* out;
  const INDEX* permute;
  i64 count;
  Fault* fault;
  i64 code;

  // `exchange(address, value)` stores a value and returns the one before.
  template <class Exchange>
  INLINE void invert(i64 i, Exchange exchange) const {
    const i64 target = permute[i];
    if (target < 0 || target >= count) {
      report(fault, code + kOutside, i, target);
    } else if (exchange(out + target, INDEX(i)) != -1) {
      report(fault, code + kRepeated, i, target);
    }
  }
};
