// The arguments of the quantized forward kernels. opspack/quantized/kernels/lookup.py packs them.
// Macros: OUTPUT, INDEX and OFFSET (types); MEAN and WEIGHTED (0 or 1).
#pragma once

#include "quantized/formats.h"
#include "tbe/layout.h"

// Where and how a feature's table is stored.
struct alignas(16) Storage {
  i64 start;
  u32 stride;  // From row to row; a multiple of 4.
  u8 kind;     // Twice the format, plus 1 for floats whose rows start at multiples of 16 bytes.
  u8 group_bits;  // On CUDA a row takes a group of 2^group_bits lanes, once for each of its slices.
  u16 slices;
};

struct LookupArgs {
  Layout layout;
  Lookups<INDEX, OFFSET> lookups;
  const Storage* storage;  // For each feature.
  const u8* weight;        // It has 64 bytes to spare after the last row.
  OUTPUT* output;
  i64 split;  // How finely the work is cut; each CUDA kernel says what it counts.
  u32* first_blocks;  // See tbe/partition.cuh.
};
