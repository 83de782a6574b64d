// See bucketize.h. A warp takes a tile, 32 consecutive ids at a time, so the work is even whatever the bags' lengths.
#include "common/cuda.cuh"
#include "sparse/bucketize.h"

constexpr int kThreads = 128, kItems = 4;
constexpr u32 kNoRank = ~0u;  // Of a lane past the last id.

INLINE i64 own_tile() { return i64(blockIdx.x) * (kThreads / kWarp) + warp_id(); }
INLINE bool leads(u32 lanes) { return (lanes & lanes_below()) == 0; }
INLINE void add(i32* address, int amount) { atomicAdd(address, amount); }
INLINE void add(i64* address, int amount) { atomicAdd(reinterpret_cast<u64*>(address), u64(amount)); }

// This lane and the neighbours that have its bag.
INLINE u32 lanes_of_bag(i64 bag) {
  const u32 heads = __ballot_sync(kAllLanes, __shfl_up_sync(kAllLanes, u32(bag), 1) != u32(bag)) | 1;
  const u32 up_to_here = lanes_below() * 2 + 1, later = heads & ~up_to_here;
  return ((later & -later) - 1) & (kAllLanes << (31 - __clz(heads & up_to_here)));
}

CUDA_KERNEL(route_ids, Args, kThreads, 8) {
  a.check(i64(blockIdx.x) * kThreads + threadIdx.x, i64(gridDim.x) * kThreads);
  const i64 tile = own_tile();
  if (tile >= a.tiles) return;
  for (i64 rank = lane_id(); rank <= a.world; rank += kWarp) a.counts[rank * a.tiles + tile] = 0;
  __syncwarp();

  const i64 begin = tile * a.tile, end = lesser(begin + a.tile, a.count);
  const auto ends_after = [&](i64 i) { return [&a, i](i64 bag) { return a.offsets[bag + 1] > i; }; };
  const i64 low = warp_first_true(0, a.bags, ends_after(begin));
  const i64 high = warp_first_true(low, a.bags, ends_after(end - 1));
  // Most tiles lie within one feature, and so need one rule.
  const i64 feature = low < a.bags ? a.feature_of(low) : -1;
  const bool one_rule = high < a.bags && a.feature_of(high) == feature;
  const Rule common = one_rule ? a.rule(feature) : Rule{};

  for (i64 base = begin + lane_id(); base - lane_id() < end; base += kWarp * kItems) {
    ID ids[kItems];
#pragma unroll
    for (int k = 0; k < kItems; ++k) ids[k] = base + k * kWarp < end ? a.ids[base + k * kWarp] : 0;
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      const i64 i = base + k * kWarp, bag = first_true(low, high, ends_after(i));
      Route route = {i < end ? u32(a.world) : kNoRank, ids[k]};
      if (i < end) {
        if (bag < a.bags) route = a.route(one_rule ? common : a.rule(a.feature_of(bag)), ids[k]);
        a.ranks[i] = route.rank;
        a.routed[i] = route.id;
        if (a.positions) a.positions[i] = i - a.offsets[bag];
      }
      const u32 of_rank = __match_any_sync(kAllLanes, route.rank), of_both = of_rank & lanes_of_bag(bag);
      if (i >= end) continue;
      if (leads(of_rank)) atomicAdd(a.counts + route.rank * a.tiles + tile, u64(__popc(of_rank)));
      if (bag < a.bags && leads(of_both)) add(a.new_lengths + route.rank * a.bags + bag, __popc(of_both));
    }
  }
}

CUDA_KERNEL(move_ids, Args, kThreads, 12) {
  const i64 tile = own_tile(), begin = tile * a.tile, end = lesser(begin + a.tile, a.count);
  for (i64 base = begin + lane_id(); base - lane_id() < end; base += kWarp * kItems) {
    u32 ranks[kItems];
    ID ids[kItems];
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      const i64 i = base + k * kWarp;
      ranks[k] = i < end ? a.ranks[i] : kNoRank;
      ids[k] = i < end ? a.routed[i] : 0;
    }
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      const i64 i = base + k * kWarp;
      const u32 of_rank = __match_any_sync(kAllLanes, ranks[k]);
      // Only this warp touches the tile's shares, and the shuffle waits for each addition, so the order is fixed.
      u64 place = 0;
      if (i < end && leads(of_rank)) {
        place = atomicAdd(a.places_of_shares + ranks[k] * a.tiles + tile, u64(__popc(of_rank)));
      }
      place = from_lane(place, __ffs(of_rank) - 1) + __popc(of_rank & lanes_below());
      if (i >= end) continue;
      a.new_ids[place] = ids[k];
      if (a.places) a.places[i] = place;
      if (a.positions) a.new_positions[place] = a.positions[i];
      a.move_weights(i, place);
    }
  }
}
