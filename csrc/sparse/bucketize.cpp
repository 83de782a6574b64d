// See bucketize.h. Here a tile is a run of whole bags, so that no two threads count into one length.
#include <vector>

#include "common/cpu.h"
#include "sparse/bucketize.h"

// The first bag of a tile. The last tile also has bag `bags`, the ids that no bag holds.
static i64 first_bag(const Args& a, i64 tile) {
  if (tile == a.tiles) return a.bags + 1;
  return first_true(0ll, a.bags, [&](i64 bag) { return a.offsets[bag] >= tile * a.tile; });
}

static i64 start_of(const Args& a, i64 bag) { return bag > a.bags ? a.count : a.offsets[bag]; }

static void route_tile(const Args a, i64 tile, u64* counts) {
  const i64 last = first_bag(a, tile + 1);
  for (i64 bag = first_bag(a, tile); bag < lesser(last, a.bags);) {
    const i64 feature = a.feature_of(bag);
    const Rule rule = a.rule(feature);
    const i64 end = lesser(last, a.batch_offsets ? a.batch_offsets[feature + 1] : (feature + 1) * a.batch);
    for (; bag < end; ++bag) {
      for (i64 start = a.offsets[bag], stop = a.offsets[bag + 1], i = start; i < stop; ++i) {
        const Route route = a.route(rule, a.ids[i]);
        a.ranks[i] = route.rank;
        a.routed[i] = route.id;
        if (a.positions) a.positions[i] = i - start;
        ++counts[route.rank];
        ++a.new_lengths[route.rank * a.bags + bag];
      }
    }
  }
  for (i64 i = a.offsets[a.bags]; last > a.bags && i < a.count; ++i) {
    a.ranks[i] = a.world;
    a.routed[i] = a.ids[i];
    if (a.positions) a.positions[i] = i - a.offsets[a.bags];
    ++counts[a.world];
  }
}

static void move_tile(const Args a, i64 tile, u64* places) {
  for (i64 i = start_of(a, first_bag(a, tile)), end = start_of(a, first_bag(a, tile + 1)); i < end; ++i) {
    const i64 place = places[a.ranks[i]]++;
    a.new_ids[place] = a.routed[i];
    if (a.places) a.places[i] = place;
    if (a.positions) a.new_positions[place] = a.positions[i];
    a.move_weights(i, place);
  }
}

CPU_KERNEL(bucketize, Args) {
  a.check(0, 1);
  if (a.fault->head) return;
  const i64 stride = a.world + 1 + 16;  // The margin keeps threads off each other's cache lines.
  std::vector<u64> shares(a.tiles * stride);
  parallel_for(threads, a.tiles, [&](i64 tile) { route_tile(a, tile, &shares[tile * stride]); });
  u64 place = 0;
  for (i64 rank = 0; rank <= a.world; ++rank) {
    for (i64 tile = 0; tile < a.tiles; ++tile) {
      const u64 count = shares[tile * stride + rank];
      shares[tile * stride + rank] = place;
      place += count;
    }
  }
  parallel_for(threads, a.tiles, [&](i64 tile) { move_tile(a, tile, &shares[tile * stride]); });
}
