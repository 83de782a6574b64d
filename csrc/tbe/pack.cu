// CUDA entry point of pack.h. Each block finds where the features go by a prefix sum of its own, so none waits for
// another. The grid then strides over the ids of the result, and over the bags.
#include "common/cuda.cuh"
#include "tbe/pack.h"

constexpr int kThreads = 256;
constexpr int kAtOnce = 4;     // Ids that a thread has in flight.
constexpr int kMeanLanes = 8;  // They share a bag, if any feature is a mean.
static_assert(kMaxInputs <= kThreads);

CUDA_KERNEL(tbe_pack, PackArgs, kThreads, 4) {
  __shared__ Packer packers[kMaxInputs];
  const int features = int(a.count);
  const u32 start = a.start();
  Packer own = {};
  if (threadIdx.x < features) own = Packer::of(a, threadIdx.x);
  u64 total;
  own.place(a, start + block_prefix_sum<kThreads>(u64(own.room()), total));
  if (threadIdx.x < features) {
    packers[threadIdx.x] = own;
    if (blockIdx.x == 0) own.write_edges(a);
  }
  __syncthreads();

  const u32 end = packers[features - 1].packed.end, stop = a.stop(end);
  constexpr u32 kTile = kThreads * kAtOnce;
  for (u32 tile = start + blockIdx.x * kTile; tile < stop; tile += gridDim.x * kTile) {
    int feature = first_true(0, features - 1, [&](int f) { return packers[f].packed.end > tile; }), of[kAtOnce];
    i64 ids[kAtOnce];
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      const u32 at = tile + k * kThreads + threadIdx.x;
      while (at < end && at >= packers[feature].packed.end) ++feature;
      of[k] = feature;
      ids[k] = at < end ? packers[feature].id(at) : -1;
    }
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      const u32 at = tile + k * kThreads + threadIdx.x;
      if (at < end) {
        packers[of[k]].write_id(a, at, ids[k]);
      } else if (at < stop) {
        a.pad(at);
      }
    }
  }

  constexpr u32 kLanes = MEAN ? kMeanLanes : 1, kBags = kThreads / kLanes;
  const u32 batch = u32(a.batch), bags = features * batch, member = threadIdx.x % kLanes;
  for (u32 first = blockIdx.x * kBags; first < bags; first += gridDim.x * kBags) {
    const u32 bag = first + threadIdx.x / kLanes;
    const Packer& p = packers[lesser(bag, bags - 1) / batch];
    Range range = bag < bags ? p.write_bag(a, bag % batch, member == 0) : Range{0, 0};
    range.begin += member;
    if (MEAN) p.write_mean(a, range, kLanes, warp_sum(p.count_kept(range, kLanes), 1, kLanes));
  }
}
