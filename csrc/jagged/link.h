// Chains the picks of each segment into a linked list, for the map `Unpick`. `heads` starts as -1, which ends a list.
#pragma once

#include "jagged/offsets.h"

struct Args {
  u64* heads;  // [segments]
  u64* nexts;  // [count]
  Ints picks;
  i64 count, segments;
};
