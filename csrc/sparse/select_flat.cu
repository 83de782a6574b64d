// See select_flat.h. A block copies the packs of its piece, whatever rows they lie in, and checks the rows that begin
// there. It first lists where each row comes from, so that a pack takes few instructions.
#include "common/pack.cuh"
#include "sparse/pieces.cuh"
#include "sparse/select_flat.h"

using Unit = Word<PACK>::Type;

constexpr u32 kTile = kThreads * UNROLL, kBatch = 4;  // The second counts the indices that a thread loads at a time.
static_assert(UNROLL % kBatch == 0);

CUDA_KERNEL(select_flat, FlatArgs, kThreads, 4) {
  __shared__ i64 shifts[kTile];  // For each row, from a pack's place in the piece to its place in the matrix.
  const Part p = a.part<Block>(blockIdx.x, kTile);
  if (p.width == 0) return a.check_only<Block>(p);
  if (p.begin >= p.count * p.width) return;
  const i64 first_row = p.begin / p.width, skipped = p.begin - first_row * p.width;
  const u32 packs = lesser<i64>(kTile, p.count * p.width - p.begin);
  // A row longer than a tile counts as a tile. With numbers that small, a product divides exactly.
  static_assert(kTile <= 1 << 14);
  const u32 span = lesser<i64>(p.width, kTile), lead = span - lesser<i64>(p.width - skipped, kTile);
  const u32 inverse = ceil_div(1u << 31, span);
  const auto row_of = [&](u32 at) { return __umulhi(2 * (at + lead), inverse); };
  const u32 rows = row_of(packs - 1) + 1;

  const INDEX* indices = a.indices + p.first + first_row;
#pragma unroll 1
  for (u32 first = threadIdx.x; first < rows; first += kBatch * kThreads) {
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const u32 row = first + k * kThreads;
      shifts[row] = (p.pick(indices[lesser(row, rows - 1)]) - row) * p.width + skipped;
    }
  }
  __syncthreads();

  const Unit* source = reinterpret_cast<const Unit*>(p.source);
  Unit units[UNROLL];
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) {
    const u32 at = lesser<u32>(u * kThreads + threadIdx.x, packs - 1);  // A branch would keep the loads apart.
    units[u] = source[shifts[row_of(at)] + at];
  }
  Unit* out = computed_once(reinterpret_cast<Unit*>(p.out) + first_row * p.pitch + skipped);
  const u64 gap = p.pitch - p.width;
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) {
    const u32 at = u * kThreads + threadIdx.x;
    if (at < packs) out[row_of(at) * gap + at] = units[u];
  }
#pragma unroll 1
  for (u32 row = (skipped > 0) + threadIdx.x; row < rows; row += kThreads) a.check(p, first_row + row);
}
