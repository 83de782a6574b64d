// Cuts a pooled forward by column slice and by lookups, for float and for quantized tables.
//
// Features get blocks in proportion to their work, and a block takes one slice of some consecutive bags. Its lane
// groups split the lookups of those bags evenly, so short bags share a group and a long bag spreads over all of them.
#pragma once

#include "common/cuda.cuh"
#include "tbe/layout.h"

constexpr int kThreads = 128;
constexpr u32 kWindow = 4 * kThreads;  // Bags whose offsets are in shared memory at a time.

// A feature's rows take a group of 2^bits lanes, once for each of their slices.
struct RowShape {
  int bits, slices;
};

struct Share {
  int feature, slice;
  u32 first_sample, end_sample;
};

// This block's share, which every block works out for itself. The grid has `a.split` blocks to hand out by work, and
// one more for each slice of each feature, which covers the rounding.
template <class Args, class ShapeOf>
INLINE Share find_share(const Args& a, ShapeOf shape_of) {
  const int features = int(a.layout.feature_count);
  const u32 batch = u32(a.lookups.batch);
  const auto slice_work = [&](int f) { return (u64(a.lookups.feature(f).size()) + batch) << shape_of(f).bits; };
  __shared__ Share share;
  u64 work = 0, total;
  for (int f = threadIdx.x; f < features; f += kThreads) work += slice_work(f) * shape_of(f).slices;
  if (threadIdx.x == 0) share = {0, 0, 0, 0};
  block_prefix_sum<kThreads>(work, total);
  const float blocks_per_work = 0.9999f * float(a.split) / float(total);  // Never over, however it rounds.

  for (u32 base = 0, taken = 0; base < features && taken <= blockIdx.x; base += kThreads) {
    const int f = base + threadIdx.x;
    const u32 parts = f < features ? lesser(u32(float(slice_work(f)) * blocks_per_work) + 1, batch) : 0;
    const u32 blocks = f < features ? parts * shape_of(f).slices : 0;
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

// Consecutive bags of a share. They start at `starts[0]` to `starts[bags - 1]`, and end at `starts[bags]`.
struct Window {
  u32 first_sample, bags;
  const u32* starts;

  INLINE u32 length(u32 bag) const { return starts[bag + 1] - starts[bag]; }
};

// Calls `visit(window)` until the share is done. The whole block calls it.
template <class Args, class Visit>
INLINE void for_each_window(const Args& a, const Share& share, Visit visit) {
  __shared__ u32 starts[kWindow + 1];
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
    visit(Window{first, bags, starts});
    __syncthreads();
  }
}

// Pools a window's bags with groups of 2^bits lanes. `stream(range, sum, added, bag_end)` adds a group's rows to `sum`,
// and calls `added(position)` after each, or at least after the one before `bag_end`, which that call moves on.
// `store(bag, sum)` finishes a bag. `Sum::settled()` gives its `Columns` terms.
template <class Sum, int Columns, class Stream, class Store>
INLINE void pool_window(const Window& window, int bits, float (*carries)[kThreads], Stream stream, Store store) {
  const u32 *starts = window.starts, bags = window.bags;
  const u32 group = threadIdx.x >> bits, groups = kThreads >> bits;
  for (u32 bag = group; bag < bags; bag += groups) {
    if (window.length(bag) == 0) store(bag, Sum{});
  }

  const u32 each = (starts[bags] - starts[0] + groups - 1) / groups;
  const u32 begin = lesser(starts[0] + group * each, starts[bags]);
  const Range range{begin, lesser(begin + each, starts[bags])};
  u32 bag = first_true<u32>(0, bags - 1, [&](u32 b) { return starts[b + 1] > begin; });
  u32 bag_end = range.size() ? starts[bag + 1] : 0;
  Sum sum;
  // What a group adds to a bag that an earlier group began is carried over to that group.
  const auto carry = [&] {
    const float* terms = sum.settled();
#pragma unroll
    for (int e = 0; e < Columns; ++e) carries[e][threadIdx.x] = terms[e];
  };
  const auto added = [&](u32 position) {
    if (position + 1 != bag_end || position >= range.end) return;
    if (starts[bag] < begin) {
      carry();
    } else {
      store(bag, sum);
    }
    sum = Sum{};
    while (bag_end == position + 1 && bag_end < range.end) bag_end = starts[++bag + 1];
  };
  stream(range, sum, added, bag_end);

  const bool unfinished = bag_end > range.end;
  if (unfinished && starts[bag] < begin) carry();
  __syncthreads();
  if (unfinished && starts[bag] >= begin) {
    float* terms = sum.settled();
    u32 thread = threadIdx.x;
    for (u32 position = range.end; position < bag_end; position += each) {
      thread += 1 << bits;
#pragma unroll
      for (int e = 0; e < Columns; ++e) terms[e] += carries[e][thread];
    }
    store(bag, sum);
  }
}
