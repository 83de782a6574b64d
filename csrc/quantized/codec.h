// Row-wise quantization: what the CPU and CUDA kernels share, so that they give the same bytes.
// Macros: VALUE, the type of the floats; BITS in a code; HEADER, the type of scale and bias (float or Half).
// The including file defines `as_header(x)`, which rounds to HEADER, and `clamp(x, low, high)`, which is `low` for NaN.
#pragma once

#include "common/base.h"

struct CodecArgs {
  VALUE* values;  // [rows, dim], contiguous.
  u8* packed;
  i64 rows;
  i64 dim;
  i64 stride;     // Of `packed`.
  i64 codes_at;   // In a packed row.
  i64 header_at;
  i64 group_bits;  // On CUDA a row takes a group of 2^group_bits lanes.
};

constexpr int kTopCode = (1 << BITS) - 1;

// Turns the bits of a float into an integer that sorts like it, and back. -0 is below 0, and NaNs are at both ends,
// so a row's least and greatest do not depend on the order in which they are found. I is i32 or a vector of them.
template <class I>
INLINE I sort_key(I bits) {
  return bits ^ (bits >> 31 & 0x7fffffff);
}

struct Scaling {
  float scale, bias, inverse;

  INLINE Scaling(float low, float high, float nan) {
    if constexpr (kSame<HEADER, float>) {
      bias = low;
      scale = (high - low) / float(kTopCode);
      inverse = float(kTopCode) / (high - low + 1e-8f);
    } else {
      bias = as_header(low);
      scale = as_header((high - bias) / float(kTopCode));
      if (scale == 0.0f) scale = 1.0f;
      inverse = 1.0f / scale;
    }
    if (scale != scale) scale = bias = inverse = nan;
  }

  // A float whose lowest bits are the code of x. F is float or a vector of them.
  template <class F>
  INLINE F encode(F x) const {
    return clamp((x - bias) * inverse, F{}, F{} + float(kTopCode)) + 0x1p23f;
  }
};
