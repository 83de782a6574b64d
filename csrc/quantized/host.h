// Memory helpers of the quantized CPU kernels.
#pragma once

#include "common/cpu.h"

// Uninitialised workspace.
template <class T>
struct Array {
  T* const at;

  explicit Array(i64 size) : at(new T[size]) {}
  Array(const Array&) = delete;
  ~Array() { delete[] at; }
  INLINE T& operator[](i64 i) const { return at[i]; }
};

INLINE void prefetch_to_write(const void* address, i64 bytes) {
  const u64 start = reinterpret_cast<u64>(address);
  for (u64 line = start & ~63ull; line < start + bytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(line), 1, 3);
  }
}
