// See scan.h. A block takes a span.
#include "common/cuda.cuh"
#include "jagged/scan.h"

constexpr int kThreads = 256, kItems = ITEMS, kTile = kThreads * kItems;

CUDA_KERNEL(sum_spans, Args, kThreads, 4) {
  const i64 line = blockIdx.x / u32(a.spans);
  const Span terms = a.terms(line, blockIdx.x % u32(a.spans));
  u64 sum = 0, total;
#pragma unroll 4
  for (i64 i = terms.begin + threadIdx.x; i < terms.end; i += kThreads) sum += a.job.load({}, line, i);
  block_prefix_sum<kThreads>(sum, total);
  if (threadIdx.x == 0) a.sums[blockIdx.x] = total;
}

CUDA_KERNEL(scan_spans, Args, kThreads, 4) {
  // Threads load and store neighbouring terms, and sum runs of kItems; the tile turns one order into the other.
  __shared__ u64 tile[kTile + kTile / 16];
  const auto cell = [&](int i) -> u64& { return tile[i + i / 16]; };
  const i64 line = blockIdx.x / u32(a.spans), span = blockIdx.x % u32(a.spans);
  const Span terms = a.terms(line, span);
  if (terms.size() == 0 && span < a.spans - 1) return;  // The other line is longer.
  u64 earlier = 0, carry = 0;
  for (i64 s = threadIdx.x; s < span; s += kThreads) earlier += a.sums[line * a.spans + s];

  for (i64 start = terms.begin; start == terms.begin || start < terms.end; start += kTile) {
    i64 loaded[kItems];
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      const i64 i = start + k * kThreads + threadIdx.x;
      loaded[k] = i < terms.end ? a.job.load(a.alarm, line, i) : 0;
    }
    if (span > 0 && start == terms.begin) block_prefix_sum<kThreads>(earlier, carry);  // Now both loads are under way.
#pragma unroll
    for (int k = 0; k < kItems; ++k) cell(k * kThreads + threadIdx.x) = loaded[k];
    __syncthreads();
    u64 within[kItems], sum = 0, total;
#pragma unroll
    for (int k = 0; k < kItems; ++k) within[k] = sum, sum += cell(threadIdx.x * kItems + k);
    const u64 before = carry + block_prefix_sum<kThreads>(sum, total);
#pragma unroll
    for (int k = 0; k < kItems; ++k) cell(threadIdx.x * kItems + k) = before + within[k];
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      const i64 i = start + k * kThreads + threadIdx.x;
      if (i < terms.end) a.job.store(a.alarm, line, i, cell(k * kThreads + threadIdx.x), loaded[k]);
    }
    carry += total;
  }
  if (span == a.spans - 1 && threadIdx.x == 0) a.job.finish(line, carry);
}
