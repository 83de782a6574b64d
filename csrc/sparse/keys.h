// A row reduction and a row gather of `lengths[keys, batch]`, the first step in permuting keys: sums each key's
// lengths, so that a key can be copied as one segment, and writes the permuted lengths.
// A bad length counts as 0, and so does every length of a bad pick.
#pragma once

#include "jagged/offsets.h"

struct Args {
  i64* sums;
  LENGTH* permuted;
  const LENGTH* lengths;
  Ints picks;
  i64 keys, selected, batch;
  i64 chunk;  // The lengths that a CUDA block copies.
  Fault* fault;
  i64 code;

  // The sum of the lengths first, first + step, ... of a key.
  INLINE u64 sum(i64 key, i64 first, i64 step) const {
    const LENGTH* own = lengths + key * batch;
    u64 total = 0;
    LENGTH signs = 0;
#ifdef __CUDACC__
#pragma unroll 8
#else
#pragma omp simd reduction(+ : total) reduction(| : signs)
#endif
    for (i64 b = first; b < batch; b += step) {
      total += greater<LENGTH>(own[b], 0);
      signs |= own[b];
    }
    for (i64 b = first; signs < 0 && b < batch; b += step) {
      if (own[b] < 0) report(fault, code, key * batch + b, own[b]);
    }
    return total;
  }

  // Writes the lengths first, first + step, ... below `end` of an output key.
  INLINE void copy(i64 target, i64 first, i64 end, i64 step) const {
    const i64 pick = picks[target];
    LENGTH* __restrict__ to = permuted + target * batch;
    if (pick < 0 || pick >= keys) {
      for (i64 b = first; b < end; b += step) to[b] = 0;
      return;
    }
    const LENGTH* __restrict__ from = lengths + pick * batch;
#ifdef __CUDACC__
#pragma unroll 4
#else
#pragma omp simd
#endif
    for (i64 b = first; b < end; b += step) to[b] = greater<LENGTH>(from[b], 0);
  }
};
