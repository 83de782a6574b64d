// A table-driven column gather: builds each row of a matrix from column ranges of the same row of other matrices.
// It copies bytes, of any dtype.
#pragma once

#include "common/base.h"

constexpr int kMaxInputs = 16;

struct Input {
  const u8* data;
  i64 stride;  // In bytes.
};

// The piece of the CUDA kernel, whose columns count packs. An input of -1 gives zeros.
struct alignas(8) Source {
  i32 input, column;
};

// The piece of the CPU kernel, whose columns count bytes.
struct Range {
  i32 input, column;
  i64 bytes;
};

template <class Piece>
struct Columns {
  u8* out;
  const Piece* pieces;
  i64 count;  // Of pieces.
  i64 rows;
  i64 row_bytes;
  Input inputs[kMaxInputs];
};
