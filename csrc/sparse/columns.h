// Builds each row of a matrix from column ranges of the same row of other matrices. It copies bytes, of any dtype.
#pragma once

#include "common/base.h"

constexpr int kMaxInputs = 16;

struct Input {
  const u8* data;
  i64 stride;  // In bytes.
};

// An input of -1 gives zeros. Columns count packs on CUDA, and bytes on the CPU.
struct alignas(8) Source {
  i32 input, column;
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
