// Pooled forward, v2: the work is cut by column slice and by lookups.
//
// Features get blocks in proportion to their work, and a block takes one slice of some consecutive bags. Its lane
// groups split the lookups of those bags evenly, so short bags share a group and a long bag spreads over all of them.
#include "tbe/lookup.cuh"

constexpr int kThreads = 128;
constexpr u32 kWindow = 4 * kThreads;  // Bags whose offsets are in shared memory at a time.

struct Share {
  int feature, slice;
  u32 first_sample, end_sample;
};

// This block's share, which every block works out for itself. The grid has `a.split` blocks to hand out by work, and
// one more for each slice of each feature, which covers the rounding.
INLINE Share find_share(const LookupArgs& a) {
  __shared__ Share share;
  const int features = int(a.layout.feature_count);
  const u32 batch = u32(a.lookups.batch);
  const auto dim = [&](int f) { return a.layout.features[f].dim; };
  const auto slice_work = [&](int f) { return (u64(a.lookups.feature(f).size()) + batch) << group_bits(dim(f)); };

  u64 work = 0, total;
  for (int f = threadIdx.x; f < features; f += kThreads) work += slice_work(f) * slice_count(dim(f));
  if (threadIdx.x == 0) share = {0, 0, 0, 0};
  block_prefix_sum<kThreads>(work, total);
  const float blocks_per_work = 0.9999f * float(a.split) / float(total);  // Never over, however it rounds.

  for (u32 base = 0, taken = 0; base < features && taken <= blockIdx.x; base += kThreads) {
    const int f = base + threadIdx.x;
    const u32 parts = f < features ? lesser(u32(float(slice_work(f)) * blocks_per_work) + 1, batch) : 0;
    const u32 blocks = f < features ? parts * slice_count(dim(f)) : 0;
    u32 added;
    const u32 block = blockIdx.x - taken - block_prefix_sum<kThreads>(blocks, added);
    if (block < blocks) {
      const u32 part = block % parts, each = batch / parts, longer = batch % parts;
      const u32 first = part * each + lesser(part, longer);
      share = {f, int(block / parts), first, first + each + (part < longer)};
    }
    taken += added;
  }
  __syncthreads();
  return share;
}

// Pools `bags` bags, which start at `starts[0]` to `starts[bags - 1]` and end at `starts[bags]`.
template <int V>
INLINE void pool_window(const LookupArgs& a, const Feature& feature, int slice, u32 first_sample, u32 bags,
                        const u32* starts, float (*carries)[kThreads]) {
  const Lane<V> lane(feature.dim, slice);
  const int bits = group_bits(feature.dim);
  const u32 group = threadIdx.x >> bits, groups = kThreads >> bits;
  for (u32 bag = group; bag < bags; bag += groups) {
    if (starts[bag] == starts[bag + 1]) store_bag(a, feature, lane, first_sample + bag, Values{}, 0);
  }

  const u32 each = (starts[bags] - starts[0] + groups - 1) / groups;
  const u32 begin = lesser(starts[0] + group * each, starts[bags]);
  const Range range{begin, lesser(begin + each, starts[bags])};
  u32 bag = first_true<u32>(0, bags - 1, [&](u32 b) { return starts[b + 1] > begin; });
  u32 bag_end = range.size() ? starts[bag + 1] : 0;
  Values sum;
  // What a group adds to a bag that an earlier group began is carried over to that group.
  const auto carry = [&] {
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) carries[e][threadIdx.x] = sum.at[e];
  };
  stream_rows(a, feature, lane, range, [&](u32 position, const auto& piece, float weight) {
    sum.add(piece, weight);
    if (position + 1 != bag_end || position >= range.end) return;
    if (starts[bag] < begin) {
      carry();
    } else {
      store_bag(a, feature, lane, first_sample + bag, sum, bag_end - starts[bag]);
    }
    sum = Values{};
    while (bag_end == position + 1 && bag_end < range.end) bag_end = starts[++bag + 1];
  });

  const bool unfinished = bag_end > range.end;
  if (unfinished && starts[bag] < begin) carry();
  __syncthreads();
  if (unfinished && starts[bag] >= begin) {
    u32 thread = threadIdx.x;
    for (u32 position = range.end; position < bag_end; position += each) {
      thread += 1 << bits;
#pragma unroll
      for (int e = 0; e < kPerLane; ++e) sum.at[e] += carries[e][thread];
    }
    store_bag(a, feature, lane, first_sample + bag, sum, bag_end - starts[bag]);
  }
}

CUDA_KERNEL(tbe_forward_v2, LookupArgs, kThreads, 8) {
  __shared__ u32 starts[kWindow + 1];
  __shared__ float carries[kPerLane][kThreads];
  const Share share = find_share(a);
  const Feature feature = a.layout.features[share.feature];
  for (u32 first = share.first_sample; first < share.end_sample; first += kWindow) {
    const u32 bags = lesser(kWindow, share.end_sample - first);
    bool good = true;
    for (u32 bag = threadIdx.x; bag < bags; bag += kThreads) {
      const Range range = a.lookups.bag(share.feature * a.lookups.batch + first + bag, good);
      if (bag == 0) starts[0] = range.begin;
      starts[bag + 1] = range.end;
    }
    if (__syncthreads_or(!good)) {  // The fault is reported; the window's bags count as empty.
      for (u32 bag = threadIdx.x; bag <= bags; bag += kThreads) starts[bag] = 0;
      __syncthreads();
    }
    with_vector(feature.dim, [&](auto vector) {
      pool_window<decltype(vector)::kValue>(a, feature, share.slice, first, bags, starts, carries);
    });
    __syncthreads();
  }
}
