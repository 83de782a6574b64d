// Writes runs of changing length on the CPU, where the branches on a short run's length would cost more than its bytes.
// So these write whole blocks, past the run's end but within its `room`. The caller writes the later runs afterwards.
#pragma once

#include <cstring>
#include <type_traits>

#include "common/base.h"

// `room` counts bytes that both sides have.
template <i64 Block>
INLINE void copy_run(void* out, const void* source, i64 bytes, i64 room) {
  if (bytes > Block || room < Block) {
    std::memcpy(out, source, bytes);
    return;
  }
  constexpr i64 kStep = lesser<i64>(Block, 32);  // One `memcpy` of the block would move only 16 bytes at a time.
  typedef u8 Vector __attribute__((vector_size(kStep)));
#pragma GCC unroll 4
  for (i64 at = 0; at < Block; at += kStep) {
    Vector part;
    std::memcpy(&part, static_cast<const u8*>(source) + at, kStep);
    std::memcpy(static_cast<u8*>(out) + at, &part, kStep);
  }
}

// Writes first, first + 1, ...
template <class T>
INLINE void count_up(T* out, i64 first, i64 count, i64 room) {
  using Unsigned = std::make_unsigned_t<T>;
  constexpr int kInVector = 32 / sizeof(T), kBlock = 4 * kInVector;
  typedef Unsigned Vector __attribute__((vector_size(32)));
  if (room - count < kBlock) {
    for (i64 i = 0; i < count; ++i) out[i] = first + i;
    return;
  }
  Vector numbers;
#pragma GCC unroll 8
  for (int i = 0; i < kInVector; ++i) numbers[i] = i;
  numbers += Unsigned(first);
  const T* end = out + count;
  do {
#pragma GCC unroll 4
    for (int i = 0; i < kBlock; i += kInVector, numbers += kInVector) std::memcpy(out + i, &numbers, sizeof numbers);
  } while ((out += kBlock) < end);
}
