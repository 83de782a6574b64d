// How the lanes of a warp share a row.
//
// A lane holds 8 elements, so a row takes a group of 1 to 32 lanes, sized for its own table. A row wider than 256 is
// cut into slices. The 8 elements are moved as vectors of V, the widest that the table's alignment allows.
// Macros: VECTORS, the sum of the values of V (8, 4, 1) that this module needs.
#pragma once

#include "common/pack.cuh"

constexpr int kPerLane = 8;
constexpr int kSlice = kPerLane * kWarp;

// log2 of the lanes in a group.
INLINE int group_bits(int dim) { return lesser(32 - __clz(u32(dim - 1) / kPerLane), 5); }
INLINE int slice_count(int dim) { return ceil_div(dim, kSlice); }

template <int N>
struct Constant {
  static constexpr int kValue = N;
};

// Calls `body(Constant<V>)` for the widest V that divides `alignment`.
template <class Body>
INLINE void with_vector(int alignment, Body body) {
  if constexpr (VECTORS & 8) {
    if (VECTORS == 8 || alignment % 8 == 0) return body(Constant<8>{});
  }
  if constexpr (VECTORS & 4) {
    if (!(VECTORS & 1) || alignment % 4 == 0) return body(Constant<4>{});
  }
  if constexpr (VECTORS & 1) body(Constant<1>{});
}

// One lane's part of one slice.
template <int V>
struct Lane {
  static constexpr int kVectors = kPerLane / V;
  int first, step, dim;

  INLINE Lane(int dim, int slice)
      : first(slice * kSlice + (lane_id() & ((1 << group_bits(dim)) - 1)) * V), step(V << group_bits(dim)), dim(dim) {}
  INLINE int column(int vector) const { return first + vector * step; }
  INLINE bool holds(int vector) const { return vector * step < dim - first; }
  template <class T>
  INLINE T* start_in(T* row) const {
    return kVectors > 1 ? computed_once(row + first) : row + first;
  }
};

// Is read in place of a vector that is not wanted. A predicated load would take more instructions, and more registers.
__device__ uint4 zero_vector;

// A lane's 8 elements of a row, as stored. What is not loaded is 0.
template <class T, int V>
struct Fragment {
  Pack<T, V> packs[kPerLane / V];

  template <Access How>
  INLINE void load(const T* row, const Lane<V>& lane, bool wanted) {
    const T* own = lane.start_in(row);
    const int left = wanted ? lane.dim - lane.first : 0;
    const auto load_by = [&](int step) {
#pragma unroll
      for (int i = 0; i < lane.kVectors; ++i) {
        packs[i] = Pack<T, V>::zeros();
        if (i * step < left) packs[i] = Pack<T, V>::template load<How>(own + u64(u32(step)) * i);
      }
    };
    // A constant step is part of the load instruction, which counts where a wide row is read element by element.
    if constexpr (V == 1 && How == Access::kReadOnly) {
      if (lane.step == 32) return load_by(32);
      if (lane.step == 16) return load_by(16);
      if (lane.step == 8) return load_by(8);
    }
    load_by(lane.step);
  }

  // Of the row that starts `count` times `width` elements after `rows`, which no thread writes to. Rows that the GPU's
  // caches hold are bound by these instructions.
  INLINE void read(const T* rows, u32 count, u32 width, const Lane<V>& lane, bool wanted) {
    if constexpr (V == 1) {
      load<Access::kReadOnly>(advanced(rows, count, width), lane, wanted);
    } else {
      static_assert(sizeof(Pack<T, V>) <= sizeof zero_vector);
#pragma unroll
      for (int i = 0; i < lane.kVectors; ++i) {
        const T* own = advanced(rows + lane.column(i), count, width);
        own = wanted & lane.holds(i) ? own : reinterpret_cast<const T*>(&zero_vector);
        packs[i] = Pack<T, V>::template load<Access::kReadOnly>(computed_once(own));
      }
    }
  }

  INLINE float operator[](int element) const { return packs[element / V].get(element % V); }
};

// A lane's 8 elements of a row, in fp32.
struct Values {
  static constexpr int kColumns = kPerLane;
  float at[kPerLane] = {};

  template <class T, int V>
  static INLINE Values of(const Fragment<T, V>& piece) {
    Values values;
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) values.at[e] = piece[e];
    return values;
  }

  template <class T, int V>
  INLINE void add(const Fragment<T, V>& piece, float scale) {
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) at[e] += scale * piece[e];
  }

  INLINE float* settled() { return at; }

  INLINE void scale(float factor) {
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) at[e] *= factor;
  }

  // Stores in accesses of `Unit` elements, for a row that is less aligned than V.
  template <Access How, int Unit, class T, int V>
  INLINE void store_by(T* row, const Lane<V>& lane) const {
    T* own = lane.start_in(row);
#pragma unroll
    for (int e = 0; e < kPerLane; e += Unit) {
      if (lane.holds(e / V)) Pack<T, Unit>::of(at + e).template store<How>(own + u64(u32(lane.step)) * (e / V) + e % V);
    }
  }

  template <Access How, class T, int V>
  INLINE void store(T* row, const Lane<V>& lane) const {
    store_by<How, V>(row, lane);
  }
};
