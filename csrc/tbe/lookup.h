// The arguments of the kernels that read rows: the forward kernels and the gradient of per-sample weights.
// Macros: WEIGHT, OUTPUT, INDEX and OFFSET (types); MEAN and WEIGHTED (0 or 1).
#pragma once

#include "tbe/layout.h"

struct LookupArgs {
  Layout layout;
  Lookups<INDEX, OFFSET> lookups;
  const WEIGHT* weight;
  OUTPUT* output;       // Written by the forward kernels. The gradient kernel reads the output's gradient here.
  float* weights_grad;  // For the gradient kernel; zeroed beforehand.
  i64 split;            // How finely the work is cut; each CUDA kernel says what it counts.
};

// What the sum of a bag is multiplied by.
INLINE float pooling_factor(u32 length) { return MEAN && length > 0 ? 1.0f / float(length) : 1.0f; }
