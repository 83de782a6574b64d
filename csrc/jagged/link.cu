// See link.h. Each pick pushes itself with an atomic exchange, so a list has no fixed order.
#include "common/cuda.cuh"
#include "jagged/link.h"

constexpr int kThreads = 256;

CUDA_KERNEL(link_picks, Args, kThreads, 4) {
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= a.count) return;
  const i64 pick = a.picks[i];
  if (pick >= 0 && pick < a.segments) a.nexts[i] = atomicExch(a.heads + pick, u64(i));
}
