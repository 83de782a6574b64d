// See columns.h. A piece is one pack of PACK bytes. A block writes consecutive packs, whatever rows they lie in.
#include "common/pack.cuh"
#include "sparse/columns.h"

using Args = Columns<Source>;
using Unit = Word<PACK>::Type;

constexpr int kThreads = 256, kUnroll = 4;

CUDA_KERNEL(gather_columns, Args, kThreads, 8) {
  const i64 start = i64(blockIdx.x) * (kThreads * kUnroll), first_row = start / a.count;
  const u32 width = a.count, skipped = start - first_row * a.count;
  const u32 packs = lesser<i64>(kThreads * kUnroll, a.rows * a.count - start);
  Unit units[kUnroll];
#pragma unroll
  for (int u = 0; u < kUnroll; ++u) {
    const u32 at = u * kThreads + threadIdx.x, row = (skipped + at) / width;
    const Source source = a.pieces[skipped + at - row * width];
    units[u] = Unit{};
    if (at < packs && source.input >= 0) {
      const Input& input = a.inputs[source.input];
      units[u] = reinterpret_cast<const Unit*>(input.data + (first_row + row) * input.stride)[source.column];
    }
  }
#pragma unroll
  for (int u = 0; u < kUnroll; ++u) {
    const u32 at = u * kThreads + threadIdx.x;
    if (at < packs) reinterpret_cast<Unit*>(a.out)[start + at] = units[u];
  }
}
