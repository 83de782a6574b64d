// Inverts a permutation by a scatter: out[permute[i]] = i. An entry that nothing names is -1. Macro: INDEX (type).
#pragma once

#include "jagged/offsets.h"

// opspack/sparse/faults.py words them.
enum InvertFault { kOutside, kRepeated };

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
