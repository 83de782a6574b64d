// The arguments of the kernels that read rows: the forward kernels and the gradient of per-sample weights.
// Macros: WEIGHT, OUTPUT, INDEX and OFFSET (types); MEAN and WEIGHTED (0 or 1);
// FRESH (0 or 1), whether the batch is located, so that a lookup may read its id's initial values.
#pragma once

#include "tbe/cache_view.h"
#include "tbe/dynamic/shape.h"

struct LookupArgs {
  Layout layout;
  Lookups<INDEX, OFFSET> lookups;
  const WEIGHT* weight;
  OUTPUT* output;       // Written by the forward kernels. The gradient kernel reads the output's gradient here.
  float* weights_grad;  // For the gradient kernel; zeroed beforehand.
  i64 split;            // How finely the work is cut; each CUDA kernel says what it counts.
  u32* first_blocks;    // See tbe/partition.cuh.
#if CACHED
  CachedRows<const WEIGHT> cache;
#endif
#if FRESH
  const MapShape* shapes;

  INLINE Initial initial(i64 table, u32 position) const {
    return Initial(shapes[table], located_id(lookups.ids, lookups.count, position));
  }
#endif

  // Where `row`, which may be kNoRow, is kept.
  INLINE u32 place_of(const Feature& feature, u32 row) const {
#if CACHED
    const i32 slot = row == kNoRow ? -1 : cache.slots[layout.tables[feature.table].first_row + row];
    if (slot >= 0) return kInCache | slot;
#endif
    return row;
  }

  INLINE const WEIGHT* row_at(const Feature& feature, u32 place) const {
#if CACHED
    if (place & kInCache) return cache.weight + u64(place ^ kInCache) * u32(cache.pitch);
#endif
    return weight + feature.start + u64(place) * u32(feature.dim);
  }
};
