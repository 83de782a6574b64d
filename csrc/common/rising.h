// The CPU's quick way to learn that offsets have no fault to look for.
#pragma once

#include "common/base.h"

// Whether `count` offsets, at least one, never decrease and lie in [0, limit].
template <class T>
inline bool rises_within(const T* offsets, i64 count, i64 limit) {
  T falls = 0;
#pragma omp simd reduction(| : falls)
  for (i64 i = 1; i < count; ++i) falls |= offsets[i] < offsets[i - 1];
  return !falls && offsets[0] >= 0 && offsets[count - 1] <= limit;
}
