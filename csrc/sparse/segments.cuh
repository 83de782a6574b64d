// Gives each segment `lanes` consecutive threads: a power of two, up to a block.
#pragma once

#include "common/cuda.cuh"

constexpr int kThreads = 256;

INLINE i64 own_thread() { return i64(blockIdx.x) * kThreads + threadIdx.x; }
INLINE i64 own_segment(i64 lanes) { return own_thread() >> (__ffs(lanes) - 1); }
