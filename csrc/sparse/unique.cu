// See unique.h.
#include "sparse/pieces.cuh"
#include "sparse/unique.h"

CUDA_KERNEL(measure_runs, UniqueArgs, kThreads, 6) {
  __shared__ Extremes of_warps[kThreads / kWarp];
  const auto of_lanes = [](Extremes own) {
    const auto most = [](i64 x, i64 y) { return greater(x, y); };
    return Extremes{warp_reduce(own.flipped_least, 1, kWarp, most), warp_reduce(own.greatest, 1, kWarp, most)};
  };
  const Piece piece = a.piece<Block>(blockIdx.x);
  const Extremes of_warp = of_lanes(a.measure<Block>(piece));
  if (lane_id() == 0) of_warps[warp_id()] = of_warp;
  __syncthreads();
  if (warp_id() > 0) return;
  const Extremes all = of_lanes(of_warps[lane_id() % (kThreads / kWarp)]);
  if (lane_id() == 0) {
    atomicMax(&a.extremes[piece.run].flipped_least, all.flipped_least);
    atomicMax(&a.extremes[piece.run].greatest, all.greatest);
  }
}

CUDA_KERNEL(make_keys, UniqueArgs, kThreads, 6) { a.make_keys<Block>(a.piece<Block>(blockIdx.x)); }

CUDA_KERNEL(spread_keys, UniqueArgs, kThreads, 5) { a.spread_keys<Block>(a.piece<Block>(blockIdx.x)); }
