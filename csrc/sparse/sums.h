// A segmented reduction of integers, whose offsets count runs of `scale` values. Macro: VALUE (type).
// `lanes` workers share a segment.
#pragma once

#include "jagged/offsets.h"

struct SumArgs {
  VALUE* out;
  const VALUE* values;
  Offsets offsets;
  i64 scale, lanes;
  Fault* fault;
};
