// See keys.h. The first `keys` blocks each sum a key. The others each copy a chunk.
#include "common/cuda.cuh"
#include "sparse/keys.h"

constexpr int kMaxThreads = 1024;

CUDA_KERNEL(measure_keys, Args, kMaxThreads, 1) {
  if (blockIdx.x >= a.keys) {
    const u32 task = blockIdx.x - a.keys, chunks = ceil_div(a.batch, a.chunk);
    const i64 start = task % chunks * a.chunk;
    a.copy(task / chunks, start + threadIdx.x, lesser(start + a.chunk, a.batch), blockDim.x);
    return;
  }
  __shared__ u64 of_warp[kMaxThreads / kWarp];
  const u64 own = warp_sum(a.sum(blockIdx.x, threadIdx.x, blockDim.x));
  if (lane_id() == 0) of_warp[warp_id()] = own;
  __syncthreads();
  if (warp_id() > 0) return;
  const u64 total = warp_sum(threadIdx.x < blockDim.x / kWarp ? of_warp[threadIdx.x] : 0ull);
  if (threadIdx.x == 0) a.sums[blockIdx.x] = total;
}
