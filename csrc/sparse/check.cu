// See check.h.
#include "common/cuda.cuh"
#include "sparse/check.h"

constexpr int kThreads = 256;

CUDA_KERNEL(check_indices, CheckArgs, kThreads, 8) {
  const i64 i = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (i < a.count) a.check(i);
}
