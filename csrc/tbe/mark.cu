// Flags the rows of a sorted batch on CUDA.
#include "common/cuda.cuh"
#include "tbe/mark.h"

constexpr int kThreads = 256;

// A thread for each entry. Segments are in the order of their tables.
CUDA_KERNEL(mark_rows, MarkArgs, kThreads, 8) {
  const i64 entry = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (entry >= a.count) return;
  const i64 table = first_true<i64>(1, a.layout.table_count, [&](i64 t) { return a.segments[t].start > entry; }) - 1;
  if (u64(entry - a.segments[table].start) < a.segments[table].count) mark(a, table, entry);
}
