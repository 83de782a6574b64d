// Masked gather or scatter of rows on CUDA, as a grid-stride loop. Either side may be page-locked host memory, which it
// reaches by zero-copy access. UNIT is the bytes of one access.
#include "common/pack.cuh"
#include "transfer/rows.h"

using Unit = Word<UNIT>::Type;

// Loads that a thread issues before its first store. They hide the latency of the host link when blocks are few.
constexpr int kInFlight = 4;

// The units of all rows form one list, which the grid strides over, so no lane idles at any width.
CUDA_KERNEL(copy_rows, CopyArgs, kMostThreads, 1) {
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const i64 count = a.indices.stated_count();
  if (!a.indices.admits(count)) {
    if (thread == 0) report(a.faults, a.first_code + kBadCount, a.indices.size, count);
    return;
  }

  const i64 threads = i64(gridDim.x) * blockDim.x;
  const i64 position_step = threads / a.units, unit_step = threads % a.units;
  i64 position = thread / a.units, unit = thread % a.units;
  while (position < count) {
    i64 positions[kInFlight], units[kInFlight], indices[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      positions[k] = position < count ? a.row_of(position) : 0;
      units[k] = unit;
      indices[k] = position < count ? a.indices[position] : -1;
      position += position_step;
      unit += unit_step;
      if (unit >= a.units) unit -= a.units, ++position;
    }

    Unit held[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (u64(indices[k]) < u64(a.limit)) {
        held[k] = *reinterpret_cast<const Unit*>(a.src.at(positions[k], indices[k], units[k]));
      }
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (u64(indices[k]) < u64(a.limit)) {
        *reinterpret_cast<Unit*>(a.dst.at(positions[k], indices[k], units[k])) = held[k];
      } else if (indices[k] >= 0 && units[k] == 0) {
        report(a.faults, a.first_code + kBadIndex, positions[k], indices[k]);
      }
    }
  }
}
