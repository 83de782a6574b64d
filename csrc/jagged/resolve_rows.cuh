// Resolves a block's output rows through a map, by load-balancing search: equal tiles of the output find their segments.
#pragma once

#include "common/cuda.cuh"
#include "jagged/row_maps.h"

constexpr int kThreads = 256;
constexpr int kMaxRows = TILE_ROWS + 2;  // A tile may hold a part of a row at each end.

// The first `checkers` blocks only check the offsets, so that no tile waits for that. Returns whether this is one.
template <class Map>
INLINE bool check_share(const Map& map, Fault* fault, i64 checkers) {
  if (blockIdx.x >= checkers) return false;
  map.check(fault, i64(blockIdx.x) * kThreads + threadIdx.x, checkers * kThreads);
  return true;
}

// Fills `sources`, in shared memory, with the source of each of `rows` rows from `first`; and `picks`, unless it is
// null, with their `Run::pick`. The whole block calls it, once.
template <class Map>
INLINE void resolve_rows(const Map& map, i64 first, int rows, i64* sources, i64* picks) {
  i64 low, high;  // The segments of the first and the last row.
  if constexpr (Map::kRegular) {
    low = find_segment(map, first, 0, 0), high = find_segment(map, first + rows - 1, 0, 0);
  } else {
    __shared__ i64 ends[2];
    if (warp_id() < 2) {
      const i64 row = first + warp_id() * (rows - 1);
      const i64 segment = warp_first_true(0, map.segments(), [&](i64 s) { return map.bound(s + 1) > row; });
      if (lane_id() == 0) ends[warp_id()] = segment;
    }
    for (int i = threadIdx.x; i < rows; i += kThreads) {  // For the rows that no segment holds.
      sources[i] = -1;
      if (picks) picks[i] = -1;
    }
    __syncthreads();
    low = ends[0], high = ends[1];
  }

  if (u64(high - low) < kThreads) {  // The segments share the threads out, and no row needs a search.
    const int shift = __clz(u32(high - low)) - __clz(kThreads - 1), step = 1 << shift;
    const i64 segment = low + (threadIdx.x >> shift);
    const bool exists = segment <= high && segment < map.segments();
    const i64 begin = exists ? map.bound(segment) - first : 0;
    const int start = clamp(begin, 0, rows), end = exists ? clamp(map.bound(segment + 1) - first, 0, rows) : 0;
    // Offsets that decrease, which a checker reports, would give a row to two segments. The tile then has no sources.
    if (Map::kRegular || !__syncthreads_or(end < start)) {
      for (int i = start + (threadIdx.x & (step - 1)); i < end;) {
        const Run run = map.source(segment, i - begin);
        const int stop = i + lesser<i64>(run.count, end - i), stride = run.source < 0 ? 0 : step;
#pragma unroll 1
        for (i64 source = run.source; i < stop; i += step, source += stride) {
          sources[i] = source;
          if (picks) picks[i] = run.pick;
        }
      }
    }
  } else {
    for (int i = threadIdx.x; i < rows; i += kThreads) {
      const Run run = locate(map, find_segment(map, first + i, low, high), first + i);
      sources[i] = run.source;
      if (picks) picks[i] = run.pick;
    }
  }
  __syncthreads();
}
