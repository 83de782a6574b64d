// Pooled forward over packed rows. The work is cut by lookups, as in tbe/forward_v2.cu.
//
// Features get blocks in proportion to their work, and a block takes one slice of some consecutive bags. Its lane
// groups split the lookups of those bags evenly, so short bags share a group and a long bag spreads over all of them.
#include "quantized/lanes.cuh"

constexpr int kThreads = 128;
constexpr u32 kWindow = 4 * kThreads;  // Bags whose offsets are in shared memory at a time.

struct Share {
  int feature, slice;
  u32 first_sample, end_sample;
};

// This block's share. Every warp works it out for itself, which needs no barrier. The grid has `a.split` blocks to
// hand out by work, and one more for each slice of each feature, which covers the rounding.
INLINE Share find_share(const LookupArgs& a) {
  const int features = int(a.layout.feature_count);
  const u32 batch = u32(a.lookups.batch);
  const auto slice_work = [&](int f) {
    return (u64(a.lookups.feature(f).size()) + batch) << a.storage[f].group_bits;
  };
  u64 work = 0;
#pragma unroll 1
  for (int f = lane_id(); f < features; f += kWarp) work += slice_work(f) * a.storage[f].slices;
  const float blocks_per_work = 0.9999f * float(a.split) / float(warp_sum(work));  // Never over, however it rounds.

  u32 block = blockIdx.x;
  for (int base = 0; base < features; base += kWarp) {
    const int f = base + lane_id();
    const u32 parts = f < features ? lesser(u32(float(slice_work(f)) * blocks_per_work) + 1, batch) : 0;
    const u32 blocks = f < features ? parts * a.storage[f].slices : 0;
    u32 end = blocks;
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) {
      const u32 earlier = __shfl_up_sync(kAllLanes, end, step);
      if (lane_id() >= step) end += earlier;
    }
    if (const u32 later = __ballot_sync(kAllLanes, block < end)) {
      const int owner = __ffs(later) - 1;
      const u32 own = block - from_lane(end - blocks, owner), cuts = from_lane(parts, owner);
      const u32 part = own % cuts, each = batch / cuts, longer = batch % cuts;
      const u32 first = part * each + lesser(part, longer);
      return {base + owner, int(own / cuts), first, first + each + (part < longer)};
    }
    block -= from_lane(end, kWarp - 1);
  }
  return {0, 0, 0, 0};
}

// Adds the rows of a lane group's `range` of lookups to `sum`, and calls `added(position)` after each. The whole warp
// calls it, with a range per group.
template <int Kind, class Added>
INLINE void stream_rows(const LookupArgs& a, const Feature& feature, const Storage& storage,
                        const Lane<Kind>& lane, Range range, Sum<Kind>& sum, Added added) {
  constexpr int kDepth = Lane<Kind>::kDepth;
  const int group = 1 << storage.group_bits, member = lane_id() & (group - 1);
  const u32 longest = warp_max(range.size());
  for (u32 done = 0; done < longest; done += group * kDepth) {
    // Each lane fetches and checks kDepth ids; then the group works through them, lane by lane.
    const u32 mine = range.begin + done + member * kDepth;
    INDEX ids[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) ids[k] = mine + k < range.end ? __ldg(a.lookups.ids + mine + k) : -1;
    u32 rows[kDepth];
    float weights[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      if (WEIGHTED) weights[k] = mine + k < range.end ? __ldg(a.lookups.weights + mine + k) : 0.0f;
    }
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      rows[k] = a.lookups.row(ids[k], mine + k, feature);
      if (WEIGHTED && rows[k] == kNoRow) weights[k] = 0.0f;
    }
    sum.join();
    const int turns = lesser<u32>(group, ceil_div<u32>(longest - done, kDepth));
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      Piece<Kind> pieces[kDepth];
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        pieces[k].load(lane, __shfl_sync(kAllLanes, rows[k], turn, group));
      }
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        const u32 position = range.begin + done + turn * kDepth + k;
        const float weight = WEIGHTED ? __shfl_sync(kAllLanes, weights[k], turn, group) : 1.0f;
        if (position >= range.end) continue;  // The branch also keeps all the loads ahead of the first use.
        sum.add(pieces[k], weight);
        added(position);
      }
    }
  }
}

// Pools `bags` bags, which start at `starts[0]` to `starts[bags - 1]` and end at `starts[bags]`.
template <int Kind>
INLINE void pool_window(const LookupArgs& a, const Feature& feature, const Storage& storage, int slice,
                        u32 first_sample, u32 bags, const u32* starts, float (*carries)[kThreads]) {
  const int bits = storage.group_bits;
  const Lane<Kind> lane(a.weight, storage, feature.dim, bits, slice);
  const u32 group = threadIdx.x >> bits, groups = kThreads >> bits;
  OUTPUT* output = a.output + u64(first_sample) * u32(a.layout.width) + feature.column;
  const auto store = [&](u32 bag, const Sum<Kind>& sum) {
    sum.store(output + u64(bag) * u32(a.layout.width), lane, pooling_factor(starts[bag + 1] - starts[bag]));
  };
  for (u32 bag = group; bag < bags; bag += groups) {
    if (starts[bag] == starts[bag + 1]) store(bag, {});
  }

  const u32 each = (starts[bags] - starts[0] + groups - 1) / groups;
  const u32 begin = lesser(starts[0] + group * each, starts[bags]);
  const Range range{begin, lesser(begin + each, starts[bags])};
  u32 bag = first_true<u32>(0, bags - 1, [&](u32 b) { return starts[b + 1] > begin; });
  u32 bag_end = range.size() ? starts[bag + 1] : 0;
  Sum<Kind> sum;
  // What a group adds to a bag that an earlier group began is carried over to that group.
  const auto carry = [&] {
    sum.join();
#pragma unroll
    for (int e = 0; e < lane.kColumns; ++e) carries[e][threadIdx.x] = sum.terms[e];
  };
  stream_rows(a, feature, storage, lane, range, sum, [&](u32 position) {
    if (position + 1 != bag_end) return;
    if (starts[bag] < begin) {
      carry();
    } else {
      store(bag, sum);
    }
    sum = {};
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
      for (int e = 0; e < lane.kColumns; ++e) sum.terms[e] += carries[e][thread];
    }
    store(bag, sum);
  }
}

CUDA_KERNEL(quantized_forward, LookupArgs, kThreads, 8) {
  __shared__ u32 starts[kWindow + 1];
  __shared__ float carries[kMostColumns][kThreads];
  const Share share = find_share(a);
  const Feature feature = a.layout.features[share.feature];
  const Storage storage = a.storage[share.feature];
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
    with_number<KINDS>(storage.kind, [&](auto kind) {
      pool_window<decltype(kind)::kValue>(a, feature, storage, share.slice, first, bags, starts, carries);
    });
    __syncthreads();
  }
}
