// CUDA entry point of merge.h.
#include "common/cuda.cuh"
#include "tbe/merge.h"

constexpr int kThreads = 256;

CUDA_KERNEL(tbe_merge, MergeArgs, kThreads, 4) { merge_item(a, i64(blockIdx.x) * blockDim.x + threadIdx.x); }
