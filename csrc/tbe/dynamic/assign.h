// Gives distinct rows of one table to other ids, or fills its empty index from its records.
#pragma once

#include "tbe/dynamic/map.h"

struct AssignArgs {
  Maps maps;
  i64 table;
  i64 count;
  const i64* rows;  // Null to fill the index; the count is then that of the table's rows.
  const i64* ids;   // -1 frees a row.
  i64 releases;     // Whether the rows that are to change hands are only freed.

  INLINE void assign(const Map& map, i64 item) const {
    if (rows == nullptr) {
      if (const i64 id = map.records()[item].id; id != -1) map.insert(id, u32(item));
    } else if (u64(rows[item]) < map.shape.rows && map.records()[rows[item]].id != ids[item]) {
      map.assign(u32(rows[item]), {releases ? -1 : ids[item], 0});
    }
  }
};
