// Cuts a pooled forward into a share for each block, by feature, column slice and samples.
//
// Features get blocks in proportion to their work. The grid has `a.split` blocks to hand out so, and one more for each
// slice of each feature, which covers the rounding. With few features or blocks, each block works the cut out for
// itself, which spares a launch. Otherwise a kernel before them has written each feature's first block to
// `a.first_blocks`.
#pragma once

#include "tbe/stream.cuh"

constexpr int kPlanThreads = 512;
constexpr int kIdLanes = 2;  // Fetching an id costs about as much as so many more lanes of its row.

struct Share {
  int feature, slice;
  u32 first_sample, end_sample;
};

// Calls `visit(feature, blocks)` with the range of each feature's blocks. The first `Threads` threads call it: one warp,
// or the whole block.
template <int Threads, class Format, class Args, class Visit>
INLINE void hand_out_blocks(const Args& a, Visit visit) {
  const int features = int(a.layout.feature_count);
  const u32 batch = u32(a.lookups.batch);
  const auto slice_work = [&](int f) {
    return (u64(a.lookups.feature(f).size()) + batch) * ((1 << Format::shape(a, f).bits) + kIdLanes);
  };
  u64 work = 0, total;
#pragma unroll 2
  for (int f = threadIdx.x; f < features; f += Threads) work += slice_work(f) * Format::shape(a, f).slices;
  block_prefix_sum<Threads>(work, total);
  const float blocks_per_work = 0.9999f * float(a.split) / float(total);  // Never over, however it rounds.

  for (u32 base = 0, taken = 0, added; base < features; base += Threads, taken += added) {
    const int f = base + threadIdx.x;
    const u32 parts = f < features ? lesser(u32(float(slice_work(f)) * blocks_per_work) + 1, batch) : 0;
    const u32 blocks = f < features ? parts * Format::shape(a, f).slices : 0;
    const u32 first = taken + block_prefix_sum<Threads>(blocks, added);
    if (f < features) visit(f, Range{first, first + blocks});
  }
}

// The kernel that fills `a.first_blocks`, with one block. Its last entry is the total.
template <class Format, class Args>
INLINE void plan_shares(const Args& a) {
  if (threadIdx.x == 0) a.first_blocks[0] = 0;
  hand_out_blocks<kPlanThreads, Format>(a, [&](int f, Range blocks) { a.first_blocks[f + 1] = blocks.end; });
}

// This block's share, which may be empty. The whole block calls it.
template <class Format, class Args>
INLINE Share find_share(const Args& a) {
  __shared__ Share share;
  const auto take = [&](int f, Range blocks) {
    const u32 block = blockIdx.x - blocks.begin, batch = u32(a.lookups.batch);
    if (block >= blocks.size()) return;
    const RowShape shape = Format::shape(a, f);
    const u32 parts = blocks.size() / shape.slices, part = block % parts;
    // If each lane group can have whole bags, those of equal length end together, and none is cut.
    const u32 groups = kThreads >> shape.bits, unit = parts <= batch / groups ? groups : 1;
    const u32 units = ceil_div(batch, unit), each = units / parts, longer = units % parts;
    const u32 first = part * each + lesser(part, longer);
    share = {f, int(block / parts), first * unit, lesser((first + each + (part < longer)) * unit, batch)};
  };
  if (warp_id() == 0) {
    if (lane_id() == 0) share = {0, 0, 0, 0};
    __syncwarp();
    if (a.first_blocks == nullptr) {
      hand_out_blocks<kWarp, Format>(a, take);
    } else {
      const auto ends_later = [&](i64 f) { return __ldg(a.first_blocks + f + 1) > blockIdx.x; };
      const int f = int(warp_first_true(0, a.layout.feature_count - 1, ends_later));
      if (lane_id() == 0) take(f, {__ldg(a.first_blocks + f), __ldg(a.first_blocks + f + 1)});
    }
  }
  __syncthreads();
  return share;
}
