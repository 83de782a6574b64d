// Warp and block primitives for CUDA kernels.
//
// tests/emulator also builds the CUDA kernels as plain C++. __CUDACC__ is not defined there, so each piece of inline
// PTX has a portable twin.
#pragma once

#include "common/base.h"

// CUDA_KERNEL(name, Args, threads, blocks) { ... } reads its arguments from `a`. It leaves registers for `blocks`
// resident blocks of `threads` threads on a multiprocessor.
#ifdef __CUDACC__
#define CUDA_KERNEL(name, Args, threads, blocks)                                                          \
  CHECK_FIELDS(Args)                                                                                      \
  extern "C" __global__ void __launch_bounds__(threads, (threads) * (blocks) > kResidentThreads           \
                                                            ? kResidentThreads / (threads) : (blocks)) \
      name(const __grid_constant__ Args a)
constexpr int kResidentThreads =
    __CUDA_ARCH__ == 750 ? 1024 : (__CUDA_ARCH__ % 100 == 0 && __CUDA_ARCH__ <= 1000) ? 2048 : 1536;
#endif

constexpr int kWarp = 32;
constexpr u32 kAllLanes = 0xffffffffu;

INLINE int lane_id() { return threadIdx.x % kWarp; }
INLINE int warp_id() { return threadIdx.x / kWarp; }
INLINE u32 lanes_below() { return (1u << lane_id()) - 1; }

template <class T>
INLINE T from_lane(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

// Combines `value` over the lanes whose numbers differ only in the bits [low, high); both are powers of two. With
// low = 1 that is a group of `high` neighbours. The whole warp calls it, and every lane gets its result.
template <class T, class Combine>
INLINE T warp_reduce(T value, int low, int high, Combine combine) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    if (step >= low && step < high) value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

template <class T>
INLINE T warp_sum(T value, int low = 1, int high = kWarp) {
  return warp_reduce(value, low, high, [](T x, T y) { return x + y; });
}

INLINE u32 warp_max(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  return warp_reduce(value, 1, kWarp, [](u32 x, u32 y) { return greater(x, y); });
#endif
}

// `first_true` by a whole warp, 32 probes at a time. The lanes pass the same arguments and get the same result.
template <class Predicate>
INLINE i64 warp_first_true(i64 low, i64 high, Predicate holds) {
  while (low < high) {
    const i64 stride = (high - low + kWarp - 1) >> 5;
    const i64 probe = low + stride * (lane_id() + 1) - 1;
    const u32 hits = __ballot_sync(kAllLanes, probe >= high || holds(probe));
    if (hits == 0) return high;
    low += stride * (__ffs(hits) - 1);
    high = lesser(high, low + stride - 1);
  }
  return high;
}

// The sum of `value` over the block's earlier threads; `total` gets the sum over all. The whole block calls it, or with
// one warp's number of `Threads`, a warp by itself.
template <int Threads, class T>
INLINE T block_prefix_sum(T value, T& total) {
  T inclusive = value;
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, inclusive, step);
    if (lane_id() >= step) inclusive += earlier;
  }
  if (Threads == kWarp) {
    total = from_lane(inclusive, kWarp - 1);
    return inclusive - value;
  }
  __shared__ T warp_totals[Threads / kWarp];
  __syncthreads();  // An earlier call may still be reading.
  if (lane_id() == kWarp - 1) warp_totals[warp_id()] = inclusive;
  __syncthreads();
  T before = inclusive - value;
  total = 0;
#pragma unroll
  for (int warp = 0; warp < Threads / kWarp; ++warp) {
    if (warp == warp_id()) before += total;
    total += warp_totals[warp];
  }
  return before;
}

// Hides how an address in global memory came about. The compiler would otherwise redo the 64-bit arithmetic for each
// predicated access near it, which takes five instructions an access.
template <class T>
INLINE T* computed_once(T* address) {
#ifdef __CUDACC__
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}

// `count` rows of `width` elements after `start`. Left to itself, the compiler takes more instructions for this.
template <class T>
INLINE const T* advanced(const T* start, u32 count, u32 width) {
#ifdef __CUDACC__
  const T* result;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(result) : "r"(count), "r"(width * u32(sizeof(T))), "l"(start));
  __builtin_assume(__isGlobal(result));
  return result;
#else
  return start + u64(count) * width;
#endif
}

// Always true. Under a branch on this, all loads into `loaded` are in flight before the first use; otherwise the compiler
// saves registers by waiting for them in turn. It cannot move them into the branch, since the side never taken uses them.
template <class T>
INLINE bool all_in_flight(const T& loaded) {
#ifdef __CUDACC__
  if (__builtin_expect(__activemask() == 0, 0)) {
#pragma unroll
    for (int i = 0; i < sizeof loaded / 4; ++i) {
      asm volatile("nanosleep.u32 %0;" ::"r"(reinterpret_cast<const u32*>(&loaded)[i]));
    }
    return false;
  }
#endif
  return true;
}

INLINE void prefetch_to_l2(const void* address) {
#ifdef __CUDACC__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}
