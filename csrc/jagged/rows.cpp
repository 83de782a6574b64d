// See rows.h. Here N is 1.
#include <cstring>

#include "jagged/rows.h"
#include "jagged/resolve_rows.h"
#include "jagged/short_runs.h"
#if COMPUTES
#include "jagged/numbers.h"
#endif

static void fill(u64 low, u64 high, T* out, i64 size) {
  const u64 pattern[2] = {low, high};
  const i64 bytes = size * sizeof(T);
  if ((low | high) == 0) {
    std::memset(out, 0, bytes);
    return;
  }
  u8* target = reinterpret_cast<u8*>(out);
  for (i64 at = 0; at + 16 <= bytes; at += 16) std::memcpy(target + at, pattern, 16);
  std::memcpy(target + bytes / 16 * 16, pattern, bytes % 16);
}

#if COMPUTES
template <class Map>
static void sum_repeats(const Args& a, const Map& map, T* out, Run run) {
  if constexpr (kSame<Map, Unpick>) {
    constexpr i64 kBlock = 2048;
    const i64 position = run.source - map.from[run.pick], size = run.count * a.width;
    for (i64 start = 0; start < size; start += kBlock) {
      const i64 end = lesser(size, start + kBlock);
      Vector sums[kBlock / kCount];
      for_vectors(end - start, [&](i64 at, int) { sums[at / kCount] = Vector{}; });
      for (i64 pick = run.pick; pick >= 0; pick = map.nexts[pick]) {
        const Run part = run_within(map.from.span(pick), position);
        if (part.source < 0) continue;
        const T* values = a.values + part.source * a.width + start;
        for_vectors(greater(lesser(end, part.count * a.width) - start, 0ll),
                    [&](i64 at, int count) { sums[at / kCount] += read(values + at, count); });
      }
      for_vectors(end - start, [&](i64 at, int count) { write(out + start + at, sums[at / kCount], count); });
    }
  }
}

INLINE void compute(const Args& a, i64 row, Run run) {
  const i64 target = row * a.width, source = run.source * a.width, size = run.count * a.width;
  T* out = a.out + target;
  if (run.source < 0) {
    for_vectors(size, [&](i64 at, int n) { write(out + at, read(out + at, n) + read(a.addend + target + at, n), n); });
    return;
  }
  for_vectors(size, [&](i64 at, int count) {
    Vector x = read(a.values + source + at, count);
    if (OTHER) x += read(a.other + source + at, count);
    if (FACTOR) x *= read(a.factor + (kSame<MAP, Pad> ? source : target) + at, count);
    if (ADDEND) x += read(a.addend + target + at, count);
    write(out + at, x, count);
  });
}
#endif

// How many rows the source has, for the maps whose runs are often short. Else 0.
template <class Map>
INLINE i64 source_rows(const Map& map) {
  if constexpr (kSame<Map, Pick>) return map.from.limit;
  if constexpr (kSame<Map, Compress>) return map.rows;
  if constexpr (kSame<Map, Pad>) return map.levels[LEVELS - 1].offsets.limit;
  return 0;
}

INLINE void move_run(const Args& a, i64 row, Run run, i64 end) {
  T* out = a.out + row * a.width;
  const i64 size = run.count * a.width;
  if (run.source < 0) fill(a.fill[0], a.fill[1], out, size);
#if COMPUTES
  if (run.pick >= 0) return sum_repeats(a, a.map, out, run);
  if (ADDEND || (kComputes && run.source >= 0)) return compute(a, row, run);
#endif
  if (run.source < 0) return;
  const i64 room = lesser(end - row, source_rows(a.map) - run.source) * a.width * sizeof(T);
  copy_run<kSame<MAP, Compress> ? 16 : 128>(out, source_row(a, a.map, run.source), size * sizeof(T), room);
}

// Picked segments lie anywhere. So a later one's first bytes are asked for, and the offset of one still later.
template <class Map>
INLINE void prefetch_after(const Args& a, const Map& map, i64 segment) {
  if constexpr (kSame<Map, Pick>) {
    constexpr i64 kAhead = 12;
    if (segment + 2 * kAhead >= map.segments() || map.picks.bytes == 0) return;
    const Ints& starts = map.from.entries;
    prefetch_line(reinterpret_cast<u64>(starts.data) + u64(map.picks[segment + 2 * kAhead]) * starts.bytes);
    if (const u64 pick = map.picks[segment + kAhead]; pick < u64(map.from.segments)) {
      const u64 start = reinterpret_cast<u64>(a.values) + u64(starts[pick]) * a.width * sizeof(T);
      prefetch_line(start), prefetch_line(start + 64);
    }
  }
}

CPU_KERNEL(move_rows, Args) {
  const i64 grain = greater(a.tile / greater(a.width, 1ll), 1ll);
  resolve_rows(a, a.width ? a.rows : 0, grain, threads, [](const Args& own, Place at, Run run) LAMBDA_INLINE {
    prefetch_after(own, own.map, at.segment);
    move_run(own, at.row, run, at.end);
  });
}
