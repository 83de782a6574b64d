// A gather of rows. It writes every row of an output from the row that MAP names:
//
//   out = (source found ? (values + other) * factor : fill) + addend
//
// OTHER, FACTOR and ADDEND say which operands there are. `values` and `other` are read at the source, `addend` at the
// output row, and `factor` at whichever of the two is jagged. A plain copy has T = u8, whatever the dtype.
#pragma once

#include "jagged/element.h"
#include "jagged/row_maps.h"
#include "jagged/masks.h"

struct Args {
  T* out;
  const T* values;
  const T* other;  // For Concat, the right tensor.
  const T* factor;
  const T* addend;
  i64 rows;
  i64 width;  // In packs of N elements.
  i64 tile;   // The packs that a block or a task writes.
  u64 fill[2];
  Fault* fault;
  MAP map;
  i64 checkers;  // On CUDA only.
};

constexpr bool kSums = kSame<MAP, Unpick>;
constexpr bool kComputes = OTHER || FACTOR || ADDEND;

// The start of source row `row`.
template <class Map>
INLINE const T* source_row(const Args& a, const Map& map, i64 row) {
  if constexpr (kSame<Map, Concat>) {
    if (row >= map.left.limit) return a.other + (row - map.left.limit) * a.width * N;
  }
  return a.values + row * a.width * N;
}
