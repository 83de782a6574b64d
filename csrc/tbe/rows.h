// Sums rows in vector registers, for the CPU kernels.
#pragma once

#include "common/cpu.h"
#include "common/simd.h"

constexpr int kBlockVectors = 8;
constexpr int kBlock = kBlockVectors * kLanes;  // Columns that are summed at a time.

// N vectors of running sums. The last one has `tail` lanes.
template <int N>
struct Sums {
  static constexpr int kVectors = N;
  Floats at[N] = {};
  int tail;

  explicit Sums(int columns) : tail(columns - (N - 1) * kLanes) {}
  INLINE int columns() const { return (N - 1) * kLanes + tail; }
  INLINE Sums zeroed() const { return Sums(columns()); }  // A copy would pass through memory.
  INLINE int lanes(int vector) const { return vector < N - 1 ? kLanes : tail; }

  // Asks for the elements that `add(row)` reads.
  template <class T>
  INLINE void prefetch(const T* row) const {
    const u64 start = reinterpret_cast<u64>(row);
#pragma GCC unroll 8
    for (u64 at = 0; at <= (N - 1) * kLanes * sizeof(T); at += 64) prefetch_line(start + at);
    prefetch_line(start + columns() * sizeof(T) - 1);
  }

  template <class T>
  INLINE void add(const T* row, float scale) {
#pragma GCC unroll 8
    for (int i = 0; i < N; ++i) at[i] += scale * load(row + i * kLanes, lanes(i));
  }

  template <class T>
  INLINE void store_times(T* row, float factor) const {
#pragma GCC unroll 8
    for (int i = 0; i < N; ++i) store(row + i * kLanes, factor * at[i], lanes(i));
  }
};

// Calls `body(sums)` with zeroed sums for 1 to kBlock columns.
template <int N = kBlockVectors, class Body>
INLINE void with_sums(int columns, Body body) {
  if constexpr (N > 1) {
    if (columns <= (N - 1) * kLanes) return with_sums<N - 1>(columns, body);
  }
  body(Sums<N>(columns));
}

// How many rows ahead to prefetch: enough to keep the memory system busy, and few enough to stay in the cache.
INLINE u32 rows_ahead(i64 row_bytes) { return u32(greater<i64>(2, lesser<i64>(32, 8192 / row_bytes))); }

// The head of a wider row is enough to start the hardware's prefetcher.
INLINE void prefetch_row(const void* row, i64 bytes) { prefetch(row, lesser<i64>(bytes, 2048)); }
