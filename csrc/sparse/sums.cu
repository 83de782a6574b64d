// See sums.h.
#include "sparse/segments.cuh"
#include "sparse/sums.h"

CUDA_KERNEL(sum_segments, SumArgs, kThreads, 8) {
  __shared__ u64 of_warp[kThreads / kWarp];
  a.offsets.check(a.fault, own_thread(), i64(gridDim.x) * kThreads);
  const i64 segment = own_segment(a.lanes);
  const int lanes = a.lanes, lane = threadIdx.x & (lanes - 1);
  const bool exists = segment < a.offsets.segments;
  const Span span = exists ? a.offsets.span(segment) : Span{0, 0};
  u64 total = 0;
#pragma unroll 8
  for (i64 i = span.begin * a.scale + lane; i < span.end * a.scale; i += lanes) total += a.values[i];
  total = warp_sum(total, 1, lesser(lanes, kWarp));
  if (lanes > kWarp) {
    if (lane_id() == 0) of_warp[warp_id()] = total;
    __syncthreads();
    for (int warp = 1; lane == 0 && warp < lanes / kWarp; ++warp) total += of_warp[warp_id() + warp];
  }
  if (exists && lane == 0) a.out[segment] = total;
}
