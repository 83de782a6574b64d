// Tells in one pass whether bounds_check_indices has nothing to report or repair, as is usual.
// Macros: INDEX and OFFSET (types).
#include "common/cpu.h"

struct Args {
  u8* sound;  // One for each feature.
  const INDEX* indices;
  const OFFSET* offsets;
  const i64* rows;
  const i64* first_bags;  // features + 1 of them, rising from 0 to the number of bags.
  i64 features, count;
};

static bool is_sound(const Args& a, i64 feature) {
  const i64 first = a.first_bags[feature], last = a.first_bags[feature + 1];
  const i64 begin = a.offsets[first], end = a.offsets[last];
  if (begin < 0 || end > a.count) return false;
  int falls = 0;
#pragma omp simd reduction(| : falls)
  for (i64 bag = first; bag < last; ++bag) falls |= a.offsets[bag + 1] < a.offsets[bag];
  if (falls) return false;
  INDEX low = -1, high = -1;
#pragma omp simd reduction(min : low) reduction(max : high)
  for (i64 i = begin; i < end; ++i) {
    low = a.indices[i] < low ? a.indices[i] : low;
    high = a.indices[i] > high ? a.indices[i] : high;
  }
  return low == -1 && high < a.rows[feature];
}

CPU_KERNEL(find_sound, Args) {
  const int workers = a.count < (1 << 16) ? 1 : threads;
  parallel_for(workers, a.features, [&](i64 feature) { a.sound[feature] = is_sound(a, feature); });
}
