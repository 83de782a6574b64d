// Lists the tiles of a batch for the Triton kernels, which thus never read the offsets. A counting sort puts the
// longest sequences first. Every block counts the whole batch, so that none waits for another, and writes its share.
//
// Rows outside all sequences get tiles too, which see nothing and so give zeros. In an invalid batch that is every row.
#include "attention/batch.h"
#include "common/cuda.cuh"

// `_read_tile` in opspack/attention/kernels/flash.py reads it.
struct alignas(16) Tile {
  i32 query_start, key_start, queries, keys;
  i32 history;  // The rows before the targets, or -1 outside all sequences.
  i32 first;    // The tile's first row, counted from either start.
  i32 unused[2];
};

struct Args {
  Tile* tiles;  // The first word has their number, and they start at tiles[1].
  i64 shift;    // A tile has 2^shift rows.
  i64 with_keys;  // Tiles cover the keys as well as the queries.
  Batch batch;
};

constexpr int kThreads = 1024, kTileWords = 8;
constexpr int kInFlight = 4;

INLINE u32 count_tiles(const Args& a, const Sequence& s) {
  return (greater(s.queries.size(), a.with_keys ? s.keys.size() : 0) + (1 << a.shift) - 1) >> a.shift;
}

// Sequences are sorted by this. A thread sums the tiles of one rank.
INLINE int rank_of(u32 tiles) { return kThreads - lesser<u32>(tiles, kThreads); }

// The last tile comes first: under a causal mask it has the most to do.
INLINE void write_tiles(const Args& a, const Sequence& s, i64 history, u32 slot, u32 first, u32 step) {
  for (u32 count = count_tiles(a, s), i = first; i < count; i += step) {
    a.tiles[1 + slot + i] = {i32(s.queries.begin), i32(s.keys.begin), i32(s.queries.size()), i32(s.keys.size()),
                             i32(history), i32((count - 1 - i) << a.shift)};
  }
}

// Lists the rows before `rows` and after them, from `slot` on. These tiles end the list.
INLINE void write_outside(const Args& a, const Sequence& rows, u32 slot) {
  const Sequence before = {{0, rows.keys.begin}, {0, rows.queries.begin}};
  const Sequence after = {{rows.keys.end, a.batch.keys.limit}, {rows.queries.end, a.batch.queries.limit}};
  const u32 thread = blockIdx.x * kThreads + threadIdx.x, threads = gridDim.x * kThreads;
  write_tiles(a, before, -1, slot, thread, threads);
  write_tiles(a, after, -1, slot += count_tiles(a, before), thread, threads);
  if (thread == 0) a.tiles[0] = {i32(slot + count_tiles(a, after))};
}

INLINE void report_faults(const Batch& batch) {
  bool bad_offsets = batch.size() == 0;
  for (i64 i = threadIdx.x; i < batch.size(); i += kThreads) {
    const Sequence s = batch[i];
    bad_offsets |= !lies_within(s.keys, batch.keys) || !lies_within(s.queries, batch.queries);
  }
  if (__syncthreads_or(bad_offsets)) {
    batch.check_offsets(threadIdx.x, kThreads);
  } else {
    batch.check_sequences(threadIdx.x, kThreads);
  }
}

CUDA_KERNEL(list_tiles, Args, kThreads, 1) {
  __shared__ u32 in_all[kThreads], next_slot[kThreads];
  const Batch& batch = a.batch;
  const i64 size = batch.size(), share = ceil_div<u32>(size, gridDim.x);
  const Span own = {blockIdx.x * share, lesser(size, (blockIdx.x + 1) * share)};
  const Sequence rows = {{batch.keys[0], batch.keys[size]}, {batch.queries[0], batch.queries[size]}};
  in_all[threadIdx.x] = next_slot[threadIdx.x] = 0;
  __syncthreads();

  // Sequences of one tile may be very many, so they are counted without atomics: all, and those before this block's.
  u64 singles = 0;
  bool invalid = size == 0;
  for (i64 first = threadIdx.x; first < size; first += kInFlight * kThreads) {
    Sequence loaded[kInFlight];
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) loaded[n] = batch[lesser(first + n * kThreads, size - 1)];
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const i64 i = first + n * kThreads;
      invalid |= !batch.is_valid(loaded[n]);
      const u32 tiles = i < size && !invalid ? count_tiles(a, loaded[n]) : 0;
      if (tiles == 1) singles += 1ull << 32 | (i < own.begin);
      if (tiles > 1) atomicAdd(in_all + rank_of(tiles), tiles);
      if (tiles > 1 && i < own.begin) atomicAdd(next_slot + rank_of(tiles), tiles);
    }
  }
  if (__syncthreads_or(invalid)) {
    if (blockIdx.x == 0) report_faults(batch);
    return write_outside(a, {}, 0);
  }

  u32 longer;
  u64 all_singles;
  next_slot[threadIdx.x] += block_prefix_sum<kThreads>(in_all[threadIdx.x], longer);
  block_prefix_sum<kThreads>(singles, all_singles);
  u32 next_single = longer + u32(all_singles);
  for (i64 first = own.begin; first < own.end; first += kThreads) {
    const i64 i = first + threadIdx.x;
    const Sequence s = i < own.end ? batch[i] : Sequence{};
    const u32 tiles = count_tiles(a, s);
    u32 taken, slot = next_single + block_prefix_sum<kThreads>(u32(tiles == 1), taken);
    if (tiles > 1) slot = atomicAdd(next_slot + rank_of(tiles), tiles);
    write_tiles(a, s, s.keys.size() - s.targets, slot, 0, 1);
    next_single += taken;
  }
  write_outside(a, rows, longer + u32(all_singles >> 32));
}
