// See bounds.h. `find_bad_offsets` runs first and `check_ids` last. `repair_offsets` runs between them, if at all.
//
// Here `repairs` has two more entries: whether any offset is bad, and whether any of `first_bags` is. All start as 0.
#include "common/cuda.cuh"
#include "sparse/bounds.h"

constexpr int kThreads = 256, kIdsPerThread = 8;

CUDA_KERNEL(find_bad_offsets, Args, kThreads, 8) {
  const i64 i = i64(blockIdx.x) * kThreads + threadIdx.x;
  for (i64 f = i; f <= a.features; f += i64(gridDim.x) * kThreads) {  // The caller reports these.
    const i64 first = a.first_bags[f];
    if (first < (f ? a.first_bags[f - 1] : 0) || first * a.batch > a.bags) a.repairs[2] = 1;
  }
  if (i > a.bags) return;
  const i64 entry = a.offsets[i];
  if (entry < (i ? a.offsets[i - 1] : 0)) {
    report(a.fault, a.offsets_code + (i ? kDecreasing : kNegative), i, entry);
  } else if (i == a.bags && entry != a.count) {
    report(a.fault, entry > a.count ? a.offsets_code + kPastLimit : a.end_code, i, entry);
  } else {
    return;
  }
  a.repairs[1] = 1;
}

// Each offset becomes the largest so far, within [0, count]. This is rare, so one block does it, a stretch a thread.
CUDA_KERNEL(repair_offsets, Args, kThreads, 1) {
  __shared__ i64 largest[kThreads];
  if (!a.repairs[1] || a.repairs[2]) return;
  const i64 each = a.bags / kThreads + 1, begin = threadIdx.x * each, end = lesser(begin + each, a.bags + 1);
  i64 top = 0, repairs = 0;
  for (i64 i = begin; i < end; ++i) top = greater<i64>(top, a.offsets[i]);
  largest[threadIdx.x] = top;
  __syncthreads();
  top = 0;
  for (u32 earlier = 0; earlier < threadIdx.x; ++earlier) top = greater(top, largest[earlier]);
  for (i64 i = begin; i < end; ++i) {
    const i64 entry = a.offsets[i];
    top = greater(top, entry);
    const i64 repaired = i == a.bags ? a.count : lesser(top, a.count);
    if (repaired != entry) a.offsets[i] = repaired, ++repairs;
  }
  if (repairs) atomicAdd(a.repairs, u64(repairs));
}

CUDA_KERNEL(check_ids, Args, kThreads, 6) {
  if ((a.fault && a.repairs[1]) || a.repairs[2]) return;
  const i64 first = i64(blockIdx.x) * kThreads * kIdsPerThread;
  INDEX ids[kIdsPerThread];
#pragma unroll
  for (int k = 0; k < kIdsPerThread; ++k) {
    const i64 at = first + k * kThreads + threadIdx.x;
    ids[k] = at < a.count ? a.indices[at] : -1;
  }
  // `next` is the first feature that starts after this thread's id. Ids outside all features have no upper limit.
  i64 next = warp_first_true(0, a.features + 1, [&](i64 feature) { return a.first_id(feature) > first; });
  i64 end = 0, limit = 0;
  u32 repairs = 0;
#pragma unroll
  for (int k = 0; k < kIdsPerThread; ++k) {
    const i64 at = first + k * kThreads + threadIdx.x;
    if (at >= a.count) break;
    if (at >= end) {
      while ((end = next <= a.features ? a.first_id(next) : kEndless) <= at) ++next;
      limit = next >= 1 && next <= a.features ? a.rows[next - 1] : kEndless;
    }
    if (ids[k] >= -1 && ids[k] < limit) continue;
    report(a.fault, a.id_code, at, ids[k]);
    if (!a.fault) a.indices[at] = 0, ++repairs;
  }
  repairs = warp_sum(repairs);
  if (repairs && lane_id() == 0) atomicAdd(a.repairs, u64(repairs));
}
