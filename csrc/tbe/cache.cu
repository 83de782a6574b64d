// CUDA entry points of cache.h. Each strides over its items.
#include "common/cuda.cuh"

INLINE u64 fetch_add(u64* counter, u64 amount) { return atomicAdd(counter, amount); }
INLINE bool swap_if(i32* value, i32 expected, i32 wanted) { return atomicCAS(value, expected, wanted) == expected; }

#include "tbe/cache.h"

INLINE i64 first_item() { return i64(blockIdx.x) * kAges + threadIdx.x; }
INLINE i64 item_stride() { return i64(gridDim.x) * kAges; }

INLINE void add_up(u64* counter, u32 amount) {
  amount = warp_sum(amount);
  if (lane_id() == 0 && amount > 0) fetch_add(counter, amount);
}

CUDA_KERNEL(tbe_cache_touch, CacheArgs, kAges, 8) {
  const u32 now = a.now();
  Tally tally;
  for (i64 position = first_item(); position < a.lookups.count; position += item_stride()) touch(a, position, now, tally);
  if (a.counting) add_up(&a.counters->hits, tally.hits), add_up(&a.counters->misses, tally.misses);
}

CUDA_KERNEL(tbe_cache_ages, CacheArgs, kAges, 8) {
  __shared__ u32 ages[kAges];
  if (a.wanted() == 0) return;
  const u32 now = a.now();
  ages[threadIdx.x] = 0;
  __syncthreads();
  for (i64 slot = first_item(); slot < a.capacity; slot += item_stride()) atomicAdd(ages + age_of(a.stamps[slot], now), 1u);
  __syncthreads();
  if (ages[threadIdx.x] > 0) atomicAdd(a.round->ages + threadIdx.x, ages[threadIdx.x]);
}

CUDA_KERNEL(tbe_cache_replace, CacheArgs, kAges, 8) {
  __shared__ Cutoff cutoff;
  if (a.wanted() == 0) return;
  if (threadIdx.x == 0) cutoff = Cutoff::of(a);
  __syncthreads();
  const u32 now = a.now();
  u32 evictions = 0;
  for (i64 slot = first_item(); slot < a.capacity; slot += item_stride()) evictions += replace(a, slot, now, cutoff);
  add_up(&a.counters->evictions, evictions);
}

CUDA_KERNEL(tbe_cache_settle, CacheArgs, kAges, 8) { settle(a, first_item(), item_stride()); }
