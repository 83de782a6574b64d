// Threads a list through the picks of each segment, in no fixed order, for the map `Unpick`. `heads` starts as -1.
#include "common/cuda.cuh"
#include "jagged/offsets.h"

struct Args {
  u64* heads;
  u64* nexts;
  Ints picks;
  i64 count, segments;
};

CUDA_KERNEL(link_picks, Args, 256, 4) {
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= a.count) return;
  const i64 pick = a.picks[i];
  if (pick >= 0 && pick < a.segments) a.nexts[i] = atomicExch(a.heads + pick, u64(i));
}
