// See bounds.h. Nearly all batches are sound, which one parallel pass tells. One thread goes through any other.
// The caller has checked `first_bags`.
#include "common/cpu.h"
#include "sparse/bounds.h"

static bool is_sound_feature(const Args& a, i64 feature) {
  const i64 first = a.first_bags[feature] * a.batch, last = a.first_bags[feature + 1] * a.batch;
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

static bool is_sound(const Args& a, int threads) {
  if (a.first_bags[0] != 0 || a.first_bags[a.features] * a.batch != a.bags) return false;
  if (a.offsets[0] != 0 || a.offsets[a.bags] != a.count) return false;
  bool sound = true;
  parallel_for(a.count < (1 << 16) ? 1 : threads, a.features, [&](i64 feature) {
    if (!is_sound_feature(a, feature)) __atomic_store_n(&sound, false, __ATOMIC_RELAXED);
  });
  return sound;
}

static void check_offsets(const Args& a) {
  Offsets{{a.offsets, sizeof(OFFSET)}, a.bags, a.count, a.offsets_code}.check(a.fault, 0, 1);
  if (a.offsets[a.bags] != a.count) report(a.fault, a.end_code, a.bags, a.offsets[a.bags]);
}

// Each offset becomes the largest so far, within [0, count].
static void repair_offsets(const Args& a) {
  for (i64 i = 0, top = 0; i <= a.bags; ++i) {
    top = i == a.bags ? a.count : clamp(a.offsets[i], top, a.count);
    if (a.offsets[i] != top) a.offsets[i] = top, ++*a.repairs;
  }
}

// Ids outside all features have no upper limit.
static void check_ids(const Args& a) {
  for (i64 feature = -1, i = 0; feature <= a.features; ++feature) {
    const i64 end = feature < a.features ? a.first_id(feature + 1) : a.count;
    const i64 limit = feature >= 0 && feature < a.features ? a.rows[feature] : kEndless;
    for (; i < end; ++i) {
      if (a.indices[i] >= -1 && a.indices[i] < limit) continue;
      if (a.fault) return report(a.fault, a.id_code, i, a.indices[i]);
      a.indices[i] = 0, ++*a.repairs;
    }
  }
}

CPU_KERNEL(check_batch, Args) {
  *a.repairs = 0;
  if (is_sound(a, threads)) return;
  a.fault ? check_offsets(a) : repair_offsets(a);
  if (!a.fault || !a.fault->head) check_ids(a);
}
