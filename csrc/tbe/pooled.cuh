// The pooled forward, for any row format: a gather and a segmented reduction.
//
// A block takes one slice of some consecutive bags. Its lane groups split the lookups of those bags evenly, so short bags
// share a group and a long bag spreads over all of them.
#pragma once

#include "tbe/partition.cuh"

constexpr u32 kWindow = 4 * kThreads;  // Bags whose offsets are in shared memory at a time.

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

// Pools a window's bags. `store(bag, sum)` finishes one. `Sum::settled()` gives a sum's `kColumns` terms.
template <class Lookups, class Reader, class Store>
INLINE void pool_window(const Lookups& lookups, const Reader& reader, const Window& window, float (*carries)[kThreads],
                        Store store) {
  using Sum = typename Reader::Sum;
  constexpr int kDepth = Reader::kDepth;
  const int bits = reader.group_bits;
  const u32 *starts = window.starts, bags = window.bags;
  const u32 group = threadIdx.x >> bits, groups = kThreads >> bits;
  for (u32 bag = group; bag < bags; bag += groups) {
    if (window.length(bag) == 0) store(bag, Sum{});
  }

  const u32 each = (starts[bags] - starts[0] + groups - 1) >> (__ffs(kThreads) - 1 - bits);
  const u32 begin = lesser(starts[0] + group * each, starts[bags]);
  const Range range{begin, lesser(begin + each, starts[bags])};
  u32 bag = first_true<u32>(0, bags - 1, [&](u32 b) { return starts[b + 1] > begin; });
  u32 bag_end = range.size() ? starts[bag + 1] : 0;
  Sum sum;
  // What a group adds to a bag that an earlier group began is carried over to that group.
  const auto carry = [&] {
    const float* terms = sum.settled();
#pragma unroll
    for (int e = 0; e < Sum::kColumns; ++e) carries[e][threadIdx.x] = terms[e];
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
  const auto add = [&](u32 position, const auto& pieces, auto weight) {
    // Rows that the caches hold are bound by instructions, so the warp looks for a bag's end once for those in flight.
    if (__any_sync(kAllLanes, bag_end - position - 1 < kDepth - 1)) {
#pragma unroll
      for (int k = 0; k < kDepth - 1; ++k) sum.add(pieces[k], weight(k)), added(position + k);
    } else {
#pragma unroll
      for (int k = 0; k < kDepth - 1; ++k) sum.add(pieces[k], weight(k));
    }
    sum.add(pieces[kDepth - 1], weight(kDepth - 1)), added(position + kDepth - 1);
  };
  stream_rows(lookups, reader, range, add, [&] { sum.settled(); });

  const bool unfinished = bag_end > range.end;
  if (unfinished && starts[bag] < begin) carry();
  __syncthreads();
  if (unfinished && starts[bag] >= begin) {
    float* terms = sum.settled();
    u32 thread = threadIdx.x;
    for (u32 position = range.end; position < bag_end; position += each) {
      thread += 1 << bits;
#pragma unroll
      for (int e = 0; e < Sum::kColumns; ++e) terms[e] += carries[e][thread];
    }
    store(bag, sum);
  }
}

template <class Format, class Args>
INLINE void forward_pooled(const Args& a) {
  __shared__ float carries[Format::kMostColumns][kThreads];
  const Share share = find_share<Format>(a);
  const int bits = Format::shape(a, share.feature).bits;
  for_each_window(a, share, [&](const Window& window) {
    Format::with_reader(a, share.feature, bits, share.slice, [&](const auto& reader) {
      OUTPUT* output = a.output + u64(window.first_sample) * u32(a.layout.width) + reader.feature.column;
      pool_window(a.lookups, reader, window, carries, [&](u32 bag, const auto& sum) {
        reader.store(output + u64(bag) * u32(a.layout.width), sum, pooling_factor<MEAN>(window.length(bag)));
      });
    });
  });
}
