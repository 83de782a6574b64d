// The arguments of a masked row copy, shared by the CPU and CUDA kernels. INDEX is the type of the indices.
#pragma once

#include "common/fault.h"

constexpr int kMostThreads = 1024;  // In a block of the CUDA kernels.

struct IndexList {
  const INDEX* data;
  i64 stride;
  i64 size;
  const void* count;  // Null means `size`.
  i64 count_bytes;

  INLINE i64 operator[](i64 position) const { return data[position * stride]; }

  INLINE i64 stated_count() const {
    if (count == nullptr) return size;
    return count_bytes == 4 ? *static_cast<const i32*>(count) : *static_cast<const i64*>(count);
  }

  INLINE bool admits(i64 stated) const { return stated >= 0 && stated <= size; }
};

// One side of the copy. Strides are in bytes.
struct Side {
  u8* data;
  i64 row_stride;
  i64 unit_stride;
  i64 indexed;  // Whether its row is indices[position], or the position itself.

  INLINE u8* at(i64 position, i64 index, i64 unit) const {
    return data + (indexed ? index : position) * row_stride + unit * unit_stride;
  }
};

// Counted from CopyArgs::first_code. opspack/transfer/faults.py words them.
enum CopyFault { kBadIndex, kBadCount, kCopyFaults };

struct CopyArgs {
  Side dst;
  Side src;
  i64 units;  // In a row.
  i64 unit_bytes;
  IndexList indices;
  const INDEX* positions;  // If not null, stands in for each position on a side that is not indexed.
  i64 limit;               // The rows of the indexed side.
  Fault* faults;
  i64 first_code;

  INLINE i64 row_of(i64 position) const { return positions ? positions[position] : position; }
};
