// Flags the rows of a sorted batch.
#pragma once

#include "tbe/sorted.h"

struct MarkArgs {
  Layout layout;
  const Entry* entries;
  const Segment* segments;
  i64 count;  // Of entries, gaps included.
  u8* flags;  // For each row of each table.
};

INLINE void mark(const MarkArgs& a, i64 table, i64 entry) {
  const u32 row = a.entries[entry].row;
  if (row < a.layout.tables[table].rows) a.flags[a.layout.tables[table].first_row + row] = 1;
}
