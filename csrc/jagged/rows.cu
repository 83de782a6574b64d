// See rows.h. A block takes `tile` consecutive packs of the output, whatever segments they lie in.
#include "jagged/numbers.cuh"
#include "jagged/rows.h"
#include "jagged/resolve_rows.cuh"

constexpr int kUnroll = UNROLL;
constexpr int kRepeats = 2;  // Picks of one segment that a thread has in flight.

// Adds the same pack of each later pick to `first`, which was read from row `source` of `pick`.
template <class Map>
INLINE Row add_repeats(const Args& a, const Map& map, Row first, i64 source, i64 pick, u32 column) {
  if constexpr (kSame<Map, Unpick>) {
    Number sums[N];
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = item(first, i);
    const i64 position = source - map.from[pick];
    for (pick = map.nexts[pick]; pick >= 0;) {
      Row rows[kRepeats];
#pragma unroll
      for (Row& row : rows) row = Row::zeros();
#pragma unroll
      for (Row& row : rows) {
        if (pick < 0) break;
        const i64 at = run_within(map.from.span(pick), position).source;
        if (at >= 0) row = read(a.values, at * a.width + column);
        pick = map.nexts[pick];
      }
#pragma unroll
      for (const Row& row : rows) {
#pragma unroll
        for (int i = 0; i < N; ++i) sums[i] += item(row, i);
      }
    }
    return make_pack([&](int i) { return sums[i]; });
  }
  return first;
}

CUDA_KERNEL(move_rows, Args, kThreads, BLOCKS) {
  __shared__ i64 sources[kMaxRows], picks[kSums ? kMaxRows : 1];
  if (check_share(a.map, a.fault, a.checkers)) return;
  const i64 start = (blockIdx.x - a.checkers) * a.tile;
  const u32 packs = lesser(a.tile, a.rows * a.width - start), width = a.width;
  const i64 first_row = start / a.width;
  const u32 skipped = start - first_row * a.width;
  resolve_rows(a.map, first_row, (skipped + packs - 1) / width + 1, sources, kSums ? picks : nullptr);

  Row fill;
  memcpy(&fill, a.fill, sizeof fill);
  for (u32 base = threadIdx.x; base < packs; base += kThreads * kUnroll) {
    Row values[kUnroll], others[kUnroll], factors[kUnroll], addends[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const u32 at = base + u * kThreads, row = (skipped + at) / width, column = skipped + at - row * width;
      values[u] = fill;
      others[u] = addends[u] = Row::zeros();
      factors[u] = make_pack([](int) { return 1; });
      if (at >= packs) continue;
      if (const i64 source = sources[row]; source >= 0) {
        values[u] = read(source_row(a, a.map, source), column);
        if (OTHER) others[u] = read(a.other, source * a.width + column);
        if (FACTOR) factors[u] = read(a.factor, kSame<MAP, Pad> ? source * a.width + column : start + at);
      }
      if (ADDEND) addends[u] = read(a.addend, start + at);
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const u32 at = base + u * kThreads, row = (skipped + at) / width, column = skipped + at - row * width;
      if (at >= packs) break;
      Row result = values[u];
      if constexpr (kSums) {
        if (picks[row] >= 0) result = add_repeats(a, a.map, result, sources[row], picks[row], column);
      } else if constexpr (kComputes) {
        result = make_pack([&](int i) {
          Number x = item(values[u], i);
          if (OTHER) x += item(others[u], i);
          if (FACTOR) x *= item(factors[u], i);
          return ADDEND ? x + item(addends[u], i) : x;
        });
      }
      result.store(a.out + (start + at) * N);
    }
  }
}
