// CUDA entry point of merge.h.
#include "common/cuda.cuh"
#include "tbe/merge.h"

CUDA_KERNEL(tbe_merge, MergeArgs, 256, 4) { merge_item(a, i64(blockIdx.x) * blockDim.x + threadIdx.x); }
