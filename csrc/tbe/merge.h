// Merges two sorted gradients. On CUDA each entry finds its own place, so the work splits freely over threads.
// Macros: RAW (0 or 1), whether they hold a RawEntry each. The second's then follow the first's.
#pragma once

#include "tbe/sorted.h"

struct MergeArgs {
  Sorted first, second, merged;
  i64 first_size, second_size, table_count;
  i64 source_shift;  // The second's gradient rows follow the first's.
};

// `item` runs over the first's entries, then the second's, then the tables.
INLINE void merge_item(const MergeArgs& a, i64 item) {
  if (item >= a.first_size + a.second_size) {
    const i64 table = item - a.first_size - a.second_size;
    if (table >= a.table_count) return;
    const Segment x = a.first.segments[table], y = a.second.segments[table];
    a.merged.segments[table] = {x.start + y.start, x.count + y.count};
    return;
  }
  const bool later = item >= a.first_size;
  const Sorted own = later ? a.second : a.first, other = later ? a.first : a.second;
  const u32 at = u32(later ? item - a.first_size : item);
  const i64 table = first_true<i64>(1, a.table_count, [&](i64 t) { return own.segments[t].start > at; }) - 1;
  if (at - own.segments[table].start >= own.segments[table].count) return;

  const Segment theirs = other.segments[table];
#if RAW
  auto entry = reinterpret_cast<const RawEntry*>(own.entries)[at];
  const u32 to = at + theirs.start + (later ? theirs.count : 0);
#else
  Entry entry = own.entries[at];
  const u32 to = at + first_true(theirs.start, theirs.start + theirs.count,
                                 [&](u32 i) { return other.entries[i].row >= entry.row + later; });
#endif
  if (later) entry.source += u32(a.source_shift);
  reinterpret_cast<decltype(entry)*>(a.merged.entries)[to] = entry;
  if (a.merged.scales) a.merged.scales[to] = own.scales ? own.scales[at] : 1.0f;
}
