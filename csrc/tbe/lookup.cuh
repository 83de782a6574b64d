// Reads float rows for stream.cuh: from their table, from the row cache, or as the initial values of a new id.
// Macros: OUTPUT_VECTOR, the alignment in elements (8, 4 or 1) that every feature has in the output.
#pragma once

#include "tbe/lanes.cuh"
#include "tbe/lookup.h"
#include "tbe/stream.cuh"

template <int V>
struct FloatReader {
  using Piece = Fragment<WEIGHT, V>;
  using Sum = Values;
  // Rows that a lane group has in flight. A row that is read element by element takes a register for each.
  static constexpr int kDepth = V > 1 ? 4 : sizeof(WEIGHT) == 2 ? 3 : 2;
  static constexpr bool kInWords = V * sizeof(WEIGHT) >= 4;

  const LookupArgs& a;
  const Feature feature;
  const int group_bits;
  const Lane<V> lane;

  INLINE u32 place(i64 id, u32 position) const {
    return FRESH && id == kFresh ? u32(kFresh) : a.place_of(feature, a.lookups.row(id, position, feature));
  }

  INLINE void load(Piece* pieces, const u32* places, u32 position) const {
    u32 fresh = 0;
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      const bool is_fresh = FRESH && places[k] == u32(kFresh);
      fresh |= is_fresh << k;
      load_row(pieces[k], is_fresh ? kNoRow : places[k]);
    }
#if FRESH
    for (; fresh != 0; fresh &= fresh - 1) {
      const int which = __ffs(fresh) - 1;
      const Piece made = make_row(a.initial(feature.table, position + which));
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        if (k == which) pieces[k] = made;
      }
    }
#endif
  }

  // A feature's place in the output may be less aligned than its table's rows.
  INLINE void store(OUTPUT* row, Sum sum, float factor) const {
    if (MEAN) sum.scale(factor);
    const int alignment = feature.column | int(a.layout.width);
    if (OUTPUT_VECTOR >= V || alignment % V == 0) {
      sum.store<Access::kStream>(row, lane);
    } else if (V == 8 && (OUTPUT_VECTOR >= 4 || alignment % 4 == 0)) {
      sum.store_by<Access::kStream, V == 8 ? 4 : 1>(row, lane);
    } else {
      sum.store_by<Access::kStream, 1>(row, lane);
    }
  }

 private:
  INLINE void load_row(Piece& piece, u32 place) const {
    if constexpr (CACHED) {
      piece.read(a.row_at(feature, place), 0, 0, lane, place != kNoRow);
    } else {
      piece.read(a.weight + feature.start, place, feature.dim, lane, place != kNoRow);
    }
  }

  // Of a row that no table holds yet.
  INLINE Piece make_row(const Initial& initial) const {
    Piece piece = {};
#pragma unroll
    for (int i = 0; i < lane.kVectors; ++i) {
      const u32 column = lane.column(i);
      float values[V];
#pragma unroll
      for (int e = 0; e < V; ++e) values[e] = initial.at(column / 2 + e / 2, V > 1 ? e % 2 : column % 2);
      if (lane.holds(i)) piece.packs[i] = Pack<WEIGHT, V>::of(values);
    }
    return piece;
  }
};

struct FloatFormat {
  static constexpr int kMostColumns = kPerLane;

  static INLINE RowShape shape(const LookupArgs& a, int feature) {
    const int dim = a.layout.features[feature].dim;
    return {group_bits(dim), slice_count(dim)};
  }

  // Unpooled features have one width.
  static INLINE int unpooled_group_bits(int dim) { return group_bits(dim); }
  static INLINE bool are_alike(const LookupArgs&, int, int) { return true; }

  template <class Body>
  static INLINE void with_reader(const LookupArgs& a, int number, int bits, int slice, Body body) {
    const Feature feature = a.layout.features[number];
    with_vector(feature.dim, [&](auto vector) {
      body(FloatReader<decltype(vector)::kValue>{a, feature, bits, {feature.dim, slice}});
    });
  }
};

// The bag of this lane's group, when each bag has a group of its own. `a.split` is the batch over 32, rounded up.
struct OwnBag {
  int feature;
  RowShape shape;
  bool exists;
  Range range;
  OUTPUT* output;

  INLINE OwnBag(const LookupArgs& a) {
    const u32 warp = blockIdx.x * (kThreads / kWarp) + warp_id(), tiles = u32(a.split);
    feature = a.layout.task_features[warp / tiles];
    shape = FloatFormat::shape(a, feature);
    const Feature& own = a.layout.features[feature];
    const u32 sample = (u64(warp - own.first_task * tiles) * kWarp + lane_id()) >> shape.bits;
    exists = sample < a.lookups.batch;
    range = exists ? a.lookups.bag(feature * a.lookups.batch + sample) : Range{0, 0};
    output = a.output + u64(sample) * u32(a.layout.width) + own.column;
  }

  // Calls `body(reader, slice)` for each slice of its rows.
  template <class Body>
  INLINE void for_each_slice(const LookupArgs& a, Body body) const {
    for (int slice = 0; slice < shape.slices; ++slice) {
      FloatFormat::with_reader(a, feature, shape.bits, slice, [&](const auto& reader) { body(reader, slice); });
    }
  }
};
