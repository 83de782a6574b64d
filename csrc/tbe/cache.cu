// CUDA entry points of cache_replace.h. Each strides over its items.
#include "common/cuda.cuh"

INLINE u64 fetch_add(u64* counter, u64 amount) { return atomicAdd(counter, amount); }
INLINE bool swap_if(i32* value, i32 expected, i32 wanted) { return atomicCAS(value, expected, wanted) == expected; }

constexpr int kThreads = 256;

// Adds the block's amounts to `counter`, and returns where this thread's starts. The whole block calls it.
INLINE u64 reserve(u64* counter, u32 amount) {
  __shared__ u64 start;
  u32 total;
  const u32 before = block_prefix_sum<kThreads>(amount, total);
  if (threadIdx.x == 0) start = total > 0 ? fetch_add(counter, total) : 0;
  __syncthreads();
  return start + before;
}

#include "tbe/cache_replace.h"

static_assert(kThreads == kAges);

INLINE i64 first_item() { return i64(blockIdx.x) * kThreads + threadIdx.x; }
INLINE i64 item_stride() { return i64(gridDim.x) * kThreads; }

INLINE void add_up(u64* counter, u32 amount) {
  amount = warp_sum(amount);
  if (lane_id() == 0 && amount > 0) fetch_add(counter, amount);
}

CUDA_KERNEL(tbe_cache_touch, CacheArgs, kThreads, 4) {
  const u32 now = a.now();
  Tally tally;
  for (i64 position = first_item(); position < a.lookups.count; position += item_stride())
    touch(a, position, now, tally);
  if (a.counting) add_up(&a.counters->hits, tally.hits), add_up(&a.counters->misses, tally.misses);
}

CUDA_KERNEL(tbe_cache_ages, CacheArgs, kThreads, 4) {
  __shared__ u32 ages[2][kAges];
  if (a.wanted() == 0) return;
  const u32 now = a.now();
  ages[0][threadIdx.x] = ages[1][threadIdx.x] = 0;
  __syncthreads();
  for (i64 slot = first_item(); slot < a.capacity; slot += item_stride()) {
    atomicAdd(&ages[a.dirty[slot]][age_of(a.stamps[slot], now)], 1u);
  }
  __syncthreads();
  for (int dirty = 0; dirty < 2; ++dirty) {
    if (const u32 count = ages[dirty][threadIdx.x]) atomicAdd(&a.round->ages[dirty][threadIdx.x], count);
  }
}

CUDA_KERNEL(tbe_cache_replace, CacheArgs, kThreads, 4) {
  __shared__ Cutoff cutoff;
  if (a.wanted() == 0) return;
  if (threadIdx.x == 0) cutoff = Cutoff::of(a);
  __syncthreads();
  const u32 now = a.now();
  u32 evictions = 0;
  for (i64 first = i64(blockIdx.x) * kThreads * kStrip; first < a.capacity; first += item_stride() * kStrip) {
    evictions += replace(a, first + threadIdx.x, kThreads, now, cutoff);
  }
  add_up(&a.counters->evictions, evictions);
}

CUDA_KERNEL(tbe_cache_settle, CacheArgs, kThreads, 4) { settle(a, first_item(), item_stride()); }
