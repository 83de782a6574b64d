// Lookups sorted by table and row: the form in which a gradient waits for the optimizer.
#pragma once

#include "tbe/layout.h"

struct alignas(8) Entry {
  u32 row;
  u32 source;  // Pooled: sample * features + feature. Unpooled: the position of the lookup. But see `source_of`.
};

// An entry of a module with dynamic tables, before a step has given its id a row. These stay in the order of their lookups.
struct alignas(16) RawEntry {
  u32 row;  // Where the forward found the id. It is only a hint.
  u32 source;
  i64 id;  // -1 if the lookup trains nothing.
};

// A table's entries. Padding and bad ids have none, so a gap may follow.
struct alignas(8) Segment {
  u32 start, count;
};

struct Sorted {
  Entry* entries;  // Those of one row are in the order of their lookups, so sums are the same on every run.
  float* scales;   // What each entry's gradient is multiplied by, or null for 1.
  Segment* segments;
};

// The source of a lookup. With a `Unit`, it is where the lookup's output starts, counted in so many elements.
template <bool Pooled, u32 Unit>
INLINE u32 source_of(const Layout& layout, int feature, u32 sample, u32 position) {
  if constexpr (Unit == 0) {
    return Pooled ? sample * u32(layout.feature_count) + feature : position;
  } else {
    return (Pooled ? sample : position) * (u32(layout.width) / Unit) + layout.features[feature].column / Unit;
  }
}

// The row that `id` trains, or kNoRow.
template <bool Padded>
INLINE u32 trained_row(const Layout& layout, int feature, u32 rows, i64 id) {
  return u64(id) < rows && !(Padded && id == layout.features[feature].padding) ? u32(id) : kNoRow;
}

// The bits that the rows of a table need.
INLINE int row_bits(u32 rows) {
  int bits = 1;
  while ((rows - 1) >> bits) ++bits;
  return bits;
}

// Where the gradient of an entry's source starts, in a matrix whose rows are `stride` apart.
template <class Place>
INLINE Place gradient_place(const Layout& layout, bool pooled, u32 source, i64 stride) {
  if (!pooled) return Place(source) * Place(stride);
  const u32 features = u32(layout.feature_count), sample = source / features;
  return Place(sample) * Place(stride) + layout.features[source - sample * features].column;
}
