// The row cache of tables in host memory, as the lookup and update kernels see it. cache_replace.h decides what is in it.
// Macros: CACHED (0 or 1), whether a kernel's arguments end with one of these.
#pragma once

#include "tbe/layout.h"

template <class Weight>
struct CachedRows {
  const i32* slots;  // For each row of all tables, its slot, or a negative number.
  u8* dirty;         // For each slot, whether it is newer than the host's copy.
  Weight* weight;    // [slot][pitch], as are the states per element.
  float* states[2];  // Null, as is `row_state`, in a cache that holds only the weights.
  float* row_state;
  i64 pitch;
};

// A place is a row of a table, or this bit and a slot, or kNoRow.
constexpr u32 kInCache = 1u << 31;
