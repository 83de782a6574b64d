// See pieces.h.
#pragma once

#include "common/cuda.cuh"
#include "sparse/pieces.h"

constexpr int kThreads = 256;

struct Block {
  static constexpr int kSize = kThreads;

  static INLINE int member() { return threadIdx.x; }
  template <class Predicate>
  static INLINE i64 search(i64 low, i64 high, Predicate holds) {
    return warp_first_true(low, high, holds);
  }
};
