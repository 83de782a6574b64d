// The one loop of the CUDA kernels that read rows: fetch ids, find their rows, and hand those over, a few in flight.
//
// It takes a *reader*, which serves one slice of one feature and has two policies:
//   the address     `place(id, position)` checks an id, and tells where its row is: in the table, in the row cache, or
//                   nowhere yet, as a new id of a dynamic table.
//   the row format  `load(pieces, places, position)` gets each lane's `Piece` of `kDepth` rows, which a `Sum` can `add`,
//                   and `store(row, sum, factor)` writes a sum to a row of the output.
// lookup.cuh has the reader of float rows, and quantized/lanes.cuh that of packed ones. Beside each is a `Format`, whose
// `with_reader` picks the reader for a feature.
// Macros: WEIGHTED (0 or 1).
#pragma once

#include "common/cuda.cuh"
#include "tbe/layout.h"

constexpr int kThreads = 128;

// A feature's rows take a group of 2^bits lanes, once for each of their slices.
struct RowShape {
  int bits, slices;
};

// Calls `visit(position, pieces, weight)` for each `kDepth` lookups of a lane group's `range`, in order. `weight(k)` is
// that of piece k. The whole warp calls both, with a range per group. To keep the groups in step, the loop also visits
// positions past the range, whose pieces add nothing. It calls `pause()` between fetches of ids.
template <class Lookups, class Reader, class Visit, class Pause>
INLINE void stream_rows(const Lookups& lookups, const Reader& reader, Range range, Visit visit, Pause pause) {
  constexpr int kDepth = Reader::kDepth;
  const int group = 1 << reader.group_bits, member = lane_id() & (group - 1);
  const u32 longest = warp_max(range.size());
  for (u32 done = 0; done < longest; done += group * kDepth) {
    if (done > 0) pause();
    // Each lane fetches and checks kDepth ids; then the group works through them, lane by lane.
    const u32 mine = range.begin + done + member * kDepth;
    INDEX ids[kDepth];
    u32 places[kDepth];
    float weights[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      ids[k] = mine + k < range.end ? __ldg(lookups.ids + mine + k) : -1;
      if (WEIGHTED) weights[k] = mine + k < range.end ? __ldg(lookups.weights + mine + k) : 0.0f;
    }
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      places[k] = reader.place(ids[k], mine + k);
      if (WEIGHTED && places[k] == kNoRow) weights[k] = 0.0f;
    }
    const int turns = lesser<u32>(group, ceil_div<u32>(longest - done, kDepth));
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      u32 shared[kDepth];
#pragma unroll
      for (int k = 0; k < kDepth; ++k) shared[k] = __shfl_sync(kAllLanes, places[k], turn, group);
      const u32 position = range.begin + done + turn * kDepth;
      typename Reader::Piece pieces[kDepth];
      reader.load(pieces, shared, position);
      if (Reader::kInWords && !all_in_flight(pieces)) continue;
      visit(position, pieces, [&](int k) { return WEIGHTED ? __shfl_sync(kAllLanes, weights[k], turn, group) : 1.0f; });
    }
  }
}

template <class Lookups, class Reader, class Visit>
INLINE void stream_rows(const Lookups& lookups, const Reader& reader, Range range, Visit visit) {
  stream_rows(lookups, reader, range, visit, [] {});
}
