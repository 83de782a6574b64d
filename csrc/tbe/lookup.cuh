// The loop that the pooled CUDA kernels share: fetch ids, find the rows, hand them over.
// Macros: OUTPUT_VECTOR, the alignment in elements (8, 4 or 1) that every feature has in the output.
#pragma once

#include "tbe/lanes.cuh"
#include "tbe/lookup.h"

constexpr int kBagThreads = 128;  // In a block of the kernels that do not share out work by `partition.cuh`.

// Rows that a lane group has in flight. A row that is read element by element takes a register for each.
template <int V>
constexpr int kDepthFor = V > 1 ? 4 : sizeof(WEIGHT) == 2 ? 3 : 2;

// `count` rows of `width` elements after `start`. Left to itself, the compiler takes more instructions for this.
INLINE const WEIGHT* advanced(const WEIGHT* start, u32 count, u32 width) {
#ifdef __CUDACC__
  const WEIGHT* result;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(result) : "r"(count), "r"(width * u32(sizeof(WEIGHT))), "l"(start));
  __builtin_assume(__isGlobal(result));
  return result;
#else
  return start + u64(count) * width;
#endif
}

// Loads a lane's piece of the row at `place`. Rows that the GPU's caches hold are bound by these instructions.
template <int V>
INLINE void load_row(Fragment<WEIGHT, V>& piece, const LookupArgs& a, const Feature& feature, const Lane<V>& lane,
                     u32 place) {
  if constexpr (V == 1 || CACHED) {
    piece.template load<Access::kReadOnly>(a.row_at(feature, place), lane, place != kNoRow);
  } else {
    const WEIGHT* own = advanced(a.weight + feature.start + lane.first, place, feature.dim);
#pragma unroll
    for (int i = 0; i < lane.kVectors; ++i) {
      piece.packs[i] = Pack<WEIGHT, V>::zeros();
      if (lane.holds(i) & (place != kNoRow)) piece.packs[i] = Pack<WEIGHT, V>::template load<Access::kReadOnly>(own);
      own = advanced(own, 1, lane.step);
    }
  }
}

// Makes a lane's piece of a row that no table holds yet.
template <int V>
INLINE void make_row(Fragment<WEIGHT, V>& piece, const Initial& initial, const Lane<V>& lane) {
#pragma unroll
  for (int i = 0; i < lane.kVectors; ++i) {
    const u32 column = lane.column(i);
    float values[V];
#pragma unroll
    for (int e = 0; e < V; ++e) values[e] = initial.at(column / 2 + e / 2, V > 1 ? e % 2 : column % 2);
    if (lane.holds(i)) piece.packs[i] = Pack<WEIGHT, V>::of(values);
  }
}

// Calls `visit(position, piece, weight)` for a lane group's `range` of lookups, in order. The whole warp calls it, with
// a range per group. To keep the groups in step it also visits positions past the range, with a piece of zeros.
// Where `is_plain(first, count)`, which the warp must agree on, it calls `visit_plain` for those positions instead.
template <int V, class Visit, class IsPlain, class VisitPlain>
INLINE void stream_rows(const LookupArgs& a, const Feature& feature, const Lane<V>& lane, Range range, Visit visit,
                        IsPlain is_plain, VisitPlain visit_plain) {
  constexpr int kDepth = kDepthFor<V>;
  const int group = 1 << group_bits(feature.dim), member = lane_id() & (group - 1);
  const u32 longest = warp_max(range.size());
  for (u32 done = 0; done < longest; done += group * kDepth) {
    // Each lane fetches and checks kDepth ids; then the group works through them, lane by lane.
    const u32 mine = range.begin + done + member * kDepth;
    INDEX ids[kDepth];
    u32 places[kDepth];
    float weights[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      ids[k] = mine + k < range.end ? __ldg(a.lookups.ids + mine + k) : -1;
      if (WEIGHTED) weights[k] = mine + k < range.end ? __ldg(a.lookups.weights + mine + k) : 0.0f;
    }
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      places[k] = FRESH && ids[k] == kFresh ? u32(kFresh) : a.place_of(feature, a.lookups.row(ids[k], mine + k, feature));
      if (WEIGHTED && places[k] == kNoRow) weights[k] = 0.0f;
    }
    const int turns = lesser<u32>(group, ceil_div<u32>(longest - done, kDepth));
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      Fragment<WEIGHT, V> pieces[kDepth];
      u32 fresh = 0;
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        u32 place = __shfl_sync(kAllLanes, places[k], turn, group);
        if (FRESH && place == u32(kFresh)) fresh |= 1 << k, place = kNoRow;
        load_row(pieces[k], a, feature, lane, place);
      }
      const u32 first = range.begin + done + turn * kDepth;
#if FRESH
      for (; fresh != 0; fresh &= fresh - 1) {
        const int which = __ffs(fresh) - 1;
        Fragment<WEIGHT, V> made = {};
        make_row(made, a.initial(feature.table, first + which), lane);
#pragma unroll
        for (int k = 0; k < kDepth; ++k) {
          if (k == which) pieces[k] = made;
        }
      }
#endif
      const auto visit_each = [&](auto visitor) {
#pragma unroll
        for (int k = 0; k < kDepth; ++k) {
          visitor(first + k, pieces[k], WEIGHTED ? __shfl_sync(kAllLanes, weights[k], turn, group) : 1.0f);
        }
      };
      is_plain(first, kDepth) ? visit_each(visit_plain) : visit_each(visit);
    }
  }
}

template <int V, class Visit>
INLINE void stream_rows(const LookupArgs& a, const Feature& feature, const Lane<V>& lane, Range range, Visit visit) {
  stream_rows(a, feature, lane, range, visit, [](u32, u32) { return false; }, visit);
}

INLINE OUTPUT* output_row(const LookupArgs& a, const Feature& feature, u32 sample) {
  return a.output + u64(sample) * u32(a.layout.width) + feature.column;
}

// Finishes a bag of `length` lookups. Its place in the output may be less aligned than its table's rows.
template <int V>
INLINE void store_bag(const LookupArgs& a, const Feature& feature, const Lane<V>& lane, u32 sample, Values sum,
                      u32 length) {
  if (MEAN) sum.scale(pooling_factor(length));
  OUTPUT* row = output_row(a, feature, sample);
  const int alignment = feature.column | int(a.layout.width);
  if (OUTPUT_VECTOR >= V || alignment % V == 0) {
    sum.store<Access::kStream>(row, lane);
  } else if (V == 8 && (OUTPUT_VECTOR >= 4 || alignment % 4 == 0)) {
    sum.store_by<Access::kStream, V == 8 ? 4 : 1>(row, lane);
  } else {
    sum.store_by<Access::kStream, 1>(row, lane);
  }
}

// The bag of this lane's group, when each bag has a group of its own. `a.split` is the batch over 32, rounded up.
struct OwnBag {
  Feature feature;
  u32 sample;
  bool exists;
  Range range;

  INLINE OwnBag(const LookupArgs& a) {
    const u32 warp = blockIdx.x * (blockDim.x / kWarp) + warp_id(), tiles = u32(a.split);
    const int number = a.layout.task_features[warp / tiles];
    feature = a.layout.features[number];
    sample = (u64(warp - feature.first_task * tiles) * kWarp + lane_id()) >> group_bits(feature.dim);
    exists = sample < a.lookups.batch;
    range = exists ? a.lookups.bag(number * a.lookups.batch + sample) : Range{0, 0};
  }
};
