// See invert.h.
#include "common/cuda.cuh"
#include "sparse/invert.h"

constexpr int kThreads = 256;

INLINE i32 exchange(i32* address, i32 value) { return atomicExch(address, value); }
INLINE i64 exchange(i64* address, i64 value) { return atomicExch(reinterpret_cast<u64*>(address), u64(value)); }

// A lone block fills `out` with -1 itself. With more blocks, the caller has.
CUDA_KERNEL(invert, InvertArgs, kThreads, 8) {
  if (gridDim.x == 1) {
    for (i64 i = threadIdx.x; i < a.count; i += kThreads) a.out[i] = -1;
    __syncthreads();
  }
  for (i64 i = i64(blockIdx.x) * kThreads + threadIdx.x; i < a.count; i += i64(gridDim.x) * kThreads) {
    a.invert(i, [](INDEX* address, INDEX value) { return exchange(address, value); });
  }
}
