// The formats of rows, with FBGEMM's numbers. Only FBGEMM reads fp8, but its rows can be copied.
#pragma once

#include "common/base.h"

enum Format { kFp32, kFp16, kInt8, kInt4, kInt2, kBf16, kFp8 };

// An integer row of a table starts with an fp16 scale and an fp16 bias. Its codes follow, lowest bits first.
constexpr int kHeaderBytes = 4;

INLINE constexpr bool is_integer(int format) { return format >= kInt8 && format <= kInt2; }

INLINE constexpr int element_bits(int format) {
  return format == kFp32 ? 32 : format == kFp16 || format == kBf16 ? 16 : format == kInt4 ? 4 : format == kInt2 ? 2 : 8;
}

INLINE constexpr i64 row_bytes(int format, i64 dim) {
  return (dim * element_bits(format) + 7) / 8 + (is_integer(format) ? kHeaderBytes : 0);
}

template <int N>
struct Number {
  static constexpr int kValue = N;
};

// Calls `body(Number<n>)`. `Choices` has a bit set for each value that n may have, and only those are compiled.
template <u32 Choices, int N = 0, class Body>
INLINE void with_number(int n, Body body) {
  if constexpr (Choices >> N & 1) {
    if (Choices >> N == 1 || n == N) return body(Number<N>{});
  }
  if constexpr (Choices >> N > 1) with_number<Choices, N + 1>(n, body);
}
