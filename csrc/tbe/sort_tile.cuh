// One block's steps of the radix sort: count the digits of a tile of entries, and move the tile to its places.
// Macros: SCALED (0 or 1), whether entries carry scales.
#pragma once

#include "common/cuda.cuh"
#include "tbe/sorted.h"

constexpr int kThreads = 256, kWarps = kThreads / kWarp;
constexpr int kItems = 16;  // Entries of a tile in each thread.
constexpr u32 kTile = kThreads * kItems;
constexpr int kDigitBits = 10, kBins = 1 << kDigitBits;

// How the bits that one table needs are split into passes.
struct Digits {
  int passes, bits;

  INLINE Digits(u32 rows) {
    const int needed = 32 - __clz((rows - 1) | 1);
    passes = ceil_div(needed, kDigitBits);
    bits = ceil_div(needed, passes);
  }
  INLINE u32 of(u32 row, int pass) const { return row >> (pass * bits) & ((1u << bits) - 1); }
  INLINE bool has_thread() const { return 4 * threadIdx.x < 1u << bits; }
};

// A number for each of the four digits that a thread owns.
struct alignas(16) Bins {
  u32 at[4] = {};

  INLINE void operator+=(const Bins& other) {
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i] += other.at[i];
  }

  // The sums over all lower digits. The whole block calls it.
  INLINE Bins prefix(u32& total) const {
    Bins before;
    before.at[0] = block_prefix_sum<kThreads>(at[0] + at[1] + at[2] + at[3], total);
#pragma unroll
    for (int i = 1; i < 4; ++i) before.at[i] = before.at[i - 1] + at[i - 1];
    return before;
  }
};
static_assert(4 * kThreads == kBins);

// The same in 16 bits each, which is enough for one tile.
struct alignas(8) TileBins {
  u32 low, high;

  static INLINE TileBins of(const Bins& x) { return {x.at[0] | x.at[1] << 16, x.at[2] | x.at[3] << 16}; }
  INLINE Bins wide() const { return {{low & 0xffff, low >> 16, high & 0xffff, high >> 16}}; }
};

// Counts the digits that `feed` passes to its argument, from any of the block's threads.
template <class Feed>
INLINE Bins count_digits(Feed feed) {
  alignas(16) __shared__ u32 counts[kBins];
  Bins& own = reinterpret_cast<Bins*>(counts)[threadIdx.x];
  own = Bins{};
  __syncthreads();
  feed([](u32 digit) { atomicAdd(counts + digit, 1u); });
  __syncthreads();
  return own;
}

INLINE Bins count_entries(const Entry* entries, u32 count, Digits digits, int pass) {
  return count_digits([&](auto add) {
    for (u32 done = 0; done < count; done += kTile) {
      u32 rows[kItems];
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        const u32 at = done + i * kThreads + threadIdx.x;
        rows[i] = at < count ? entries[at].row : kNoRow;
      }
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        if (rows[i] != kNoRow) add(digits.of(rows[i], pass));
      }
    }
  });
}

// The lanes that are `present` and have this lane's digit. Ballots are faster than `__match_any_sync` on many digits.
INLINE u32 lanes_with_digit(u32 digit, bool present) {
  u32 peers = __ballot_sync(kAllLanes, present);
#pragma unroll
  for (int bit = 0; bit < kDigitBits; ++bit) {
#ifdef __CUDACC__  // Left to itself, the compiler takes twice the instructions.
    u32 agreeing;
    asm volatile(
        "{ .reg .pred set; setp.ne.u32 set, %1, 0; vote.sync.ballot.b32 %0, set, 0xffffffff; @!set not.b32 %0, %0; }"
        : "=r"(agreeing)
        : "r"(digit & 1 << bit));
#else
    const u32 agreeing = __ballot_sync(kAllLanes, digit & 1 << bit) ^ (digit & 1 << bit ? 0 : kAllLanes);
#endif
    peers &= agreeing;
  }
  return peers;
}

struct Buffer {
  Entry* entries;
  float* scales;

  INLINE Buffer from(u32 start) const { return {entries + start, scales + start}; }
};

// Moves a tile of `count` entries to `target`, in a stable order, dropping those with no row. `places(counts, starts)`
// gets how many entries each digit has in the tile and where they start in it once sorted, and returns where they start
// in `target`. Returns the number moved. Entries pass through shared memory, so that writes are in runs.
template <class Places>
INLINE u32 move_tile(Buffer source, u32 count, Buffer target, Digits digits, int pass, Places places) {
  union Shared {
    u16 seen[kWarps][kBins];
    Entry entries[kTile];
    float scales[kTile];
  };
  alignas(16) __shared__ Shared shared;
  alignas(16) __shared__ u32 shifts[kBins];
  const auto seen_by = [](int warp) -> TileBins& {
    return reinterpret_cast<TileBins*>(shared.seen[warp])[threadIdx.x];
  };

  const int rounds = ceil_div<u32>(count, kThreads);
  const u32 first = warp_id() * rounds * kWarp + lane_id();
  Entry entries[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    entries[i] = i < rounds && first + i * kWarp < count ? source.entries[first + i * kWarp] : Entry{kNoRow, 0};
  }
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) seen_by(warp) = {0, 0};
  __syncthreads();

  // Rank each entry among those of its warp that have its digit.
  u16* seen = shared.seen[warp_id()];
  u32 ranks[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (i >= rounds) break;
    const bool present = entries[i].row != kNoRow;
    const u32 digit = digits.of(entries[i].row, pass), peers = lanes_with_digit(digit, present);
    ranks[i] = seen[digit] + __popc(peers & lanes_below());
    __syncwarp();
    if (present && peers >> lane_id() == 1) seen[digit] = ranks[i] + 1;
    __syncwarp();
  }
  __syncthreads();

  // Turn the counts into where each warp's entries of each digit start in the sorted tile.
  TileBins sum = {0, 0};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum = {sum.low + seen_by(warp).low, sum.high + seen_by(warp).high};
  u32 kept;
  const Bins counts = sum.wide(), starts = counts.prefix(kept);
  sum = TileBins::of(starts);
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    const TileBins own = seen_by(warp);
    seen_by(warp) = sum;
    sum = {sum.low + own.low, sum.high + own.high};
  }
  Bins shift = places(counts, starts);
#pragma unroll
  for (int i = 0; i < 4; ++i) shift.at[i] -= starts.at[i];
  reinterpret_cast<Bins*>(shifts)[threadIdx.x] = shift;
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (entries[i].row != kNoRow) ranks[i] += seen[digits.of(entries[i].row, pass)];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (entries[i].row != kNoRow) shared.entries[ranks[i]] = entries[i];
  }
  __syncthreads();
  u32 destinations[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const u32 at = i * kThreads + threadIdx.x;
    if (at >= kept) break;
    const Entry entry = shared.entries[at];
    destinations[i] = at + shifts[digits.of(entry.row, pass)];
    target.entries[destinations[i]] = entry;
  }
  if (SCALED) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (entries[i].row != kNoRow) shared.scales[ranks[i]] = source.scales[first + i * kWarp];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (i * kThreads + threadIdx.x < kept) target.scales[destinations[i]] = shared.scales[i * kThreads + threadIdx.x];
    }
  }
  return kept;
}
