// Writes the number of the source row that MAP names for each output row, or `missing` where it names none.
#pragma once

#include "jagged/element.h"
#include "jagged/row_maps.h"
#include "jagged/masks.h"

struct Args {
  T* out;
  i64 rows;
  i64 tile;  // The rows that a block or a task writes.
  i64 missing;
  Fault* fault;
  MAP map;
  i64 checkers;  // On CUDA only.
};
