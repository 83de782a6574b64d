// Gathers rows from several matrices, each by indices of its own, which it checks. It copies bytes, of any dtype.
// A task is a block on CUDA. The tasks of a matrix follow those of the one before.
#pragma once

#include "jagged/offsets.h"

constexpr int kMaxMatrices = 16;  // Twice as many have more fields than a plan holds for one launch.

struct Matrix {
  u8* out;
  i64* picks;  // Gets the indices, with 0 in place of each bad one.
  const u8* source;
  Ints indices;
  i64 count, rows;        // Of the indices, and of the source.
  i64 row_bytes, stride;  // The second is the source's, in bytes.
  i64 end_task;
  i64 code;

  // Only the caller that `leads` reports and keeps the index.
  INLINE const u8* row(i64 i, bool leads, Fault* fault) const {
    const i64 index = indices[i], pick = u64(index) < u64(rows) ? index : 0;
    if (leads) {
      if (pick != index) report(fault, code, i, index);
      picks[i] = pick;
    }
    return source + pick * stride;
  }
};

struct SelectArgs {
  Matrix matrices[kMaxMatrices];
  i64 count;
  Fault* fault;

  INLINE int owner(i64 task) const {
    return first_true(0, int(count) - 1, [&](int n) { return matrices[n].end_task > task; });
  }
  INLINE i64 first_task(int n) const { return n > 0 ? matrices[n - 1].end_task : 0; }
};
