// Finds the row of each lookup. It only reads the maps. Ids of ordinary tables are checked, and pass through.
// Macros: INDEX and OFFSET (types); LOCATED (0 or 1), whether the result has the planes of the ids (see shape.h);
// TRAINING (0 or 1), whether an id with no row is fresh. If not, it becomes padding.
#pragma once

#include "tbe/dynamic/map.h"
#include "tbe/layout.h"

struct FindArgs {
  Layout layout;
  Lookups<INDEX, OFFSET> lookups;
  Maps maps;
  i32* result;

  INLINE void write(i64 position, i32 row, i64 id) const {
    result[position] = row;
    if (!LOCATED) return;
    if (row == -1) id = -1;
    result[lookups.count + position] = i32(id), result[2 * lookups.count + position] = i32(id >> 32);
  }

  INLINE void find(i64 position, i64 id, const Feature& feature, const Map& map) const {
    if (map.shape.buckets == 0) return write(position, i32(lookups.row(id, u32(position), feature)), id);
    if (id == -1) return write(position, -1, id);
    const i64 clock = map.counters[kClock];
    Record record;
    const i32 row = map.find(id, record), absent = TRAINING && !map.shape.frozen ? kFresh : -1;
    write(position, row >= 0 && map.is_live(record, clock) ? row : absent, id);
  }
};
