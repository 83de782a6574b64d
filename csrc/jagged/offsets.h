// Offsets as the jagged kernels read them: clamped, so that no value in them can lead out of bounds.
#pragma once

#include "common/fault.h"
#ifndef __CUDACC__
#include "common/rising.h"
#endif

constexpr i64 kEndless = 1ll << 62;

INLINE i64 clamp(i64 x, i64 low, i64 high) { return greater(low, lesser(x, high)); }

INLINE int count_bits(u32 x) {
#ifdef __CUDACC__
  return __popc(x);
#else
  return __builtin_popcount(x);
#endif
}

// An array of i32 or i64. With `bytes` = 0 there is no array, and entry i is i.
struct Ints {
  const void* data;
  i64 bytes;

  INLINE i64 operator[](i64 i) const {
    if (bytes == 8) return static_cast<const i64*>(data)[i];
    return bytes == 4 ? static_cast<const i32*>(data)[i] : i;
  }
};

// The rows [begin, end). There are none if end <= begin.
struct Span {
  i64 begin, end;

  INLINE i64 size() const { return greater(end - begin, 0ll); }
};

// Counted from an Offsets' `code`. opspack/jagged/faults.py words them.
enum OffsetsFault { kNegative, kDecreasing, kPastLimit };

struct Offsets {
  Ints entries;
  i64 segments;
  i64 limit;  // The number of rows that the offsets point into.
  i64 code;

  INLINE i64 operator[](i64 i) const { return clamp(entries[i], 0, limit); }
  INLINE Span span(i64 segment) const { return {(*this)[segment], (*this)[segment + 1]}; }

  // Checks the entries first, first + step, ... up to `last`. Returns the first of them that decreases, or 0.
  INLINE i64 check_up_to(i64 last, Fault* fault, i64 first, i64 step) const {
#ifndef __CUDACC__
    if (step == 1 && first == 0 && last >= 0) {
      if (entries.bytes == 8 && rises_within(static_cast<const i64*>(entries.data), last + 1, limit)) return 0;
      if (entries.bytes == 4 && rises_within(static_cast<const i32*>(entries.data), last + 1, limit)) return 0;
    }
#endif
    i64 decrease = 0;
    for (i64 i = first; i <= last; i += step) {
      const i64 entry = entries[i];
      if (entry < (i ? entries[i - 1] : 0)) {
        report(fault, code + (i ? kDecreasing : kNegative), i, entry);
        if (!decrease) decrease = i;
      } else if (i == last && entry > limit) {
        report(fault, code + kPastLimit, i, entry);
      }
    }
    return decrease;
  }

  INLINE i64 check(Fault* fault, i64 first, i64 step) const { return check_up_to(segments, fault, first, step); }
};
