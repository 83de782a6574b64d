// CUDA entry point of assign.h.
#include "common/cuda.cuh"
#include "tbe/dynamic/assign.h"

constexpr int kThreads = 256;

CUDA_KERNEL(dynamic_assign, AssignArgs, kThreads, 4) {
  const i64 item = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (item < a.count) a.assign(a.maps.of(a.table), item);
}
