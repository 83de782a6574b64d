// See expand.h.
#include "sparse/expand.h"
#include "sparse/segments.cuh"

CUDA_KERNEL(expand_segments, ExpandArgs, kThreads, 8) {
  const i64 segment = own_segment(a.lanes);
  if (segment < a.target.segments) a.expand(segment, threadIdx.x & (a.lanes - 1), a.lanes);
  a.finish(own_thread(), i64(gridDim.x) * kThreads);
}
