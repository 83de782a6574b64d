// The arguments of the kernels that merge two sorted gradients. Of equal rows, the first's come first.
// Macros: RAW (0 or 1), whether they hold a RawEntry each. The second's then follow the first's.
#pragma once

#include "tbe/sorted.h"

struct MergeArgs {
  Sorted first, second, merged;
  i64 first_size, second_size, table_count;
  i64 source_shift;  // The second's gradient rows follow the first's.
};

#if RAW
using Item = RawEntry;
#else
using Item = Entry;
#endif

INLINE Item* items_of(const Sorted& sorted) { return reinterpret_cast<Item*>(sorted.entries); }
