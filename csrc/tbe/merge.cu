// Merges two sorted gradients by merge path. A block makes one tile of a table's result: it finds the parts of the two
// inputs that belong there, and its threads each merge a few of them in shared memory.
#include "common/cuda.cuh"
#include "tbe/merge.h"

constexpr int kThreads = 256;
constexpr int kItems = 11;  // Of a tile in each thread. An odd number spreads the threads over the banks.
constexpr u32 kTile = kThreads * kItems;

// Table t has the blocks from start / kTile + t on, which leaves room for all of its tiles without a prefix sum.
INLINE u32 first_block(const MergeArgs& a, i64 table) {
  return (a.first.segments[table].start + a.second.segments[table].start) / kTile + u32(table);
}

// Whether an entry of the second input goes before one of the first.
INLINE bool overtakes(u32 second_row, u32 first_row) { return !RAW && second_row < first_row; }

CUDA_KERNEL(tbe_merge, MergeArgs, kThreads, 6) {
  __shared__ u32 rows[kTile], edges[2];
  __shared__ u16 order[kTile];
  const i64 table = warp_first_true(1, a.table_count, [&](i64 t) { return first_block(a, t) > blockIdx.x; }) - 1;
  const Segment x = a.first.segments[table], y = a.second.segments[table];
  const u32 total = x.count + y.count, tile = blockIdx.x - first_block(a, table);
  if (tile == 0 && threadIdx.x == 0) a.merged.segments[table] = {x.start + y.start, total};
  if (tile >= ceil_div(total, kTile)) return;
  const u32 begin = tile * kTile, count = lesser(kTile, total - begin);
  const Item *first = items_of(a.first) + x.start, *second = items_of(a.second) + y.start;

  // How many entries of the first input come before each end of the tile.
  if (warp_id() < 2) {
    const u32 end = begin + warp_id() * count;
    edges[warp_id()] = warp_first_true(end - lesser(end, y.count), lesser(end, x.count),
                                       [&](u32 i) { return overtakes(second[end - 1 - i].row, first[i].row); });
  }
  __syncthreads();
  const u32 firsts = lesser(edges[1] - edges[0], count);
  const u32 from_first = x.start + edges[0], from_second = y.start + begin - edges[0] - firsts;
  const auto item = [&](u32 i) {
    return i < firsts ? items_of(a.first) + (from_first + i) : items_of(a.second) + (from_second + i);
  };
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    if (const u32 i = k * kThreads + threadIdx.x; i < count) rows[i] = item(i)->row;
  }
  __syncthreads();

  const u32 own = lesser<u32>(threadIdx.x * kItems, count);
  u32 i = first_true(own - lesser(own, count - firsts), lesser(own, firsts),
                     [&](u32 n) { return overtakes(rows[firsts + own - 1 - n], rows[n]); });
  u32 j = firsts + own - i;
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    if (own + k >= count) break;
    const bool later = i == firsts || (j < count && overtakes(rows[j], rows[i]));
    order[own + k] = later ? j++ : i++;
  }
  __syncthreads();

  const u32 to = x.start + y.start + begin;
  Item moved[kItems];
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    if (const u32 at = k * kThreads + threadIdx.x; at < count) moved[k] = *item(order[at]);
  }
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    const u32 at = k * kThreads + threadIdx.x;
    if (at >= count) break;
    const bool later = order[at] >= firsts;
    if (later) moved[k].source += u32(a.source_shift);
    items_of(a.merged)[to + at] = moved[k];
    if (a.merged.scales) {
      const float* scales = later ? a.second.scales : a.first.scales;
      a.merged.scales[to + at] = scales ? scales[(later ? from_second : from_first) + order[at]] : 1.0f;
    }
  }
}
