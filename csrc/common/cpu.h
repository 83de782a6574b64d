// Entry points and threading for CPU kernels.
#pragma once

#include <new>

#include "common/base.h"

#define LAMBDA_INLINE __attribute__((always_inline))

// CPU_KERNEL(name, Args) { ... } reads its arguments from `a`, and the number of torch's threads from `threads`.
// Allocate outside `parallel_for` only: a failure there becomes a MemoryError, and one inside would end the process.
#define CPU_KERNEL(name, Args)                           \
  CHECK_FIELDS(Args)                                     \
  static void name##_body(const Args& a, int threads);   \
  extern "C" int name(const Args* args, int threads) {   \
    try {                                                \
      name##_body(*args, threads);                       \
    } catch (const std::bad_alloc&) {                    \
      return 1;                                          \
    }                                                    \
    return 0;                                            \
  }                                                      \
  static void name##_body(const Args& a, int threads)

// `GOMP_parallel` of the OpenMP runtime that torch has loaded, or null. opspack/runtime/cpu.py sets it.
extern "C" {
void (*start_threads)(void (*run)(void*), void* data, unsigned threads, unsigned flags) = nullptr;
}

// Calls `body(task)` for each task in [0, tasks), on torch's threads. They take tasks in order as they fall idle.
template <class Body>
inline void parallel_for(int threads, i64 tasks, Body body) {
  if (threads <= 1 || tasks <= 1 || start_threads == nullptr) {
    for (i64 task = 0; task < tasks; ++task) body(task);
    return;
  }
  struct Work {
    Body& body;
    i64 tasks;
    alignas(64) i64 next;
  } work{body, tasks, 0};
  const auto run = [](void* data) {
    Work& shared = *static_cast<Work*>(data);
    for (i64 task; (task = __atomic_fetch_add(&shared.next, 1, __ATOMIC_RELAXED)) < shared.tasks;) shared.body(task);
  };
  start_threads(run, &work, threads, 0);
}

// Asks for the line at `address`, which need not be valid. It goes to L2, which takes more misses at once than L1.
INLINE void prefetch_line(u64 address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

INLINE void prefetch(const void* address, i64 bytes) {
  const u64 start = reinterpret_cast<u64>(address);
  for (u64 line = start & ~63ull; line < start + bytes; line += 64) prefetch_line(line);
}

// For an array that is read in order beside scattered rows, whose prefetches crowd out the hardware's own.
INLINE void prefetch_stream(const void* address) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<u64>(address) + 512), 0, 3);
}
