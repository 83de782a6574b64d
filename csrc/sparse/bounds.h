// bounds_check_indices: a range check of each feature's ids, and a running maximum that puts offsets in order.
// With a fault slot the kernels report and change nothing. Without one they repair, and bad ids become 0.
// Macros: INDEX and OFFSET (types).
#pragma once

#include "jagged/offsets.h"

struct Args {
  INDEX* indices;
  OFFSET* offsets;
  Ints rows;
  Ints first_bags;  // Of each feature, and their end, in units of `batch`.
  i64 batch, features, bags, count;
  u64* repairs;  // Their number.
  Fault* fault;
  i64 offsets_code, end_code, id_code;

  INLINE i64 first_id(i64 feature) const { return offsets[first_bags[feature] * batch]; }
};
