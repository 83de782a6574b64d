// See select.h. A block writes consecutive packs of PACK bytes, whatever rows they lie in. An empty row counts as one
// pack, so that its index is checked.
#include "common/pack.cuh"
#include "sparse/select.h"

using Unit = Word<PACK>::Type;

constexpr int kThreads = 256, kUnroll = 4;

CUDA_KERNEL(select_rows, SelectArgs, kThreads, 4) {
  const int n = a.owner(blockIdx.x);
  const Matrix m = a.matrices[n];
  const i64 width = greater<i64>(m.row_bytes / PACK, 1), start = (blockIdx.x - a.first_task(n)) * (kThreads * kUnroll);
  const i64 first_row = start / width, skipped = start - first_row * width;
  const u32 packs = lesser<i64>(kThreads * kUnroll, m.count * width - start);
  // A row longer than a block counts as a block, so that the division below has 32 bits.
  const u32 left = lesser<i64>(width - skipped, kThreads * kUnroll), span = lesser<i64>(width, kThreads * kUnroll);
  Unit units[kUnroll];
#pragma unroll
  for (int u = 0; u < kUnroll; ++u) {
    const u32 at = u * kThreads + threadIdx.x, row = (at + span - left) / span;
    const i64 column = row == 0 ? skipped + at : at + span - left - row * span;
    units[u] = Unit{};
    if (at < packs) {
      const u8* source = m.row(first_row + row, column == 0, a.fault);
      if (m.row_bytes > 0) units[u] = reinterpret_cast<const Unit*>(source)[column];
    }
  }
#pragma unroll
  for (int u = 0; u < kUnroll; ++u) {
    const u32 at = u * kThreads + threadIdx.x;
    if (at < packs && m.row_bytes > 0) reinterpret_cast<Unit*>(m.out)[start + at] = units[u];
  }
}
