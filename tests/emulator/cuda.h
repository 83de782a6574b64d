// Runs CUDA kernels on the CPU, so that machines without a GPU test their logic.
//
// Each thread of a block is a fiber, and fibers switch only at barriers and warp operations. Blocks run one at a time,
// last first, so a kernel must not wait for another block. Warp operations need the whole warp. The build traps on a
// misaligned access. This finds neither races nor slow code: the GPU tests and the benchmarks do.
#pragma once

#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Index3 { unsigned x; };
static Index3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr unsigned kMaxThreads = 1024;
constexpr size_t kStackBytes = 128 << 10;

struct Barrier { unsigned arrived, live, round; };
struct Fiber { jmp_buf resume; const Barrier* awaited; unsigned round; bool done, made; };

static Fiber fibers[kMaxThreads];
static Barrier block, warps[kMaxThreads / 32];
static unsigned long long mail[kMaxThreads / 32][2][32];
static int votes[2];
static jmp_buf scheduler;
static void (*entry)(const void*);
static const void* arguments;

static void yield() {
  if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

static void release_if_full(Barrier& barrier) {
  if (barrier.arrived == barrier.live) barrier.arrived = 0, ++barrier.round;
}

static void wait(Barrier& barrier) {
  fibers[threadIdx.x].awaited = &barrier;
  fibers[threadIdx.x].round = barrier.round;
  ++barrier.arrived;
  release_if_full(barrier);
  yield();
}

static void fiber_main() {
  for (;;) {
    entry(arguments);
    fibers[threadIdx.x].done = true;
    --block.live;
    release_if_full(block);
    yield();
  }
}

static __attribute__((noinline)) void run_fiber(unsigned thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (fibers[thread].made) _longjmp(fibers[thread].resume, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(kStackBytes);
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  fibers[thread].made = true;
  setcontext(&context);
}

// Returns 1 on a deadlock, which means that threads disagreed about a barrier or a warp operation.
static int launch(void (*kernel)(const void*), const void* args, unsigned blocks, unsigned threads) {
  entry = kernel, arguments = args, gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
    block = {0, threads, 0};
    votes[0] = votes[1] = 0;
    for (unsigned t = 0; t < threads; ++t) fibers[t].done = false, fibers[t].awaited = nullptr, warps[t / 32] = {0, 32, 0};
    while (block.live > 0) {
      bool progress = false;
      for (unsigned first = 0; first < threads; first += 32) {
        for (bool moved = true; moved;) {  // A warp runs as far ahead as it can, which exposes a missing barrier.
          moved = false;
          for (unsigned t = first; t < first + 32; ++t) {
            if (fibers[t].done || (fibers[t].awaited && fibers[t].awaited->round == fibers[t].round)) continue;
            run_fiber(t);
            moved = progress = true;
          }
        }
      }
      if (!progress) {
        for (Fiber& fiber : fibers) fiber.made = false;
        return 1;
      }
    }
  }
  return 0;
}

// Publishes `value` to the warp and returns all 32 values.
template <class T>
static const unsigned long long* exchange(T value) {
  Barrier& warp = warps[threadIdx.x / 32];
  unsigned long long* box = mail[threadIdx.x / 32][warp.round % 2];
  box[threadIdx.x % 32] = 0;
  memcpy(&box[threadIdx.x % 32], &value, sizeof value);
  wait(warp);
  return box;
}

}  // namespace emulator

#define CUDA_KERNEL(name, Args, threads, blocks)                                                              \
  CHECK_FIELDS(Args)                                                                                          \
  static void name##_body(const Args& a);                                                                     \
  extern "C" int name(const Args* args, unsigned bytes, unsigned grid, unsigned block) {                      \
    if (bytes != sizeof(Args) || block > unsigned(threads) || block % 32) return 2;                           \
    return emulator::launch([](const void* p) { name##_body(*static_cast<const Args*>(p)); }, args, grid, block); \
  }                                                                                                           \
  static void name##_body(const Args& a)

inline void __syncthreads() { emulator::wait(emulator::block); }
inline void __syncwarp(unsigned = 0) { emulator::exchange(0); }
inline void __threadfence() {}

inline int __syncthreads_or(int vote) {
  emulator::votes[0] |= vote != 0;
  __syncthreads();
  const int result = emulator::votes[0];
  __syncthreads();
  emulator::votes[0] = 0;
  __syncthreads();
  return result;
}

template <class T>
T __shfl_sync(unsigned, T value, int lane, int width = 32) {
  const int source = (threadIdx.x % 32 & ~(width - 1)) | (lane & (width - 1));
  memcpy(&value, emulator::exchange(value) + source, sizeof value);
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) { return __shfl_sync(mask, value, threadIdx.x % 32 ^ bits); }
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned step) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane >= step ? lane - step : lane);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned step) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane + step < 32 ? lane + step : lane);
}

inline unsigned __match_any_sync(unsigned, unsigned value) {
  const unsigned long long* values = emulator::exchange(value);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(values[lane] == value) << lane;
  return bits;
}
inline unsigned __ballot_sync(unsigned mask, bool vote) { return __match_any_sync(mask, vote) ^ (vote ? 0 : ~0u); }
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
inline bool __all_sync(unsigned mask, bool vote) { return __ballot_sync(mask, !vote) == 0; }

template <class T> T atomicAdd(T* address, T value) { const T old = *address; *address += value; return old; }
template <class T> T atomicOr(T* address, T value) { const T old = *address; *address |= value; return old; }
template <class T> T atomicExch(T* address, T value) { const T old = *address; *address = value; return old; }
template <class T> T atomicMax(T* address, T value) { return atomicExch(address, *address < value ? value : *address); }
template <class T> T atomicMin(T* address, T value) { return atomicExch(address, *address < value ? *address : value); }
template <class T> T atomicCAS(T* address, T expected, T value) { return atomicExch(address, *address == expected ? value : *address); }

template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldcs(const T* address) { return *address; }
template <class T> T __ldcg(const T* address) { return *address; }
template <class T> void __stcs(T* address, T value) { *address = value; }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(unsigned long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
