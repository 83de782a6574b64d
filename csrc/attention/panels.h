// Arithmetic on panels. A panel holds a tile's rows transposed, one in each lane of a few vectors. So both of
// attention's products multiply it by scalars, and a softmax needs no sum across lanes.
#pragma once

#include <cmath>

#include "jagged/numbers.h"

constexpr int kVectors = 2, kTile = kVectors * kCount;
constexpr int kRows = 6;  // The lines whose sums stay in registers.

// One number for each row of a tile.
union Line {
  Vector vectors[kVectors];
  Number lanes[kTile];
};

// `multiply` writes whole groups of kRows lines.
template <int Lines>
using Panel = Line[(Lines + kRows - 1) / kRows * kRows];

// c[i] (+)= the sum of a[i * i_stride + j * j_stride] b[j] over j < depth, for i < lines.
template <bool Accumulate>
static void multiply(Line* c, const Number* a, int i_stride, int j_stride, const Line* b, int lines, int depth) {
  for (int first = 0; first < lines; first += kRows) {
    Vector sums[kRows * kVectors];
    const Number* rows[kRows];
#pragma GCC unroll 16
    for (int i = 0; i < kRows; ++i) rows[i] = a + lesser(first + i, lines - 1) * i_stride;
#pragma GCC unroll 16
    for (int n = 0; n < kRows * kVectors; ++n) {
      const int line = first + n / kVectors;
      sums[n] = Accumulate && line < lines ? c[line].vectors[n % kVectors] : Vector{};
    }
    for (i64 j = 0; j < depth; ++j) {
#pragma GCC unroll 16
      for (int n = 0; n < kRows * kVectors; ++n) {
        sums[n] += rows[n / kVectors][j * j_stride] * b[j].vectors[n % kVectors];
      }
    }
#pragma GCC unroll 16
    for (int n = 0; n < kRows * kVectors; ++n) c[first + n / kVectors].vectors[n % kVectors] = sums[n];
  }
}

// 2^x, and exactly 0 where that is below the normal floats.
template <class V>
INLINE V power_of_two(V x) {
  if constexpr (kSame<V, Floats>) {
    constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
    const V capped = x > 127 ? splat(127) : x, shifted = capped + kRounder, rest = capped - (shifted - kRounder);
    constexpr float kTerms[] = {1.540353e-4f, 1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1};
    V series = splat(1.5252734e-5f);  // Taylor's, of 2^rest.
#pragma GCC unroll 8
    for (const float term : kTerms) series = series * rest + term;
    return x < -126 ? V{} : series * V((Words(shifted) + 127) << 23);
  } else {
    for (int i = 0; i < kCount; ++i) x[i] = std::exp2(x[i]);
    return x;
  }
}

// The rows of one head of one sequence.
struct Rows {
  T* data;
  i64 stride;
  int width;

  // Converts `count` rows from `first` on, and packs them.
  void pack(Number* packed, i64 first, int count) const {
    for (int r = 0; r < count; ++r) {
      const T* row = data + (first + r) * stride;
      for_vectors(width, [&](i64 at, int n) { write(packed + r * width + at, read(row + at, n), n); });
    }
  }

  // As `pack`, into a panel whose other lanes are 0.
  void transpose(Line* panel, Number* scratch, i64 first, int count) const {
    pack(scratch, first, count);
    for (int column = 0; column < width; ++column) {
      panel[column] = {};
      for (int r = 0; r < count; ++r) panel[column].lanes[r] = scratch[r * width + column];
    }
  }

  // The reverse, with a factor for each row.
  void store(const Line* panel, const Line& factors, Number* scratch, i64 first, int count) const {
    for (int column = 0; column < width; ++column) {
      for (int r = 0; r < count; ++r) scratch[r * width + column] = panel[column].lanes[r];
    }
    for (int r = 0; r < count; ++r) {
      T* row = data + (first + r) * stride;
      const Number* sums = scratch + r * width;
      for_vectors(width, [&](i64 at, int n) { write(row + at, read(sums + at, n) * factors.lanes[r], n); });
    }
  }
};
