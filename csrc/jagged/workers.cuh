// Deals the pieces of split_segments.h to teams of threads. A chunk's team is a block, and a segment's is a warp or less.
#pragma once

#include "jagged/numbers.cuh"

INLINE Number splat(Number x) { return x; }
INLINE Number larger(Number x, Number y) { return fmax(x, y); }

INLINE Number reciprocal(Number x) { return kSame<Number, float> ? __fdividef(1, x) : 1 / x; }

INLINE Number exponential(Number x) {
#ifdef __CUDACC__
  if constexpr (kSame<Number, float>) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(float(x) * 1.44269504f));
    return y;
  }
#endif
  return exp(x);
}

#include "jagged/columns.h"

constexpr int kThreads = 128;

// Where offsets decrease, segments overlap, and some results get no worker. The one thread that found the first decrease
// zeroes them all. It races with the workers, but either way nothing is left unwritten.
INLINE void zero_results(const Args& a, i64 decrease) {
#pragma unroll 1
  for (i64 i = decrease - 1; i > 0; --i) {
    if (a.cut.offsets.entries[i] < a.cut.offsets.entries[i - 1]) return;
  }
#pragma unroll 1
  for (const Region& region : a.results) {
    i64 at = 0;
#pragma unroll 1
    for (; at + 16 <= region.bytes; at += 16) Pack<u8, 16>::zeros().store(region.start + at);
#pragma unroll 1
    for (; at < region.bytes; ++at) region.start[at] = 0;
  }
}

struct Worker {
  bool has_chunk;
  u32 unit, slice;  // A unit is a chunk, or a warp's worth of segments.
  int group, team;  // Threads across a row, and threads on the piece.
  int lane;         // Within the group.
  int row, step;    // This thread takes the rows row, row + step, ... of the piece.

  // The first `segment_blocks` have segments. Those may take a team longest, so they start first.
  INLINE Worker(const Args& a, u32 block, u32 segment_blocks) : has_chunk(block >= segment_blocks) {
    const u32 place = has_chunk ? block - segment_blocks : block * (kThreads / kWarp) + warp_id();
    unit = place / u32(a.slices), slice = place - unit * u32(a.slices);
    group = 1 << a.group_shift, team = has_chunk ? kThreads : 1 << a.team_shift;
    lane = threadIdx.x & (group - 1);
    row = (threadIdx.x & (team - 1)) >> a.group_shift, step = team >> a.group_shift;
  }

  // In a launch that has both kinds of block.
  INLINE explicit Worker(const Args& a) : Worker(a, blockIdx.x, gridDim.x - u32(a.cut.chunks) * u32(a.slices)) {}

  INLINE i64 segment(const Args& a) const { return (i64(unit) * kWarp + lane_id()) >> a.team_shift; }

  // Also checks a share of the offsets. The whole warp calls it.
  INLINE Piece take_piece(const Args& a) const {
    const i64 thread = i64(blockIdx.x) * kThreads + threadIdx.x;
    if (const i64 decrease = a.cut.offsets.check(a.fault, thread, i64(gridDim.x) * kThreads)) zero_results(a, decrease);
    if (!has_chunk) return a.cut.of_segment(segment(a));
    const auto reaches = [&](i64 s) { return a.cut.reaches(s, unit); };
    return a.cut.of_chunk(unit, warp_first_true(0, a.cut.offsets.segments, reaches));
  }

  // Zeroes the rows that no result covers. The teams of all slices share them, as one run of packs.
  INLINE void clear(const Args& a, const Piece& piece) const {
    const i64 width = a.heads * a.width, first = i64(slice) * team + (threadIdx.x & (team - 1));
    const auto zero = [&](Span rows) {
      if (rows.size() == 0) return;
#pragma unroll 1
      for (i64 at = rows.begin * width + first; at < rows.end * width; at += a.slices * team) {
        Row::zeros().store(a.out + at * N);
      }
    };
    zero(piece.dead);
    if (has_chunk) zero(a.cut.before_all(unit)), zero(a.cut.after_all(unit));
  }
};
