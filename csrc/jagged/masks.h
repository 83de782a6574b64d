// Stream compaction by rank and select on a bit vector. The scan `ByMask` has cut the mask into words of 32 rows.
#pragma once

#include "jagged/row_maps.h"

struct MaskWords {
  Offsets ranks;    // How many rows are kept before each word. They point into the kept rows.
  const i64* bits;  // The low 32 of each.
  i64 rows;         // Of the mask.

  INLINE i64 rank(i64 row) const { return ranks[row / 32] + count_bits(u32(bits[row / 32]) & ((1u << row % 32) - 1)); }
  INLINE void check(Fault* fault, i64 first, i64) const {
    if (first == 0) ranks.check(fault, ranks.segments, 1);
  }
};

// The rows that the mask keeps. A word is a segment.
struct Compress : MaskWords {
  static constexpr bool kRegular = false;

  INLINE i64 segments() const { return ranks.segments; }
  INLINE i64 bound(i64 s) const { return ranks[s]; }
  INLINE Run source(i64 s, i64 position) const {
    const u32 word = bits[s];
    int bit = 0;  // The last with at most `position` ones below it.
#pragma unroll
    for (int step = 16; step > 0; step /= 2) bit += count_bits(word & ((1u << (bit + step)) - 1)) <= position ? step : 0;
    return {32 * s + bit < rows ? 32 * s + bit : -1, 1};
  }
};

// The transpose of `Compress`.
struct Expand : MaskWords {
  static constexpr bool kRegular = true;

  INLINE i64 segments() const { return kEndless; }
  INLINE i64 bound(i64 s) const { return 32 * s; }
  INLINE Run source(i64 s, i64 position) const {
    const i64 kept = rank(32 * s + position);
    return {bits[s] >> position & 1 && kept < ranks.limit ? kept : -1, 1};
  }
};

// Row i's "source" is how many rows of segment i the mask keeps.
struct Kept : MaskWords {
  static constexpr bool kRegular = true;
  const i64* offsets;  // The same scan made them, within the mask.

  INLINE i64 segments() const { return kEndless; }
  INLINE i64 bound(i64 s) const { return s; }
  INLINE Run source(i64 s, i64) const { return {rank(offsets[s + 1]) - rank(offsets[s]), 1}; }
};
